"""Reductions, which keep their axes with size 1, and the softmax family along the last axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc import ops
from graphc.graph.dtypes import Array, DType
from graphc.graph.primitive import Lowering, Onnx, Primitive, like_first, rebuild
from graphc.graph.sizes import Shape
from graphc.graph.tensor import Tensor
from graphc.primitives.views import broadcast


def identity(combine: str, dtype: DType) -> float:
    """What reducing nothing with "add", "maximum" or "minimum" gives."""
    if combine in ("add", "set"):
        return 0
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combine == "maximum" else high


def _reduction(name: str, combine: str, gradient: Callable[[Tensor, Tensor, int], Tensor]) -> Primitive:
    def infer(x: Tensor, axes: tuple[int, ...]) -> tuple[Shape, DType]:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype

    def numpy(x: Array, axes: tuple[int, ...]) -> Any:
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        return getattr(np, combine).reduce(x, axes, wide, keepdims=True, initial=identity(combine, x.dtype))

    def batch(node: Tensor, x: Tensor) -> Tensor:
        return node.op(x, axes=tuple(axis + 1 for axis in node.attrs["axes"]))

    doc = f"The {name} over `axes`, which stay with size 1."
    return Primitive(name, "other", infer, numpy, gradient, batch, doc=doc, lowering=Lowering.STRUCTURAL, export=Onnx())


def _share_among_ties(g: Tensor, node: Tensor, _: int) -> Tensor:
    chosen = node.inputs[0] == node
    count = SUM(chosen.astype(g.dtype), axes=node.attrs["axes"])
    return ops.where(chosen | (count == 0), g / count, 0)  # a NaN equals nothing, and stays in the gradient


SUM = _reduction("sum", "add", lambda g, node, _: broadcast(g, node.inputs[0].shape))
MAX = _reduction("max", "maximum", _share_among_ties)
MIN = _reduction("min", "minimum", _share_among_ties)
COMBINE = {SUM: "add", MAX: "maximum", MIN: "minimum"}


def _row_sum(x: Tensor) -> Tensor:
    return SUM(x, axes=(x.ndim - 1,))


def _row_max(x: Tensor) -> Tensor:
    return MAX(x, axes=(x.ndim - 1,))


def _shifted(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` less its row's maximum, and the row's sum of exponentials, which is 1 for a fully masked row."""
    top = _row_max(x)
    masked = top == -math.inf
    shifted = x - ops.where(masked, 0, top)
    return shifted, ops.where(masked, 1, _row_sum(ops.exp(shifted)))


def _softmax(x: Tensor) -> Tensor:
    shifted, total = _shifted(x)
    return ops.exp(shifted) * (1 / total)


def _log_softmax(x: Tensor) -> Tensor:
    shifted, total = _shifted(x)
    return shifted - ops.log(total)


def _logsumexp(x: Tensor) -> Tensor:
    top = _row_max(x)
    return ops.where(top == math.inf, top, top + ops.log(_shifted(x)[1]))


def _softmax_gradient(g: Tensor, p: Tensor, _: int) -> Tensor:
    g = ops.where(p == 0, 0, g)  # a masked class has no say, even if its cotangent is infinite
    return p * (g - _row_sum(g * p))


def _log_softmax_gradient(g: Tensor, node: Tensor, _: int) -> Tensor:
    (x,) = node.inputs
    return ops.where(_row_max(x) == -math.inf, 0, g - SOFTMAX(x) * _row_sum(g))


# These three are primitives only until gradients have been taken: their own rules are cheaper and safer
# than those of their parts.
SOFTMAX = Primitive(
    "softmax",
    "other",
    like_first,
    None,
    _softmax_gradient,
    rebuild,
    _softmax,
    doc="exp(x), scaled to sum to 1 along the last axis.",
    export=Onnx(),
)
LOG_SOFTMAX = Primitive(
    "log_softmax",
    "other",
    like_first,
    None,
    _log_softmax_gradient,
    rebuild,
    _log_softmax,
    doc="The logarithm of the softmax along the last axis.",
    export=Onnx(),
)
LOGSUMEXP = Primitive(
    "logsumexp",
    "other",
    lambda x: ((*x.shape[:-1], 1), x.dtype),
    None,
    lambda g, node, _: _weighted(g, SOFTMAX(node.inputs[0])),
    rebuild,
    _logsumexp,
    doc="log(sum(exp(x))) along the last axis, which stays with size 1.",
)


def _weighted(g: Tensor, p: Tensor) -> Tensor:
    return ops.where(p == 0, 0, g * p)
