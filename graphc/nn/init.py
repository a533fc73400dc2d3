"""Initial values, drawn from the generator that `gx.seed` resets. A weight's last axis is its outputs."""

import math
from collections.abc import Sequence

import numpy as np

from graphc.errors import ShapeError
from graphc.graph import streams
from graphc.graph.dtypes import Array

__all__ = ["kaiming_normal", "kaiming_uniform", "normal", "orthogonal", "uniform", "xavier_normal", "xavier_uniform"]

Shape = int | Sequence[int]


def uniform(shape: Shape, bound: float = 1.0) -> Array:
    """Values drawn uniformly between -bound and bound."""
    return streams.generator().uniform(-bound, bound, shape)


def normal(shape: Shape, std: float = 1.0) -> Array:
    """Normal values with mean 0 and standard deviation `std`."""
    return streams.generator().normal(0, std, shape)


def _fans(shape: Shape) -> tuple[int, int]:
    """The inputs that each output sees, and the reverse. Leading axes are a convolution's window."""
    if isinstance(shape, int) or len(shape) < 2 or min(shape) < 1:
        raise ShapeError(f"this initialiser needs a weight's shape (..., inputs, outputs), but got {shape}")
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]


def xavier_uniform(shape: Shape, gain: float = 1.0) -> Array:
    """Glorot's initialiser, uniform: it keeps the variance of both signals and gradients, for tanh and sigmoid."""
    return uniform(shape, gain * math.sqrt(6 / sum(_fans(shape))))


def xavier_normal(shape: Shape, gain: float = 1.0) -> Array:
    """Glorot's initialiser, normal: the standard deviation is gain·sqrt(2 / (fan in + fan out))."""
    return normal(shape, gain * math.sqrt(2 / sum(_fans(shape))))


def kaiming_uniform(shape: Shape, gain: float = math.sqrt(2)) -> Array:
    """He's initialiser, uniform: it keeps the variance of signals through relu."""
    return uniform(shape, gain * math.sqrt(3 / _fans(shape)[0]))


def kaiming_normal(shape: Shape, gain: float = math.sqrt(2)) -> Array:
    """He's initialiser, normal: the standard deviation is gain / sqrt(fan in)."""
    return normal(shape, gain / math.sqrt(_fans(shape)[0]))


def orthogonal(shape: Shape, gain: float = 1.0) -> Array:
    """Orthonormal rows or columns, whichever are fewer."""
    rows = _fans(shape)[0]
    columns = int(np.prod(shape)) // rows
    q, r = np.linalg.qr(normal((max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r))  # makes every orientation equally likely
    result: Array = gain * (q if rows >= columns else q.T).reshape(shape)
    return result
