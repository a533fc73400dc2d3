"""Primitives that only move elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc import ops
from graphc.graph import sizes
from graphc.graph.dtypes import Array, DType
from graphc.graph.primitive import Lowering, Onnx, Primitive, rebuild
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor
from graphc.primitives.leaves import LITERAL, literal


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _given_shape(x: Tensor, shape: Shape, **_: Any) -> tuple[Shape, DType]:
    return shape, x.dtype


def _batch_shape(node: Tensor, x: Tensor) -> Tensor:
    return rebuild(node, x, shape=(x.shape[0], *node.shape))


def batch_axis(node: Tensor, *inputs: Tensor) -> Tensor:
    return rebuild(node, *inputs, axis=node.attrs["axis"] + 1)


def _broadcast_gradient(g: Tensor, node: Tensor, _: int) -> Tensor:
    (x,) = node.inputs
    padded = (1,) * (node.ndim - x.ndim) + x.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != node.shape[axis])
    return reshape(ops.sum(g, axes, keepdims=True), x.shape)


def _broadcast_batch(node: Tensor, x: Tensor) -> Tensor:
    ones = (1,) * (node.ndim + 1 - x.ndim)
    return _batch_shape(node, reshape(x, (x.shape[0], *ones, *x.shape[1:])))


def _slice(x: Array, axis: int, start: int, step: int, size: int) -> Array:
    return x[(slice(None),) * axis + (slice(start, None, step),)][(slice(None),) * axis + (slice(size),)]


def _slice_gradient(g: Tensor, node: Tensor, _: int) -> Tensor:
    axis, start, step, size = (node.attrs[key] for key in ("axis", "start", "step", "size"))
    if step < 0:
        g, start, step = flip(g, axis), start + (size - 1) * step, -step
    if step > 1:
        spread = pad(reshape(g, (*g.shape[: axis + 1], 1, *g.shape[axis + 1 :])), axis + 1, 0, step)
        g = narrow(reshape(spread, with_size(g.shape, axis, size * step)), axis, 0, (size - 1) * step + 1)
    return pad(g, axis, start, node.inputs[0].shape[axis])


def _concat_infer(*parts: Tensor, axis: int, starts: Shape) -> tuple[Shape, DType]:
    return with_size(parts[0].shape, axis, sizes.total(part.shape[axis] for part in parts)), parts[0].dtype


def _concat_gradient(g: Tensor, node: Tensor, i: int) -> Tensor:
    axis = node.attrs["axis"]
    return narrow(g, axis, node.attrs["starts"][i], node.inputs[i].shape[axis])


BROADCAST = Primitive(
    "broadcast",
    "view",
    _given_shape,
    np.broadcast_to,
    _broadcast_gradient,
    _broadcast_batch,
    doc="x repeated along new leading axes, and along those of size 1.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
RESHAPE = Primitive(
    "reshape",
    "view",
    _given_shape,
    lambda x, shape: x.reshape(shape),
    lambda g, node, _: reshape(g, node.inputs[0].shape),
    _batch_shape,
    doc="The same elements in the same order, under another shape.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
RESIZE: Primitive = Primitive(
    "resize",
    "view",
    _given_shape,
    lambda x, shape: x,
    lambda g, node, _: RESIZE(g, shape=node.inputs[0].shape),
    _batch_shape,
    doc="The same elements under sizes that are spelled differently, but that each call checks to be equal.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
TRANSPOSE = Primitive(
    "transpose",
    "view",
    lambda x, axes: (tuple(x.shape[axis] for axis in axes), x.dtype),
    np.transpose,
    lambda g, node, _: transpose(g, np.argsort(node.attrs["axes"]).tolist()),
    lambda node, x: transpose(x, (0, *(axis + 1 for axis in node.attrs["axes"]))),
    doc="x with its axes in another order.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
SLICE = Primitive(
    "slice",
    "view",
    lambda x, axis, start, step, size: (with_size(x.shape, axis, size), x.dtype),
    _slice,
    _slice_gradient,
    batch_axis,
    doc="`size` elements along one axis, from `start` and `step` apart.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
CONCAT = Primitive(
    "concat",
    "view",
    _concat_infer,
    lambda *parts, axis, starts: np.concatenate(parts, axis),
    _concat_gradient,
    batch_axis,
    doc="The parts end to end along one axis, each from its place in `starts`.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else BROADCAST(x, shape=shape)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else RESHAPE(x, shape=shape)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if list(axes) == list(range(x.ndim)) else TRANSPOSE(x, axes=tuple(axes))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return transpose(x, axes)


def narrow(x: Tensor, axis: int, start: Dim, size: Dim, step: int = 1) -> Tensor:
    if (start, step, size) == (0, 1, x.shape[axis]):
        return x
    return SLICE(x, axis=axis, start=start, step=step, size=size)


def flip(x: Tensor, axis: int) -> Tensor:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    starts: list[Dim] = [0]
    for part in parts[:-1]:
        starts.append(starts[-1] + part.shape[axis])
    return parts[0] if len(parts) == 1 else CONCAT(*parts, axis=axis, starts=tuple(starts))


def full(shape: Shape, value: Any, dtype: DType) -> Tensor:
    return broadcast(literal(value, dtype), shape)


def pad(x: Tensor, axis: int, start: Dim, size: Dim) -> Tensor:
    """`x` placed at `start` on an axis of `size` zeros."""
    after = size - start - x.shape[axis]
    first, last = (full(with_size(x.shape, axis, n), 0, x.dtype) for n in (start, after))
    return concat([first, x, last], axis)


def literal_value(x: Tensor) -> Any:
    """The number that fills `x`, or None if it is not known to be one."""
    while x.op is BROADCAST or x.op is RESHAPE:
        x = x.inputs[0]
    return x.attrs["value"] if x.op is LITERAL else None
