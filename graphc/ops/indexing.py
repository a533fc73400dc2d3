"""NumPy's indexing, and the ops that look up or change elements by index."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import OutOfRangeError, ShapeError
from graphc.graph import dtypes, sizes
from graphc.graph.dtypes import FLOAT32, INT32
from graphc.graph.sizes import Dim, Shape, Size
from graphc.graph.tensor import Tensor
from graphc.ops import operands
from graphc.ops.elementwise import add, checked, where
from graphc.ops.operands import as_axis, as_dim, as_indices, as_tensor
from graphc.primitives import leaves, views
from graphc.primitives.elementwise import cast
from graphc.primitives.lookups import ONE_HOT, PUT, SCATTER, TAKE, few_rows, last_occurrence, scatter_add

_OUT_OF_RANGE = "index {value} is out of range for an axis of size {limit}"


def positions(indices: Any, size: Dim) -> Tensor:
    """Checked int64 indices into an axis, with negative ones counted from its end."""
    i = as_indices(indices)
    if i.op is leaves.CONSTANT and isinstance(size, int):
        array = i.attrs["data"].array
        outside = array[(array < -size) | (array >= size)]
        if outside.size:
            raise OutOfRangeError(_OUT_OF_RANGE.format(value=outside[0], limit=size))
    i = checked(i, (i >= -size) & (i < size), size, OutOfRangeError, _OUT_OF_RANGE)
    return where(i < 0, i + size, i)


def class_labels(labels: Any, classes: Dim) -> Tensor:
    """Checked int64 labels. Unlike an index, a negative one is an error."""
    i = as_indices(labels, "class labels")
    text = "class label {value} is out of range for {limit} classes"
    return checked(i, (i >= 0) & (i < classes), classes, OutOfRangeError, text)


def _from_start(i: Dim, size: Dim) -> Dim:
    """Python's rule for an index whose sign may be unknown until the call."""
    if sizes.is_nonnegative(i):
        return i
    return i + size * (sizes.clamp(-i) - sizes.clamp(-i - 1))


def _bound(i: Dim, size: Dim, low: int) -> Dim:
    """The end of a slice, kept between `low` and `low + size`."""
    if isinstance(i, int) and i < 0:
        return low + sizes.clamp(i + size - low)
    return low + sizes.smaller(size, sizes.clamp(_from_start(i, size) - low))


def sliced(x: Tensor, axis: int, key: slice) -> Tensor:
    size, step = x.shape[axis], 1 if key.step is None else int(as_dim(key.step))
    if step == 0:
        raise ShapeError("a slice's step cannot be zero")
    low = 0 if step > 0 else -1
    ends: list[Dim] = [0, size] if step > 0 else [size - 1, -1]
    start, stop = (end if i is None else _bound(as_dim(i), size, low) for i, end in zip((key.start, key.stop), ends))
    span = stop - start if step > 0 else start - stop
    if key.start is not None and key.stop is not None:  # only then can the ends cross
        span = sizes.clamp(span)
    return views.narrow(x, axis, start, (span + abs(step) - 1) // abs(step), step)


def _picked(x: Tensor, axis: int, key: Any) -> Tensor:
    """One element of an axis, which stays with size 1."""
    i, size = as_dim(key), x.shape[axis]
    problem = _OUT_OF_RANGE.format(value=i, limit=size)
    for needed in (i + 1, -i):
        x = operands.require(x, size, needed, problem, equal=False, error=OutOfRangeError)
    return views.narrow(x, axis, _from_start(i, size), 1)


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer | Size) and not isinstance(item, bool)


def _is_array(item: Any) -> bool:
    return not (item is None or item is Ellipsis or isinstance(item, slice) or _is_integer(item))


def _spelled_out(key: Any, x: Tensor) -> list[Any]:
    """The key with an item for every axis of `x`, and None for each new axis. An ellipsis stays as a gap."""
    items = list(key) if isinstance(key, tuple) else [key]
    items = [as_indices(item) if _is_array(item) else item for item in items]
    gaps = [i for i, item in enumerate(items) if item is Ellipsis]
    missing = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(gaps) > 1:
        raise OutOfRangeError(f"too many indices for the shape {x.shape}")
    place = gaps[0] if gaps else len(items)
    return items[:place] + [slice(None)] * missing + items[place:]


def index(x: Tensor, key: Any) -> Tensor:
    return _indexed(x, _spelled_out(key, x), _lookup)


def _indexed(x: Tensor, items: list[Any], look_up: Callable[[Tensor, dict[int, Tensor], list[int]], Tensor]) -> Tensor:
    advanced = [i for i, item in enumerate(items) if _is_array(item) or _is_integer(item)]
    items = [item for item in items if item is not Ellipsis]
    x = _basic(x, items)
    arrays = {axis: item for axis, item in enumerate(items) if _is_array(item)}
    integers = [axis for axis, item in enumerate(items) if _is_integer(item)]
    if not arrays:
        return views.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in integers))
    found = look_up(x, arrays, integers)
    if advanced[-1] - advanced[0] >= len(advanced):  # NumPy puts separated index arrays' axes first
        return found
    rank, place = found.ndim - (x.ndim - len(advanced)), min([*arrays, *integers])
    return views.transpose(found, [*range(rank, rank + place), *range(rank), *range(rank + place, found.ndim)])


def _basic(x: Tensor, items: list[Any]) -> Tensor:
    """Slices, integers and new axes applied, leaving one axis for each item."""
    old = iter(x.shape)
    x = views.reshape(x, tuple(1 if item is None else next(old) for item in items))
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            x = sliced(x, axis, item)
        elif _is_integer(item):
            x = _picked(x, axis, item)
    return x


def _lookup(x: Tensor, arrays: dict[int, Tensor], gone: list[int]) -> Tensor:
    """The indexed axes, merged into one and looked up. The other axes follow those of the indices."""
    checked_arrays = [positions(array, x.shape[axis]) for axis, array in arrays.items()]
    flat, *others = operands.broadcast_together(checked_arrays, "indexing")
    for axis, array in zip(list(arrays)[1:], others):
        flat = flat * x.shape[axis] + array
    rest = [axis for axis in range(x.ndim) if axis not in arrays and axis not in gone]
    rows = sizes.product(x.shape[axis] for axis in arrays)
    table = views.transpose(x, [*arrays, *gone, *rest])
    return TAKE(views.reshape(table, (rows, *(x.shape[axis] for axis in rest))), flat)


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or elements of `x.flatten()`. A bad index fails the call."""
    x = as_tensor(x).flatten() if axis is None else as_tensor(x)
    return index(x, (slice(None),) * as_axis(axis or 0, x.ndim) + (as_indices(indices),))


def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Tensor:
    """For each position of the other axes, the elements at its own `indices` along `axis`."""
    x, indices = as_tensor(x), as_indices(indices)
    if x.ndim != indices.ndim:
        raise ShapeError(f"take_along_axis needs equally many axes, but got {x.shape} and {indices.shape}")
    axis = as_axis(axis, x.ndim)
    parts = [
        positions(indices, size)
        if i == axis
        else views.reshape(leaves.IOTA(size=size), (size,) + (1,) * (x.ndim - 1 - i))
        for i, size in enumerate(x.shape)
    ]
    flat, *others = operands.broadcast_together(parts, f"take_along_axis on {x.shape} and {indices.shape}")
    for size, part in zip(x.shape[1:], others):
        flat = flat * size + part
    return TAKE(x.flatten(), flat)


def one_hot(labels: Any, num_classes: Any, dtype: Any = FLOAT32) -> Tensor:
    """A new last axis, which is 1 at each label. A product with it compiles to a lookup."""
    (classes,) = operands.as_shape(num_classes)
    return ONE_HOT(class_labels(labels, classes), classes=classes, dtype=dtypes.as_dtype(dtype))


def _row_numbers(shape: Shape, items: list[Any]) -> Tensor:
    """`arange(size).reshape(shape)[key]`, at the cost of the result alone."""
    keys = {i: item for i, item in enumerate(item for item in items if item is not Ellipsis) if item is not None}
    lengths = dict(zip(keys, shape))
    strides = {axis: sizes.product(shape[i + 1 :]) for i, axis in enumerate(keys)}

    def computed(x: Tensor, arrays: dict[int, Tensor], gone: list[int]) -> Tensor:
        terms = [positions(array, lengths[axis]) * strides[axis] for axis, array in arrays.items()]
        offset = functools.reduce(operator.add, operands.broadcast_together(terms, "indexing"))
        kept = [axis for axis in range(x.ndim) if axis not in [*arrays, *gone]]
        offset = views.reshape(offset, offset.shape + (1,) * len(kept))
        for axis in (axis for axis in keys if axis not in arrays):
            along = _basic(leaves.IOTA(size=lengths[axis]), [keys[axis]]) * strides[axis]
            offset = add(offset, views.reshape(along, tuple(along.size if each == axis else 1 for each in kept)))
        return offset

    return _indexed(views.reshape(leaves.IOTA(size=sizes.product(shape)), shape), items, computed)


@dataclass(frozen=True, eq=False)
class Updater:
    """`x.at[key]`. Each method gives a changed copy of `x`, at the cost of the elements that it changes."""

    x: Tensor
    key: Any = Ellipsis

    def __getitem__(self, key: Any) -> "Updater":
        return Updater(self.x, key)

    def set(self, values: Any) -> Tensor:
        """`x` with `values` at the key. Of repeated indices, the last one wins."""
        table, rows, values = self._rows(values)
        unique = all(item.size == 1 for item in _spelled_out(self.key, self.x) if _is_array(item))
        return views.reshape(PUT(table, values, rows, unique=unique), self.x.shape)

    def add(self, values: Any) -> Tensor:
        """`x` with `values` added at the key. Repeated indices add up."""
        table, rows, values = self._rows(values)
        (values,) = operands.promote(values, least=INT32)
        return views.reshape(cast(table + scatter_add(values, rows, table.shape[0]), table.dtype), self.x.shape)

    def max(self, values: Any) -> Tensor:
        """`x` with the largest of its own elements and `values` at the key. Ties share the gradient equally."""
        return self._extreme(values, "maximum")

    def min(self, values: Any) -> Tensor:
        """`x` with the smallest of its own elements and `values` at the key. Ties share the gradient equally."""
        return self._extreme(values, "minimum")

    def _extreme(self, values: Any, combine: str) -> Tensor:
        """The old rows compete with the new: all the table's, or else each that the key names, once."""
        table, rows, values = self._rows(values)
        rows, count = rows.flatten(), rows.size
        (values,) = operands.promote(views.reshape(values, (count, *table.shape[1:])), least=INT32)

        def best(old: Tensor, places: Tensor) -> Tensor:
            indices = views.concat([leaves.IOTA(size=old.shape[0]), places], 0)
            rivals = views.concat([cast(old, values.dtype), values], 0)
            return cast(SCATTER(rivals, indices, rows=old.shape[0], combine=combine), table.dtype)

        if not few_rows(count, table.shape):
            return views.reshape(best(table, rows), self.x.shape)
        last = last_occurrence(rows, table.shape[0])
        return views.reshape(PUT(table, TAKE(best(TAKE(table, rows), last), last), rows), self.x.shape)

    def _rows(self, values: Any) -> tuple[Tensor, Tensor, Tensor]:
        """`x` as a table whose rows span the last axes that the key takes whole; the rows it names; their values."""
        items, lead = _spelled_out(self.key, self.x), self.x.ndim
        while items and (items[-1] is Ellipsis or (isinstance(items[-1], slice) and items[-1] == slice(None))):
            lead -= items.pop() is not Ellipsis
        table = views.reshape(self.x, (sizes.product(self.x.shape[:lead]), *self.x.shape[lead:]))
        is_lookup = len(items) == 1 and _is_array(items[0])
        rows = positions(items[0], table.shape[0]) if is_lookup else _row_numbers(self.x.shape[:lead], items)
        values, shape = as_tensor(values, self.x.dtype), rows.shape + table.shape[1:]
        problem = f"cannot put values of shape {values.shape} in a place of shape {shape}"
        return table, rows, operands.stretch(values, shape, problem)
