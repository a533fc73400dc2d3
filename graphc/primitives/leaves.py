"""Nodes without inputs."""

from typing import Any

import numpy as np

from graphc.graph.dtypes import INT64, Array, DType
from graphc.graph.primitive import Lowering, NoExport, Onnx, Primitive
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor


class Data:
    """The array of a constant. Equal only to itself, so that nodes can be compared cheaply."""

    def __init__(self, array: Array) -> None:
        self.array = array


def _declared(shape: Shape, dtype: DType, **_: Any) -> tuple[Shape, DType]:
    return shape, dtype


def _scalar(dtype: DType, **_: Any) -> tuple[Shape, DType]:
    return (), dtype


INPUT = Primitive(
    "input", "leaf", _declared, doc="An argument of the compiled function.", lowering=Lowering.STRUCTURAL, export=Onnx()
)
LITERAL = Primitive(
    "literal",
    "leaf",
    _scalar,
    lambda value, dtype: np.array(value).astype(dtype),
    doc="One number.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
CONSTANT = Primitive(
    "constant",
    "leaf",
    lambda data: (data.array.shape, data.array.dtype),
    lambda data: data.array,
    doc="An array that never changes.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
SIZE = Primitive(
    "size",
    "leaf",
    lambda size: ((), INT64),
    lambda size: size,
    doc="The value of an expression in named sizes.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
IOTA = Primitive(
    "iota",
    "leaf",
    lambda size: ((size,), INT64),
    lambda size: np.arange(size),
    doc="The integers from 0 up to a size.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)

CALL_COUNT = Primitive(
    "call_count",
    "leaf",
    lambda seed: ((), INT64),
    doc="How often the function has been called. `compile` gives each function a variable in its place.",
    export=NoExport("build the model with training=False, or feed the draw as an input"),
)


def literal(value: Any, dtype: DType) -> Tensor:
    python_type = {"f": float, "i": int, "b": bool}[dtype.kind]
    return LITERAL(value=python_type(value), dtype=dtype)


def size_value(size: Dim) -> Tensor:
    return literal(size, INT64) if isinstance(size, int) else SIZE(size=size)


def from_array(array: Array) -> Tensor:
    """A constant that owns `array`."""
    return CONSTANT(data=Data(array)) if array.ndim else literal(array.item(), array.dtype)
