"""A rank's part of a batch."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from graphc.errors import GraphcError
from graphc.graph import dtypes, sizes
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.runtime.signature import Signature, size_argument


def part(count: int, index: int, parts: int) -> slice:
    """One of `parts` runs of nearly equal length that make up `count` items. The longer ones come first."""
    length, longer = divmod(count, parts)
    return slice(*(i * length + min(i, longer) for i in (index, index + 1)))


class Splitter:
    """Takes one part, along the size named `batch`, of every argument that has that size."""

    def __init__(self, inputs: Sequence[Tensor | Size], batch: str, index: int, parts: int) -> None:
        self._signature, self._batch, self._place = Signature(inputs, []), batch, (index, parts)
        self._size = sizes.named(batch)
        self._keys = functools.lru_cache(self._keys_for)

    def axis(self, x: Tensor) -> int | None:
        if batch_axes := [axis for axis, dim in enumerate(x.shape) if self._batch in sizes.names(dim)]:
            if len(batch_axes) > 1 or x.shape[batch_axes[0]] != self._size:
                raise GraphcError(f"{x!r} cannot be divided among the ranks: it needs one axis of size {self._batch!r}")
            return batch_axes[0]
        return None

    def __call__(self, positional: Sequence[Any], by_name: Mapping[str, Any]) -> list[Any]:
        inputs, values = self._signature.inputs, self._signature.arrange(positional, by_name)
        values = [_checked(item, value) for item, value in zip(inputs, values)]
        keys = self._keys(tuple((value,) if isinstance(value, int) else value.shape for value in values))
        return [key if isinstance(key, int) else value[key] for key, value in zip(keys, values)]

    def _keys_for(self, shapes: tuple[tuple[int, ...], ...]) -> list[Any]:
        """The index of each array's part, and the value of each size."""
        rows = part(self._signature.bind(shapes)[self._batch], *self._place)
        keys: list[Any] = []
        for item, shape in zip(self._signature.inputs, shapes):
            if isinstance(item, Tensor):
                keys.append((*(rows if dim == self._size else slice(None) for dim in item.shape), ...))
            else:
                keys.append(rows.stop - rows.start if item == self._size else shape[0])
        return keys


def _checked(item: Tensor | Size, value: Any) -> Any:
    if isinstance(item, Size):
        return size_argument(value, repr(item))
    return dtypes.convert(value, item.dtype, f"the input {item.name!r} (declared at {item.source})")
