"""Primitives with several results. Such a node has the kind "tuple", and is only ever read through RESULT."""

from collections.abc import Sequence

from graphc.graph.dtypes import DType
from graphc.graph.primitive import Lowering, Primitive, rebuild
from graphc.graph.sizes import Shape
from graphc.graph.tensor import Tensor


def result_types(node: Tensor) -> Sequence[tuple[Shape, DType]]:
    """The shape and dtype of each result of a tuple node."""
    types: Sequence[tuple[Shape, DType]] = node.op.infer(*node.inputs, **node.attrs)
    return types


RESULT = Primitive(
    "result",
    "other",
    lambda node, position: result_types(node)[position],
    lambda arrays, position: arrays[position],
    batch=rebuild,
    doc="result(node, position=) is one of the results of a tuple node.",
    lowering=Lowering.STRUCTURAL,
)


def may_be_floating(node: Tensor) -> bool:
    """Whether a gradient can pass through `node`."""
    return node.dtype.kind == "f" or node.op.kind == "tuple"


def results(node: Tensor) -> list[Tensor]:
    """A tensor for each result of a tuple node."""
    return [RESULT(node, position=i) for i in range(len(result_types(node)))]
