"""A whole ONNX model: its inputs and their checks, its weights, and its outputs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from graphc.compiler import pipeline
from graphc.compiler.schedule import schedule
from graphc.errors import GraphcError
from graphc.graph import sizes, tree, variable, walk
from graphc.graph.dtypes import INT64
from graphc.graph.primitive import require_in_scope
from graphc.graph.sizes import Dim, Size
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.interop.export.builder import Builder, value_info
from graphc.interop.export.decompositions import decomposed
from graphc.interop.export.translation import translate
from graphc.ops.operands import as_tensor
from graphc.primitives.lookups import without_puts
from graphc.primitives.reductions import LOG_SOFTMAX, SOFTMAX
from graphc.runtime.roles import named
from graphc.runtime.signature import Signature

OPSET = 18
_IR_VERSION = 8  # the one that came with that opset; onnx's default is newer than many runtimes


def serialised_model(inputs: Sequence[Tensor | Size], outputs: Any) -> bytes:
    if not isinstance(inputs, list | tuple):
        raise GraphcError(f"`inputs` must be a list, but got {inputs!r}")
    names, declared = _output_names(outputs), [as_tensor(y) for y in tree.leaves(outputs)]
    for y in declared:
        require_in_scope(y)
    signature = Signature(inputs, walk.nodes(declared))
    _require_distinct(signature.names, names)
    prepared = pipeline.prepare([*signature.tensors, *declared], {}, smallest=0)
    count, stages = len(signature.tensors), pipeline.portable(keep=(SOFTMAX, LOG_SOFTMAX))
    results = decomposed(pipeline.run_passes(without_puts(prepared[count:]), stages, Counter()))

    b = Builder(reserved=[*signature.names, *names])
    b.values.update({x: x.attrs["name"] for x in prepared[:count]})
    _bind_sizes(b, signature)
    _add_variables(b, walk.nodes(results))
    translate(b, schedule(results))
    for name, value in zip(names, [b.value(y) for y in results]):
        b.nodes.append(helper.make_node("Identity", [value], [name], name))

    given = [
        value_info(name, INT64, ()) if isinstance(x, Size) else value_info(name, x.dtype, x.shape)
        for name, x in zip(signature.names, inputs)
    ]
    returned = [value_info(name, y.dtype, y.shape) for name, y in zip(names, declared)]
    graph = helper.make_graph(b.nodes, "graphc", given, returned, b.initializers)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="graphc")
    content: bytes = model.SerializeToString()
    return content


def _output_names(outputs: Any) -> list[str]:
    """Each leaf's keys and positions, such as "logits", "carry.0" or "output.1"."""

    def paths(part: Any, prefix: str) -> list[str]:
        if not isinstance(part, dict | tuple | list):
            return [] if part is None else [prefix[:-1]]
        items = part.items() if isinstance(part, dict) else enumerate(part)
        return [path for key, item in items for path in paths(item, f"{prefix}{key}.")]

    return paths(outputs, "" if isinstance(outputs, dict) else "output.")


def _require_distinct(inputs: list[str], outputs: list[str]) -> None:
    if not outputs:
        raise GraphcError("an ONNX model needs at least one output")
    for name, count in Counter([*inputs, *outputs]).items():
        if count > 1 or not name:
            raise GraphcError(f"inputs and outputs need distinct names that are not empty, but got {name!r}")


def _bind_sizes(b: Builder, signature: Signature) -> None:
    """Read the named sizes from the inputs, and make the checks that a compiled function makes at each call."""
    found: list[tuple[Dim, str, str]] = []
    for name, item in zip(signature.names, signature.inputs):
        if isinstance(item, Size):
            found.append((item, b.reshape(name, (1,)), name))
            _require(b, "GreaterOrEqual", found[-1][1], 0, f"the size {name!r} cannot be negative")
            continue
        axes = [(axis, dim) for axis, dim in enumerate(item.shape) if isinstance(dim, Size)]
        found += [(dim, b.emit("Shape", name, start=axis, end=axis + 1), name) for axis, dim in axes]
    bare = set(map(sizes.named, sizes.names(*(dim for dim, *_ in found))))
    b.sizes.update({dim: value for dim, value, _ in reversed(found) if dim in bare})
    for dim, value, name in found:
        if b.sizes.get(dim) != value:
            _require(b, "Equal", value, dim, f"the size {dim} of the input {name!r} does not fit the other inputs")
    for (left, right, equal, problem, _), source in {x.attrs["check"]: x.source for x in signature.checks}.items():
        _require(b, "Equal" if equal else "GreaterOrEqual", b.shape([left]), right, f"{problem} (at {source})")


def _require(b: Builder, comparison: str, value: str, dim: Dim, problem: str) -> None:
    b.zero_if(b.emit(comparison, value, b.shape([dim])), problem)


def _add_variables(b: Builder, nodes: Sequence[Tensor]) -> None:
    variables = named([node for node in nodes if isinstance(node, Variable)])
    size = sum(each.host.nbytes for each in variables.values())
    if size > onnx.checker.MAXIMUM_PROTOBUF:
        raise GraphcError(f"cannot export {size / 2**30:.1f} GiB of variables: one ONNX file holds less than 2 GiB")
    arrays = variable.read_together(variables.values())
    b.values.update({each: b.initializer(arrays[each], name) for name, each in variables.items()})
