"""Scaling inputs by fixed statistics of the training data."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphc import ops
from graphc.errors import GraphcError, ShapeError
from graphc.graph import dtypes
from graphc.graph.dtypes import FLOAT32, FLOAT64, Array
from graphc.graph.layers.layer import Layer
from graphc.graph.tensor import Tensor
from graphc.nn.normalisation import features

_CHUNK = 1 << 18  # elements read at a time, so that memory-mapped data is never copied whole


class Standardize(Layer):
    """Gives each input feature mean 0 and deviation 1, by fixed statistics of the training `data`.

    They are float64 state, so they are saved with the model. A constant feature is only shifted. The masked entries
    of a masked array do not count, nor do rows where `mask`, which fits the leading axes, is false.
    """

    def __init__(self, data: Any, mask: Any = None) -> None:
        mean, std = _statistics(*_counted(data, mask))
        self.mean, self.std = ops.state(mean, "mean", FLOAT64), ops.state(std, "std", FLOAT64)

    def __call__(self, x: Any) -> Tensor:
        """The result is float64 for a float64 tensor, and otherwise float32, rounded only at the end."""
        rows, mean, std = self._operands(x)
        return ((rows - mean) / std).astype(FLOAT64 if isinstance(x, Tensor) and x.dtype == FLOAT64 else FLOAT32)

    def inverse(self, y: Any) -> Tensor:
        """Back to the data's own units, for a model whose targets were standardized. Float32 stays float32."""
        rows, mean, std = self._operands(y)
        return rows * std + mean

    def _operands(self, x: Any) -> tuple[Tensor, Tensor, Tensor]:
        dtype = FLOAT32 if getattr(x, "dtype", None) == FLOAT32 else FLOAT64
        return features(ops.asarray(x, dtype), self.mean, self), self.mean.astype(dtype), self.std.astype(dtype)


def _counted(data: Any, mask: Any) -> tuple[Array, list[Array]]:
    """The data, and flags of its shape that are true where it does not count. None of them is a copy."""
    hidden = [np.ma.getmaskarray(data)] if np.ma.is_masked(data) else []
    array = dtypes.as_numbers(np.ma.getdata(data) if hidden else data, "the data to standardize")
    if array.ndim < 2 or array.size == 0:
        raise ShapeError(f"Standardize needs data of shape (samples, ..., features), but got {array.shape}")
    if mask is not None:
        keep = dtypes.as_numbers(mask, "the mask").astype(bool)
        if keep.shape != array.shape[: keep.ndim]:
            raise ShapeError(f"a mask of shape {keep.shape} does not fit data of shape {array.shape}")
        hidden.append(np.broadcast_to(~keep.reshape(keep.shape + (1,) * (array.ndim - keep.ndim)), array.shape))
    return array, hidden


def _chunks(array: Array, hidden: list[Array]) -> Iterator[tuple[Array, Array]]:
    """Float64 rows of features, and where they count."""
    samples, width = max(1, _CHUNK // array[0].size), array.shape[-1]
    for start in range(0, len(array), samples):
        rows = array[start : start + samples].astype(FLOAT64).reshape(-1, width)
        keep = np.ones(rows.shape, bool)
        for flags in hidden:
            keep &= ~flags[start : start + samples].reshape(-1, width)
        yield rows, keep


@np.errstate(all="ignore")
def _statistics(array: Array, hidden: list[Array]) -> tuple[Array, Array]:
    """Each feature's mean and deviation, in two passes."""
    count, total, low, high = np.array([[0], [0], [np.inf], [-np.inf]]).repeat(array.shape[-1], 1)
    for rows, keep in _chunks(array, hidden):
        count += keep.sum(0)
        total += rows.sum(0, where=keep)
        low = np.minimum(low, rows.min(0, where=keep, initial=np.inf))
        high = np.maximum(high, rows.max(0, where=keep, initial=-np.inf))
    _refuse(count == 0, "is masked everywhere")
    _refuse(~np.isfinite(low) | ~np.isfinite(high), "holds NaN or inf")
    rough, span = total / count, np.where(low == high, 1, high - low)
    moments = np.zeros((2, array.shape[-1]))
    for rows, keep in _chunks(array, hidden):
        offsets = np.where(keep, (rows - rough) / span, 0)
        moments += offsets.sum(0), (offsets * offsets).sum(0)
    shift, square = moments / count  # `shift` is what rounding cost the first pass
    mean, std = rough + shift * span, np.sqrt(square - shift * shift) * span
    mean, std = np.where(low == high, low, mean), np.where(low == high, 1, std)
    _refuse(~np.isfinite(mean + std), "is too large for float64")
    return mean, std


def _refuse(bad: Array, problem: str) -> None:
    if bad.any():
        raise GraphcError(f"feature {bad.argmax()} of the data to standardize {problem}")
