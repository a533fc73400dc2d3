"""Turning what users pass into tensors of one type and one shape."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.graph import dtypes, sizes
from graphc.graph.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from graphc.graph.sizes import Dim, Shape, Size
from graphc.graph.tensor import Tensor
from graphc.ops import scalars
from graphc.primitives import leaves, views
from graphc.primitives.elementwise import cast
from graphc.primitives.markers import REQUIRE, SizeCheck


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    if isinstance(value, Size | scalars.WeakScalar):
        return scalars.converted(value, dtype)
    if isinstance(value, int) and dtype is not None and dtype.kind == "f":
        value = float(value) if abs(value) <= sys.float_info.max else value  # NumPy has no type for a long int
    if _holds_symbols(value):
        parts = promote(*value) if dtype is None else [as_tensor(item, dtype) for item in value]
        value = views.concat([views.reshape(x, (1, *x.shape)) for x in same_shape(parts, "a list")], 0)
    if isinstance(value, Tensor):
        return value if dtype is None else cast(value, dtype)
    array = dtypes.as_numbers(value, "an operand")
    dtype = dtypes.default_dtype(array) if dtype is None else dtype
    if array.ndim == 0 and dtype.kind == "f":
        return leaves.literal(array.item(), dtype)
    return leaves.from_array(dtypes.convert_whole(array, dtype, "an operand").copy())


def _holds_symbols(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Tensor | Size) or _holds_symbols(item) for item in value
    )


def promote(*values: Any, least: DType = BOOL) -> list[Tensor]:
    """The values as tensors of one type. Tensors decide it, and a size is int64; other values only raise its kind."""
    items = [as_tensor(value) if _holds_symbols(value) else value for value in values]
    given = [INT64 if isinstance(item, Size) else item.dtype for item in items if isinstance(item, Tensor | Size)]
    dtype = dtypes.widest([least, *given])
    if dtype.kind != "f":
        others = (item for item in items if not isinstance(item, Tensor | Size))
        dtype = dtypes.widest([dtype, *(_least_type(item, adapts=bool(given)) for item in others)])
    return [as_tensor(item, dtype) for item in items]


def _least_type(value: Any, adapts: bool) -> DType:
    array = dtypes.as_numbers(value, "an operand")
    if adapts and array.dtype.kind in "iu":
        return INT32 if dtypes.fits(array, INT32) else INT64
    return dtypes.default_dtype(array)


def floating(value: Any) -> Tensor:
    return promote(value, least=FLOAT32)[0]


def as_indices(value: Any, what: str = "indices") -> Tensor:
    empty = isinstance(value, list | tuple) and not value
    tensor = as_tensor(value, INT64 if empty else None)
    if tensor.dtype == BOOL:
        raise ShapeError(
            f"boolean {what} would give a shape that depends on the data, which cannot be compiled: "
            "use gx.where(mask, x, 0), or gx.where(mask, new, x) to change elements"
        )
    if tensor.dtype.kind != "i":
        raise DTypeError(f"{what} must be integers, but got {tensor.dtype}")
    return cast(tensor, INT64)


def as_dim(size: Any) -> Dim:
    if isinstance(size, Size):
        return size
    if isinstance(size, str):
        return sizes.named(size)
    if isinstance(size, Tensor) and size.op is leaves.SIZE:
        return as_dim(size.attrs["size"])
    if isinstance(size, Tensor):
        raise ShapeError("a size cannot depend on a tensor's value: use an int, x.shape[i] or gx.size(name)")
    try:
        return operator.index(size)
    except TypeError:
        raise ShapeError(f"a size must be an int or a name, but got {size!r}") from None


def as_dims(shape: Any) -> Shape:
    return tuple(map(as_dim, shape if isinstance(shape, tuple | list | np.ndarray) else (shape,)))


def as_shape(shape: Any) -> Shape:
    dims = as_dims(shape)
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise ShapeError(f"the shape {dims} has a negative size")
    return dims


def as_axis(axis: Any, ndim: int) -> int:
    if not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        raise ShapeError(f"axis {axis!r} is out of range for a tensor with {ndim} axes")
    return int(axis) % ndim


def as_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """`axis` as a tuple of non-negative axes. None means every axis."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple(as_axis(axis, ndim) for axis in (axes if isinstance(axes, tuple | list | range) else [axes]))
    if len(set(found)) != len(found):
        raise ShapeError(f"an axis is repeated in {axes}")
    return found


def require(
    x: Tensor, left: Dim, right: Dim, problem: str, equal: bool = True, error: type[GraphcError] = ShapeError
) -> Tensor:
    """`x`, provided that `left == right` (or `>=`): checked now if possible, and otherwise at each call."""
    excess = left - right
    if excess == 0 or (not equal and sizes.is_nonnegative(excess)):
        return x
    if sizes.is_nonnegative(-excess - 1) or (equal and sizes.is_nonnegative(excess - 1)):
        raise error(problem)
    return REQUIRE(x, check=SizeCheck(left, right, equal, problem, error))


def conform(x: Tensor, shape: Shape, problem: str) -> Tensor:
    """`x`, whose sizes must equal those of `shape`."""
    if x.shape == shape:
        return x
    if x.ndim != len(shape):
        raise ShapeError(problem)
    for size, wanted in zip(x.shape, shape):
        x = require(x, size, wanted, problem)
    return views.RESIZE(x, shape=shape)


def agreed_size(options: Sequence[Dim]) -> Dim:
    """Of sizes that must be equal, the one to go on with: a literal if there is one."""
    return next((size for size in options if isinstance(size, int)), options[0])


def _listed(tensors: Sequence[Tensor]) -> str:
    return " and ".join(str(shape) for shape in dict.fromkeys(x.shape for x in tensors))


def same_shape(tensors: Sequence[Tensor], what: str) -> list[Tensor]:
    """The tensors, which must have equal shapes without broadcasting."""
    problem = f"{what} needs equal shapes, but got {_listed(tensors)}"
    shape = tuple(map(agreed_size, zip(*(x.shape for x in tensors))))
    return [conform(x, shape, problem) for x in tensors]


def common_shape(shapes: Sequence[Shape]) -> Shape:
    ndim = max(map(len, shapes))
    columns = zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes))
    return tuple(map(_broadcast_size, columns))


def _broadcast_size(options: Sequence[Dim]) -> Dim:
    others = [size for size in options if size != 1] or [1]
    return agreed_size([size for size in others if not sizes.is_unit(size)] or others)


def stretch(x: Tensor, shape: Shape, problem: str) -> Tensor:
    """`x` broadcast to `shape`. Only a literal 1 stretches, and a slice of one element."""
    if x.ndim > len(shape):
        raise ShapeError(problem)
    aligned = shape[len(shape) - x.ndim :]
    for axis, (size, wanted) in enumerate(zip(x.shape, aligned)):
        if size not in (1, wanted) and sizes.is_unit(size):  # it may be empty only if the result is
            x = views.pad(require(x, size, sizes.smaller(wanted, 1), problem, equal=False), axis, 0, 1)
    own = tuple(1 if size == 1 else wanted for size, wanted in zip(x.shape, aligned))
    return views.broadcast(conform(x, own, problem), shape)


def broadcast_together(tensors: Sequence[Tensor], what: str) -> list[Tensor]:
    if all(x.shape == tensors[0].shape for x in tensors):
        return list(tensors)
    shape = common_shape([x.shape for x in tensors])
    problem = f"{what} cannot broadcast the shapes {_listed(tensors)}"
    return [stretch(x, shape, problem) for x in tensors]
