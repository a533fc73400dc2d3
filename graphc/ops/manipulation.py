"""Ops that rearrange elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.errors import ShapeError
from graphc.graph import sizes
from graphc.graph.tensor import Tensor
from graphc.ops import creation, indexing, operands
from graphc.ops.operands import as_axes, as_axis, as_dim, as_shape, as_tensor, promote, require
from graphc.primitives import views
from graphc.primitives.lookups import TAKE
from graphc.primitives.views import with_size


def reshape(x: Any, shape: Any) -> Tensor:
    """The same elements, in row-major order, in a new shape. One size may be -1, to take up the rest."""
    x, wanted = as_tensor(x), operands.as_dims(shape)
    problem = f"cannot reshape {x.shape} to {wanted}"
    if -1 in wanted:
        known = sizes.product(as_shape(with_size(wanted, wanted.index(-1), 1)))
        if known == 0:
            raise ShapeError(problem)
        wanted = with_size(wanted, wanted.index(-1), x.size // known)
    return views.reshape(require(x, x.size, sizes.product(as_shape(wanted)), problem), wanted)


def permute_dims(x: Any, axes: Any) -> Tensor:
    """`x` with its axes reordered: axis i of the result is axis `axes[i]` of `x`."""
    x = as_tensor(x)
    order = as_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"{axes} is not an order of the axes of the shape {x.shape}")
    return views.transpose(x, order)


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with two of its axes exchanged."""
    x = as_tensor(x)
    order = list(range(x.ndim))
    first, second = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return views.transpose(x, order)


def matrix_transpose(x: Any) -> Tensor:
    """`x` with its last two axes exchanged, which transposes each matrix of a batch."""
    return swapaxes(x, -1, -2)


def moveaxis(x: Any, source: Any, destination: Any) -> Tensor:
    """`x` with the axes `source` moved to `destination`. The others keep their order."""
    x = as_tensor(x)
    moved, places = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"cannot move the axes {source} to {destination}")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return views.transpose(x, order)


def expand_dims(x: Any, axis: Any = 0) -> Tensor:
    """`x` with a new axis of size 1 at each position `axis` of the result."""
    x = as_tensor(x)
    ndim = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new, old = as_axes(axis, ndim), iter(x.shape)
    return views.reshape(x, tuple(1 if i in new else next(old) for i in range(ndim)))


def squeeze(x: Any, axis: Any = None) -> Tensor:
    """`x` without the given axes, which must have size 1. By default, without all of literal size 1."""
    x = as_tensor(x)
    gone = [i for i, size in enumerate(x.shape) if size == 1] if axis is None else as_axes(axis, x.ndim)
    for i in gone:
        x = require(x, x.shape[i], 1, f"cannot squeeze axis {i} of the shape {x.shape}")
    return views.reshape(x, tuple(size for i, size in enumerate(x.shape) if i not in gone))


def broadcast_to(x: Any, shape: Any) -> Tensor:
    """`x` stretched to `shape` by NumPy's broadcasting rules."""
    x, shape = as_tensor(x), as_shape(shape)
    return operands.stretch(x, shape, f"cannot broadcast the shape {x.shape} to {shape}")


def broadcast_arrays(*arrays: Any) -> list[Tensor]:
    """The arguments, each stretched to their common shape."""
    return operands.broadcast_together([as_tensor(x) for x in arrays], "broadcast_arrays")


def _parts(arrays: Sequence[Any], what: str) -> list[Tensor]:
    parts = promote(*arrays)
    if not parts:
        raise ShapeError(f"{what} needs at least one tensor")
    return parts


def concat(arrays: Sequence[Any], axis: int | None = 0) -> Tensor:
    """Join tensors along an existing axis, promoting their dtypes. `axis=None` flattens them first."""
    parts = _parts(arrays, "concat")
    if axis is None:
        return views.concat([part.flatten() for part in parts], 0)
    axis = as_axis(axis, parts[0].ndim)
    problem = f"cannot concat the shapes {' and '.join(str(part.shape) for part in parts)} on axis {axis}"
    if any(part.ndim != parts[0].ndim for part in parts):
        raise ShapeError(problem)
    shape = tuple(map(operands.agreed_size, zip(*(part.shape for part in parts))))
    parts = [operands.conform(part, with_size(shape, axis, part.shape[axis]), problem) for part in parts]
    return views.concat(parts, axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = operands.same_shape(_parts(arrays, "stack"), "stack")
    return concat([expand_dims(part, axis) for part in parts], axis)


def unstack(x: Any, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`, as a tuple. That axis needs a literal size."""
    return tuple(moveaxis(x, axis, 0))


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Split `x` along `axis` into a number of equal parts, or at the given indices."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    if hasattr(indices_or_sections, "__iter__"):
        bounds = itertools.pairwise([None, *indices_or_sections, None])
        return [indexing.sliced(x, axis, slice(start, stop)) for start, stop in bounds]
    count = int(as_dim(indices_or_sections))
    problem = f"cannot split axis {axis} of the shape {x.shape} into {count} equal parts"
    if count < 1:
        raise ShapeError(problem)
    size = x.shape[axis] // count
    x = require(x, x.shape[axis], size * count, problem)
    return [views.narrow(x, axis, i * size, size) for i in range(count)]


def flip(x: Any, axis: Any = None) -> Tensor:
    """`x` reversed along `axis`: an int, a tuple, or None for all."""
    result = as_tensor(x)
    for each in as_axes(axis, result.ndim):
        result = views.flip(result, each)
    return result


def roll(x: Any, shift: Any, axis: Any = None) -> Tensor:
    """`x` rotated by `shift` places along `axis`: what leaves at the end comes in at the start."""
    result = as_tensor(x)
    if axis is None:
        return views.reshape(roll(result.flatten(), shift, 0), result.shape)
    axes = as_axes(axis, result.ndim)
    shifts = shift if isinstance(shift, tuple | list) else [shift] * len(axes)
    if len(shifts) != len(axes):
        raise ShapeError(f"roll needs one shift, or one for each of the axes {axes}, but got {shift}")
    for each, amount in zip(axes, shifts):
        size = result.shape[each]
        pivot = -as_dim(amount) % (sizes.clamp(size - 1) + 1)  # never modulo 0
        parts = [views.narrow(result, each, pivot, size - pivot), views.narrow(result, each, 0, pivot)]
        result = views.concat(parts, each)
    return result


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element `repeats` times: one count, or a fixed list of them."""
    x = as_tensor(x).flatten() if axis is None else as_tensor(x)
    axis = as_axis(axis or 0, x.ndim)
    if hasattr(repeats, "__len__") and not isinstance(repeats, Tensor):
        x = require(x, x.shape[axis], len(repeats), f"{len(repeats)} counts do not fit the shape {x.shape}")
        rows = creation.asarray([i for i, count in enumerate(as_shape(repeats)) for _ in range(count)], "int64")
        return views.move_axis(TAKE(views.move_axis(x, axis, 0), rows), 0, axis)
    (count,), stretched = as_shape(repeats), expand_dims(x, axis + 1)
    stretched = views.broadcast(stretched, with_size(stretched.shape, axis + 1, count))
    return views.reshape(stretched, with_size(x.shape, axis, x.shape[axis] * count))


def tile(x: Any, repetitions: Any) -> Tensor:
    """`x` as a whole repeated `repetitions[i]` times along axis i. `repeat` repeats each element."""
    x, counts = as_tensor(x), as_shape(repetitions)
    ndim = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (ndim - len(counts)) + counts, (1,) * (ndim - x.ndim) + x.shape))
    stretched = views.reshape(x, tuple(dim for _, size in pairs for dim in (1, size)))
    stretched = views.broadcast(stretched, tuple(dim for pair in pairs for dim in pair))
    return views.reshape(stretched, tuple(count * size for count, size in pairs))


def pad(x: Any, pad_width: Any, constant_values: Any = 0) -> Tensor:
    """Pad with a constant. `pad_width` is one width, one (before, after) pair, or a pair for each axis."""
    result = as_tensor(x)
    pad_width = pad_width.tolist() if isinstance(pad_width, np.ndarray) else pad_width
    widths = list(pad_width) if isinstance(pad_width, tuple | list) else [pad_width] * 2
    pairs = widths if widths and isinstance(widths[0], tuple | list) else [widths] * result.ndim
    if len(pairs) != result.ndim or any(len(pair) != 2 for pair in pairs):
        raise ShapeError(f"the widths {pad_width} do not fit the shape {result.shape}")
    for axis, pair in enumerate(pairs):
        before, after = (
            creation.full(with_size(result.shape, axis, width), constant_values, result.dtype)
            for width in as_shape(pair)
        )
        result = views.concat([before, result, after], axis)
    return result
