"""Layers that shift and scale features to mean 0 and variance 1."""

import math
from typing import Any

import numpy as np

from graphc import ops
from graphc.compiler.effects import with_update
from graphc.errors import ShapeError
from graphc.graph.dtypes import FLOAT32
from graphc.graph.layers.layer import Layer
from graphc.graph.tensor import Tensor
from graphc.nn.padding import counted, running_rows, valid_steps, zeroed
from graphc.ops import operands
from graphc.ops.elementwise import checked
from graphc.validation import require_count, require_flag, require_fraction, require_nonnegative

_TOO_FEW = "batch norm needs at least 2 values of each feature in training: use a larger batch, or LayerNorm"


def features(x: Any, like: Tensor, layer: Layer) -> Tensor:
    """`x`, whose last axis must match even where it would broadcast."""
    tensor = operands.floating(x)
    problem = f"{type(layer).__name__} needs {like.size} features on the last axis, but got the shape {tensor.shape}"
    return operands.conform(tensor, (*tensor.shape[:-1], like.size), problem)


def _shrinking(x: Tensor, axes: Any) -> Tensor:
    """A factor that keeps squares and their gradients in range. It is exactly 1 unless some value is huge.

    What it shrinks stays far above any `eps`, so a normalised result does not depend on it.
    """
    limit = 2.0 ** (30 if x.dtype == FLOAT32 else 250)
    return ops.stop_gradient(limit / ops.maximum(ops.max(ops.abs(x), axes, keepdims=True), limit))


class _Scaled(Layer):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        require_count(width=width)
        require_nonnegative(eps=eps)
        self.eps = eps
        self.weight = ops.param(np.ones(width), "gain")
        self.bias = ops.param(np.zeros(width), "bias")


class LayerNorm(_Scaled):
    """Normalises each row over its features, then applies a learned gain and bias."""

    def __call__(self, x: Any) -> Tensor:
        rows = features(x, self.weight, self)
        rows = rows * _shrinking(rows, -1)
        centred = rows - ops.mean(rows, -1, keepdims=True)
        variance = ops.mean(centred * centred, -1, keepdims=True)
        return centred * ops.rsqrt(variance + self.eps) * self.weight + self.bias


class RMSNorm(Layer):
    """Divides each row by its root mean square, then applies a learned gain."""

    def __init__(self, width: int, eps: float = float(np.finfo(np.float32).eps)) -> None:
        require_count(width=width)
        require_nonnegative(eps=eps)
        self.eps = eps
        self.weight = ops.param(np.ones(width), "gain")

    def __call__(self, x: Any) -> Tensor:
        rows = features(x, self.weight, self)
        rows = rows * _shrinking(rows, -1)
        return rows * ops.rsqrt(ops.mean(rows * rows, -1, keepdims=True) + self.eps) * self.weight


class BatchNorm(_Scaled):
    """Normalises each feature over all other axes in training, and by running statistics afterwards.

    Any function that computes a training output also updates those statistics, except for a feature whose
    values in this batch are too large to square, or are not finite.
    """

    def __init__(self, width: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(width, eps)
        require_fraction(momentum=momentum)
        self.momentum = momentum
        self.running_mean = ops.state(np.zeros(width), "running_mean")
        self.running_var = ops.state(np.ones(width), "running_var")

    def __call__(self, x: Any, *, training: bool, mask: Any = None, lengths: Any = None) -> Tensor:
        """Rows count only where `mask`, which fits the leading axes, holds, and within `lengths`. Others give zeros."""
        require_flag(training=training)
        rows = features(x, self.weight, self)
        keep = counted(mask, rows.shape[:-1], "rows")
        if lengths is not None or (training and mask is None):
            keep = _both(keep, counted(valid_steps(rows, lengths, "BatchNorm"), rows.shape[:-1], "rows"))
        if not training:
            scale = ops.rsqrt(self.running_var + self.eps) * self.weight
            return zeroed(keep, (rows - self.running_mean) * scale + self.bias)
        rows = operands.require(rows, rows.size // self.weight.size, 2, _TOO_FEW, equal=False)
        for running in running_rows.get():
            keep = _both(keep, counted(running, rows.shape[:-1], "BatchNorm's rows (batch, ...) in a padded `unroll`"))
        return self._trained(rows) if keep is None else self._trained_on_some(rows, keep)

    def _trained(self, rows: Tensor) -> Tensor:
        count = ops.asarray(rows.size // self.weight.size, rows.dtype)
        return self._updating(*self._normalised(rows, None, count), count)

    def _trained_on_some(self, rows: Tensor, keep: Tensor) -> Tensor:
        count = ops.sum(keep)
        if not running_rows.get():  # in a loop, the longest sequence is bound to end alone
            count = checked(count, count != 1, 0, ShapeError, _TOO_FEW)
        count = count.astype(rows.dtype)
        y, mean, variance = self._normalised(zeroed(keep, rows), keep, ops.maximum(count, 1))
        y = zeroed(keep, y)
        updated: Tensor = ops.cond(count > 1, lambda: self._updating(y, mean, variance, count), lambda: y)
        return updated

    def _normalised(self, rows: Tensor, keep: Tensor | None, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the batch's mean and variance. The variance is inf if the square of a value is."""
        axes = tuple(range(rows.ndim - 1))
        top = ops.max(ops.abs(rows), axes)
        factor = _shrinking(top, ())
        mean = ops.sum(rows, axes) / count
        centred = zeroed(keep, rows - mean) * factor
        variance = ops.sum(centred * centred, axes) / count
        y = centred * (ops.rsqrt(variance + self.eps) * self.weight) + self.bias
        return y, mean, ops.where(ops.isfinite(top * top), variance / factor / factor, math.inf)

    def _updating(self, y: Tensor, mean: Tensor, variance: Tensor, count: Tensor) -> Tensor:
        """`y`, with the updates of the running statistics. One that is not finite, as loaded, starts afresh."""
        variance = (variance * (count / (count - 1))).astype(self.running_var.dtype)
        for running, seen in ((self.running_mean, mean.astype(variance.dtype)), (self.running_var, variance)):
            moved = ops.where(ops.isfinite(running), running + self.momentum * (seen - running), seen)
            y = with_update(y, running, ops.where(ops.isfinite(variance), moved, running))
        return y


def _both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a & b
