"""A rank's part of a batch."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.errors import GraphcError, ShapeError
from graphc.graph import dtypes, sizes
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.parallel.batch import Batch
from graphc.runtime.signature import Signature, size_argument


def part(count: int, index: int, parts: int) -> slice:
    """One of `parts` runs of nearly equal length that make up `count` items. The longer ones come first."""
    length, longer = divmod(count, parts)
    return slice(*(i * length + min(i, longer) for i in (index, index + 1)))


class Splitter:
    """Takes one part, along the batch, of every argument that has it."""

    def __init__(self, inputs: Sequence[Tensor | Size], batch: Batch, index: int, parts: int) -> None:
        self._signature, self._batch, self._place = Signature(inputs, []), batch, (index, parts)
        self._axes = [self.axis(item) if isinstance(item, Tensor) else None for item in inputs]
        self._keys = functools.lru_cache(self._keys_for)

    def axis(self, x: Tensor) -> int | None:
        axes = self._batch.axes(x)
        if len(axes) > 1 or any(self._batch.shape(x)[axis] != self._batch.size for axis in axes):
            name = self._batch.name
            raise GraphcError(f"{x!r} cannot be divided among the ranks: it needs one axis of size {name!r}")
        return axes[0] if axes else None

    def __call__(self, positional: Sequence[Any], by_name: Mapping[str, Any]) -> tuple[list[Any], int, int]:
        """This rank's arguments, the size of the whole batch, and the first row of this rank's."""
        inputs, values = self._signature.inputs, self._signature.arrange(positional, by_name)
        values = [converted(item, value) for item, value in zip(inputs, values)]
        keys, *place = self._keys(tuple((value,) if isinstance(value, int) else value.shape for value in values))
        return [key if isinstance(key, int) else value[key] for key, value in zip(keys, values)], place[0], place[1]

    def _keys_for(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[list[Any], int, int]:
        """The index of each array's part, and the value of each size."""
        bound = self._signature.bind(shapes)
        count = bound[self._batch.name]
        for name, value in bound.items():
            if value != count and self._batch.canonical(sizes.named(name)) == self._batch.size:
                raise ShapeError(
                    f"the sizes {self._batch.name!r} and {name!r} must be equal, but are {count} and {value}"
                )
        if count in self._batch.tie.values() and self._place[1] > 1:
            raise ShapeError(
                f"the line {self._batch.fixed_by} fixes the size {self._batch.name!r} at {count}, but each rank takes "
                "only a part of those rows: leave the size free, or declare that tensor for one rank's shard"
            )
        rows = part(count, *self._place)
        keys: list[Any] = []
        for item, shape, axis in zip(self._signature.inputs, shapes, self._axes):
            if isinstance(item, Tensor):
                keys.append((*(rows if i == axis else slice(None) for i in range(item.ndim)), ...))
            else:
                keys.append(rows.stop - rows.start if self._batch.is_in(item) else shape[0])
        return keys, count, rows.start


def converted(item: Tensor | Size, value: Any) -> Any:
    """The argument for an input, as an array of its type or as an int."""
    if isinstance(item, Size):
        return size_argument(value, repr(item))
    if type(value) is np.ndarray and value.dtype == item.dtype:
        return value
    return dtypes.convert(value, item.dtype, f"the input {item.name!r} (declared at {item.source})")
