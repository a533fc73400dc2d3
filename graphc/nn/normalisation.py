"""Layers that shift and scale features to mean 0 and variance 1."""

from typing import Any

import numpy as np

import graphc as gx
from graphc.graph import dtypes
from graphc.graph.tensor import Tensor
from graphc.nn.layer import Layer
from graphc.ops import operands
from graphc.settings import require_count, require_flag, require_fraction, require_nonnegative


def _features(x: Any, like: Tensor, layer: Layer) -> Tensor:
    """`x`, whose last axis must match even where it would broadcast."""
    tensor = operands.floating(x)
    problem = f"{type(layer).__name__} needs {like.size} features on the last axis, but got the shape {tensor.shape}"
    return operands.conform(tensor, (*tensor.shape[:-1], like.size), problem)


class _Scaled(Layer):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        require_count(width=width)
        require_nonnegative(eps=eps)
        self.eps = eps
        self.weight = gx.param(np.ones(width), "gain")
        self.bias = gx.param(np.zeros(width), "bias")


class LayerNorm(_Scaled):
    """Normalises each row over its features, then applies a learned gain and bias."""

    def __call__(self, x: Any) -> Tensor:
        rows = _features(x, self.weight, self)
        centred = rows - gx.mean(rows, -1, keepdims=True)
        variance = gx.mean(centred * centred, -1, keepdims=True)
        return centred * gx.rsqrt(variance + self.eps) * self.weight + self.bias


class RMSNorm(Layer):
    """Divides each row by its root mean square, then applies a learned gain."""

    def __init__(self, width: int, eps: float = float(np.finfo(np.float32).eps)) -> None:
        require_count(width=width)
        require_nonnegative(eps=eps)
        self.eps = eps
        self.weight = gx.param(np.ones(width), "gain")

    def __call__(self, x: Any) -> Tensor:
        rows = _features(x, self.weight, self)
        return rows * gx.rsqrt(gx.mean(rows * rows, -1, keepdims=True) + self.eps) * self.weight


class BatchNorm(_Scaled):
    """Normalises each feature over all other axes in training, and by running statistics afterwards.

    Any function that computes a training output also updates those statistics.
    """

    def __init__(self, width: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(width, eps)
        require_fraction(momentum=momentum)
        self.momentum = momentum
        self.running_mean = gx.state(np.zeros(width), "running_mean")
        self.running_var = gx.state(np.ones(width), "running_var")

    def __call__(self, x: Any, *, training: bool) -> Tensor:
        require_flag(training=training)
        rows = _features(x, self.weight, self)
        if not training:
            return (rows - self.running_mean) * (gx.rsqrt(self.running_var + self.eps) * self.weight) + self.bias
        axes, count = tuple(range(rows.ndim - 1)), rows.size // self.weight.size
        problem = "batch norm needs at least 2 values of each feature in training: use a larger batch, or LayerNorm"
        rows = operands.require(rows, count, 2, problem, equal=False)
        mean = gx.mean(rows, axes)
        centred = rows - mean
        variance = gx.mean(centred * centred, axes)
        y = centred * (gx.rsqrt(variance + self.eps) * self.weight) + self.bias
        for running, seen in ((self.running_mean, mean), (self.running_var, variance * count / (count - 1))):
            y = gx.with_update(y, running, running + self.momentum * (seen.astype(running.dtype) - running))
        return y


class Standardize(Layer):
    """Gives each input feature mean 0 and deviation 1, by fixed statistics of the training `data`.

    They are state, so they are saved with the model. A constant feature is only shifted.
    """

    def __init__(self, data: Any) -> None:
        array = dtypes.as_numbers(data, "the data to standardize")
        if array.ndim < 2 or array.size == 0:
            raise gx.ShapeError(f"Standardize needs data of shape (samples, ..., features), but got {array.shape}")
        axes = tuple(range(array.ndim - 1))
        if (bad := np.flatnonzero(~np.isfinite(array).all(axes))).size:
            raise gx.GraphcError(f"feature {bad[0]} of the data to standardize holds NaN or inf")
        constant = array.min(axes) == array.max(axes)
        self.mean = gx.state(array.mean(axes, np.float64), "mean")
        self.std = gx.state(np.where(constant, 1, array.std(axes, np.float64)), "std")

    def __call__(self, x: Any) -> Tensor:
        return (_features(x, self.mean, self) - self.mean) / self.std

    def inverse(self, y: Any) -> Tensor:
        """Back to the data's own units, for a model whose targets were standardized."""
        return _features(y, self.mean, self) * self.std + self.mean
