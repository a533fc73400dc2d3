"""Arrays, cut into batches and windows. They stay where they are, and are converted a batch at a time."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphc import ops
from graphc.errors import GraphcError, ShapeError
from graphc.graph import dtypes
from graphc.graph.dtypes import FLOAT64, Array, DType
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_axis

_CHUNK_ELEMENTS = 1 << 20


class Position(NamedTuple):
    """A place in an epoch: the samples that are done, and within the next `batch` of them the time steps."""

    samples: int = 0
    batch: int = 0
    time: int = 0


class Batch(NamedTuple):
    arrays: list[Array]
    rows: Array  # of the samples in the data
    is_first: bool  # whether it begins its sequences
    following: Position


class Data:
    """Arrays that agree along their batch axes and, if there is a `window`, along time, which is axis 0."""

    def __init__(
        self,
        name: str,
        arrays: Any,
        batch_size: int | None,
        batch_axis: int | Sequence[int],
        window: int | None,
        columns: Sequence[list[Any] | None] = (),
    ) -> None:
        given = arrays if isinstance(arrays, tuple) else (arrays,)
        axes = batch_axis if isinstance(batch_axis, Sequence) else [batch_axis] * len(given)
        if not given or len(axes) != len(given):
            raise GraphcError(f"`{name}` has {len(given)} arrays, but `batch_axis` is {batch_axis}")
        self.name, self.window, self.names = name, window, [f"{name}[{i}]" for i in range(len(given))]
        self.columns = [list(value.columns) if hasattr(value, "columns") else None for value in given]
        wanted = [*columns, *[None] * len(given)]
        self.arrays = [dtypes.as_numbers(_in_order(*each), each[-1]) for each in zip(given, wanted, self.names)]
        self.axes = [as_axis(axis, array.ndim) for axis, array in zip(axes, self.arrays)]
        self.count = self._agreed(self.axes, "samples (see `batch_axis`)")
        if window is not None and 0 in self.axes:
            raise ShapeError("with a `window`, every array must have the shape (time, batch, ...)")
        self.time = 1 if window is None else self._agreed([0] * len(axes), "time steps")
        self.batch_size = batch_size or self.count
        self.keeps_float64 = False

    def _agreed(self, axes: list[int], what: str) -> int:
        sizes = {array.shape[axis] for array, axis in zip(self.arrays, axes)}
        if len(sizes) > 1 or 0 in sizes:
            shapes = " and ".join(str(array.shape) for array in self.arrays)
            raise ShapeError(f"`{self.name}` needs arrays with equally many {what}, at least one, but got {shapes}")
        return int(sizes.pop())

    @property
    def has_float64(self) -> bool:
        return any(array.dtype.kind == "f" and array.itemsize > 4 for array in self.arrays)

    def _dtype(self, array: Array) -> DType:
        is_wide = self.keeps_float64 and array.dtype.kind == "f" and array.itemsize > 4
        return FLOAT64 if is_wide else dtypes.default_dtype(array)

    def inputs(self) -> list[Tensor]:
        declared = []
        for name, array, axis in zip(self.names, self.arrays, self.axes):
            names = {axis: "batch"} | ({} if self.window is None else {0: "time"})
            shape = [names.get(each, size) for each, size in enumerate(array.shape)]
            declared.append(ops.input(name, shape, self._dtype(array)))
        return declared

    def _cuts(self, start: Position) -> list[int]:
        """Where each batch from `start` on begins, and the last ends."""
        last = self.count - (self.batch_size > 1)  # a lone sample joins the batch before it, for batch norm
        later = range(start.samples + (start.batch or self.batch_size), last, self.batch_size)
        return [start.samples, *later, self.count] if start.samples < self.count else [self.count]

    def calls(self, start: Position) -> int:
        """How many an epoch has from `start` on."""
        window = self.window or 1
        return (len(self._cuts(start)) - 1) * len(range(0, self.time, window)) - start.time // window

    def batches(self, rng: np.random.Generator | None, start: Position) -> Iterator[Batch]:
        order = np.arange(self.count) if rng is None else rng.permutation(self.count)
        cuts, window = self._cuts(start), self.window or 1
        for begin, end in itertools.pairwise(cuts):
            rows = order[begin:end] if end - begin < self.count else np.arange(self.count)
            for time in range(start.time if begin == start.samples else 0, self.time, window):
                following = Position(begin, end - begin, time + window) if time + window < self.time else Position(end)
                yield Batch(self.part(rows, time), rows, time == 0, following)

    def part(self, rows: Array, time: int) -> list[Array]:
        """Some samples of each array, in the window that starts at `time`."""
        parts = [array[time : time + self.window] for array in self.arrays] if self.window else self.arrays
        if len(rows) == self.count:
            return parts
        return [  # `take` is the quicker, but first copies the whole of an array that has gaps
            part.take(rows, axis) if part.flags.c_contiguous else part[(slice(None),) * axis + (rows,)]
            for part, axis in zip(parts, self.axes)
        ]

    def rows_not_finite(self, batch: Batch) -> dict[str, set[int]]:
        """The batch's samples that hold NaN or inf, for each array that has any."""
        found = {}
        for name, array, axis in zip(self.names, batch.arrays, self.axes):
            if not (finite := np.isfinite(np.moveaxis(array, axis, 0)).reshape(len(batch.rows), -1).all(1)).all():
                found[name] = set(batch.rows[~finite].tolist())
        return found

    def is_finite(self) -> bool:
        floating = (array for array in self.arrays if array.dtype.kind == "f")
        return all(np.isfinite(chunk).all() for array in floating for chunk in _chunks(array))

    def digests(self) -> dict[str, str]:
        """A description of each array that changes with any of the values that are fed."""
        digests = {}
        for name, array, axis in zip(self.names, self.arrays, self.axes):
            dtype, checksum = self._dtype(array) if array.dtype.kind == "f" else dtypes.INT64, 0
            for chunk in _chunks(array):
                checksum = zlib.crc32(np.ascontiguousarray(dtypes.convert(chunk, dtype, name)).data, checksum)
            digests[name] = f"shape {array.shape}, batch axis {axis}, checksum {checksum:08x}"
        return digests


def _chunks(array: Array) -> Iterator[Array]:
    rows = max(1, _CHUNK_ELEMENTS * len(array) // max(array.size, 1))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def _in_order(value: Any, columns: list[Any] | None, what: str) -> Any:
    """A data frame with its columns in the order of the training data's."""
    if columns is None or not hasattr(value, "columns") or list(value.columns) == columns:
        return value
    if differing := [name for name in [*columns, *value.columns] if (name in columns) != (name in value.columns)]:
        raise GraphcError(f"{what} and the training data differ in the columns {differing!r:.200}")
    return value[columns]


def listed(rows: Mapping[str, set[int]]) -> str:
    """As in "rows 3, 17 of data[0]"."""
    parts = []
    for name, found in sorted(rows.items()):
        more = f" and {len(found) - 20} more" if len(found) > 20 else ""
        parts.append(f"row{'s' * (len(found) > 1)} {', '.join(map(str, sorted(found)[:20]))}{more} of {name}")
    return ", and ".join(parts)
