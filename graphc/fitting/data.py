"""Arrays, cut into batches and windows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import graphc as gx
from graphc.errors import GraphcError, ShapeError
from graphc.graph import dtypes
from graphc.graph.dtypes import Array
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_axis


class Data:
    """Arrays that agree along their batch axes and, if there is a `window`, along time, which is axis 0."""

    def __init__(
        self, name: str, arrays: Any, batch_size: int | None, batch_axis: int | Sequence[int], window: int | None
    ) -> None:
        given = arrays if isinstance(arrays, tuple) else (arrays,)
        axes = batch_axis if isinstance(batch_axis, Sequence) else [batch_axis] * len(given)
        if not given or len(axes) != len(given):
            raise GraphcError(f"`{name}` has {len(given)} arrays, but `batch_axis` is {batch_axis}")
        self.name, self.window = name, window
        self.arrays = [_stored(array, f"{name}[{i}]") for i, array in enumerate(given)]
        self.axes = [as_axis(axis, array.ndim) for axis, array in zip(axes, self.arrays)]
        self.count = self._agreed(self.axes, "samples (see `batch_axis`)")
        if window is not None and 0 in self.axes:
            raise ShapeError("with a `window`, every array must have the shape (time, batch, ...)")
        self.time = 1 if window is None else self._agreed([0] * len(axes), "time steps")
        size = batch_size or self.count
        last = self.count - 1 if size > 1 else self.count  # a lone sample joins the batch before it, for batch norm
        self.cuts = range(size, last, size)
        self.starts = range(0, self.time, window or 1)
        self.calls = (len(self.cuts) + 1) * len(self.starts)

    def _agreed(self, axes: list[int], what: str) -> int:
        sizes = {array.shape[axis] for array, axis in zip(self.arrays, axes)}
        if len(sizes) > 1 or 0 in sizes:
            shapes = " and ".join(str(array.shape) for array in self.arrays)
            raise ShapeError(f"`{self.name}` needs arrays with equally many {what}, at least one, but got {shapes}")
        return int(sizes.pop())

    def inputs(self) -> list[Tensor]:
        declared = []
        for i, (array, axis) in enumerate(zip(self.arrays, self.axes)):
            names = {axis: "batch"} | ({} if self.window is None else {0: "time"})
            shape = [names.get(each, size) for each, size in enumerate(array.shape)]
            declared.append(gx.input(f"{self.name}[{i}]", shape, array.dtype))
        return declared

    def batches(self, rng: np.random.Generator | None) -> Iterator[tuple[list[Array], int, bool]]:
        """The arrays of each call, their number of samples, and whether they begin their sequences."""
        order = np.arange(self.count) if rng is None else rng.permutation(self.count)
        for rows in np.split(order, self.cuts):
            for start in self.starts:
                parts = [array[start : start + self.window] if self.window else array for array in self.arrays]
                if self.cuts:
                    parts = [part.take(rows, axis) for part, axis in zip(parts, self.axes)]
                yield parts, len(rows), start == 0


def _stored(value: Any, what: str) -> Array:
    array = dtypes.as_numbers(value, what)
    return dtypes.convert(array, dtypes.default_dtype(array), what)
