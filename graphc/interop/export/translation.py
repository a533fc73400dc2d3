"""Each primitive as ONNX nodes."""

from collections.abc import Callable

import numpy as np
from onnx import GraphProto, helper

from graphc.compiler.schedule import Region, Schedule
from graphc.errors import GraphcError
from graphc.graph import sizes
from graphc.graph.dtypes import BOOL, FLOAT64, INT64, DType
from graphc.graph.primitive import NoExport, Primitive
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.interop.export.builder import Builder, value_info
from graphc.primitives import elementwise as ew
from graphc.primitives import leaves, reductions, views
from graphc.primitives.lookups import SCATTER
from graphc.primitives.loops import FINAL, STACK, TOTAL
from graphc.primitives.onnx_forms import ONNX_OP

_LOWEST = int(np.iinfo(INT64).min)


def translate(b: Builder, schedule: Schedule) -> None:
    for item in schedule.items:
        if isinstance(item, Region):
            _loop(b, item)
        elif item not in b.values and item.op is not views.BROADCAST:
            b.values[item] = _SPECIAL.get(item.op, _direct)(b, item)


def _refusal(node: Tensor, what: object, reason: str) -> GraphcError:
    return GraphcError(f"cannot export {what} (at {node.source}): {reason}")


def _operands(b: Builder, node: Tensor) -> list[str]:
    """ONNX broadcasts the operands of an elementwise op itself, so one of full size is enough."""
    inputs = list(node.inputs)
    if node.op.kind == "elementwise" and len(inputs) > 1:
        small = [x.inputs[0] if x.op is views.BROADCAST else x for x in inputs]
        inputs = small if any(x.shape == node.shape for x in small) else [inputs[0], *small[1:]]
    return [b.value(x) for x in inputs]


def _direct(b: Builder, node: Tensor) -> str:
    export = node.op.export
    if isinstance(export, NoExport):
        what = "a random draw" if node.op is leaves.CALL_COUNT else node.attrs.get("function", node.op)
        raise _refusal(node, what, export.reason)
    if node.dtype == FLOAT64 and not export.float64:
        raise _refusal(node, f"{node.op} in float64", "ONNX Runtime has it only in float32")
    assert export.op is not None, f"{node.op} has no translation"
    bitwise = node.op in (ew.AND, ew.OR, ew.XOR) and node.dtype != BOOL
    return b.emit("Bitwise" * bitwise + export.op, *_operands(b, node))


def _check(b: Builder, node: Tensor) -> str:
    x, ok, limit = node.inputs
    failure, known = node.attrs["failure"], views.literal_value(limit)
    text = failure.text.format(value="?", limit="?" if known is None else known)
    return b.emit("Add", b.value(x), b.zero_if(b.value(ok), f"{text} (at {failure.source})"))


def _sliced(b: Builder, x: str, axis: int, start: Dim, stop: Dim, step: int) -> str:
    return b.emit("Slice", x, *(b.shape([dim]) for dim in (start, stop, axis, step)))


def _flipped(b: Builder, x: str, axis: int) -> str:
    return _sliced(b, x, axis, -1, _LOWEST, -1)


def _slice(b: Builder, node: Tensor) -> str:
    """A backward slice is a forward one flipped, since ONNX would read an end of -1 as the last element."""
    axis, start, step, size = (node.attrs[key] for key in ("axis", "start", "step", "size"))
    first = start if step > 0 else start + (size - 1) * step
    forward = _sliced(b, b.value(node.inputs[0]), axis, first, first + sizes.clamp(size) * abs(step), abs(step))
    return forward if step > 0 else _flipped(b, forward, axis)


def _concat(b: Builder, node: Tensor) -> str:
    """The gradient of an empty slice is all padding, and a part's size may then be negative. That counts as 0."""
    axis = node.attrs["axis"]
    whole = b.emit("Concat", *_operands(b, node), axis=axis)
    exact = all(sizes.is_nonnegative(part.shape[axis]) for part in node.inputs)
    return whole if exact else _sliced(b, whole, axis, 0, sizes.clamp(node.shape[axis]), 1)


def _reduction(op: str) -> Callable[[Builder, Tensor], str]:
    return lambda b, node: b.emit(op, b.value(node.inputs[0]), b.shape(node.attrs["axes"]))


def _scatter(b: Builder, node: Tensor) -> str:
    (values, indices), combine = node.inputs, node.attrs["combine"]
    table = b.expand(b.constant(reductions.identity(combine, node.dtype), node.dtype), node.shape)
    places = b.reshape(b.value(indices), (indices.size, 1))
    rows = b.reshape(b.value(values), (indices.size, *node.shape[1:]))
    return b.emit("ScatterND", table, places, rows, reduction=combine[:3])


_SPECIAL: dict[Primitive, Callable[[Builder, Tensor], str]] = {
    leaves.LITERAL: lambda b, node: b.constant(node.attrs["value"], node.dtype),
    leaves.CONSTANT: lambda b, node: b.initializer(node.attrs["data"].array, "constant"),
    leaves.SIZE: lambda b, node: b.scalar(node.attrs["size"]),
    leaves.IOTA: lambda b, node: b.emit("Range", b.constant(0), b.scalar(node.shape[0]), b.constant(1)),
    ONNX_OP: lambda b, node: b.emit(node.attrs["op"], *_operands(b, node), **dict(node.attrs["attributes"])),
    ew.CAST: lambda b, node: b.cast(b.value(node.inputs[0]), node.dtype),
    ew.CHECK: _check,
    views.RESIZE: lambda b, node: b.value(node.inputs[0]),
    views.RESHAPE: lambda b, node: b.reshape(b.value(node.inputs[0]), node.shape),
    views.TRANSPOSE: lambda b, node: b.emit("Transpose", b.value(node.inputs[0]), perm=node.attrs["axes"]),
    views.CONCAT: _concat,
    views.SLICE: _slice,
    reductions.SUM: _reduction("ReduceSum"),
    reductions.MAX: _reduction("ReduceMax"),
    reductions.MIN: _reduction("ReduceMin"),
    SCATTER: _scatter,
}


def _loop(b: Builder, region: Region) -> None:
    """An ONNX Loop carries the carries and the totals, and then gives the stacked values."""
    loop = region.loop
    totals, stacks = ([result for result in region.results if result.op is op] for op in (TOTAL, STACK))
    zeros = [b.expand(b.constant(0, _carried_type(total)), total.shape) for total in totals]
    inputs = [b.scalar(loop.length), "", *map(b.value, loop.initials), *zeros]
    names = {node: b.name("Loop") for node in [*loop.carries, *totals, *stacks]}
    body = _body(Builder(b), region, totals, stacks)
    b.nodes.append(helper.make_node("Loop", inputs, list(names.values()), body.name, body=body))
    for result in region.results:
        name = names[result.inputs[1] if result.op is FINAL else result]
        if result.op is STACK:  # after no steps at all, a runtime can only guess its shape
            name = b.reshape(_flipped(b, name, 0) if loop.reverse else name, result.shape)
        b.values[result] = b.cast(name, result.dtype) if _carried_type(result) != result.dtype else name


def _carried_type(node: Tensor) -> DType:
    """A total of floats is kept in float64, so that it counts on past 2**24."""
    return FLOAT64 if node.op is TOTAL and node.dtype.kind == "f" else node.dtype


def _body(b: Builder, region: Region, totals: list[Tensor], stacks: list[Tensor]) -> GraphProto:
    loop, count, going = region.loop, b.name("step"), b.name("going")
    carried = {node: b.name("carry") for node in [*loop.carries, *totals]}
    b.values.update({carry: carried[carry] for carry in loop.carries})
    b.values[loop.step] = b.emit("Sub", b.scalar(loop.length - 1), count) if loop.reverse else count
    translate(b, region.body)
    results = [(b.value(following), following) for following in loop.nexts]
    terms = [b.cast(b.value(total.inputs[1]), _carried_type(total)) for total in totals]
    results += [(b.emit("Add", carried[total], term), total) for total, term in zip(totals, terms)]
    results += [(b.value(stack.inputs[1]), stack.inputs[1]) for stack in stacks]
    inputs = [value_info(count, INT64, ()), value_info(going, BOOL, ())]
    inputs += [value_info(name, _carried_type(node), node.shape) for node, name in carried.items()]
    outputs = [value_info(b.emit("Identity", going), BOOL, ())]
    types = [*map(_carried_type, carried), *(stack.dtype for stack in stacks)]
    outputs += [value_info(b.emit("Identity", name), dtype, x.shape) for (name, x), dtype in zip(results, types)]
    return helper.make_graph(b.nodes, b.name(f"scan at {region.results[0].source}"), inputs, outputs)
