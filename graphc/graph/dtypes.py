"""The five element types, and how they combine."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from graphc.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype("bool")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
_BY_RANK = (BOOL, INT32, INT64, FLOAT32, FLOAT64)


def as_dtype(name: Any) -> DType:
    try:
        dtype: DType = np.dtype(name)
    except TypeError:
        raise DTypeError(f"{name!r} is not a dtype") from None
    if name is None or dtype not in _BY_RANK:
        raise DTypeError(f"dtype {name} is not supported: use one of {', '.join(map(str, _BY_RANK))}")
    return _BY_RANK[_BY_RANK.index(dtype)]


def widest(dtypes: Iterable[DType]) -> DType:
    return max(dtypes, key=_BY_RANK.index)


def default_dtype(array: Array) -> DType:
    """The type that data takes when nothing else decides it."""
    if array.dtype.kind == "f":
        return FLOAT32
    if array.dtype.kind == "b":
        return BOOL
    return INT32 if np.can_cast(array.dtype, INT32) else INT64


def as_numbers(value: Any, what: str) -> Array:
    if hasattr(value, "columns") and len({*value.columns}) == len(value.columns) > 0:
        # NumPy makes objects of a data frame that mixes booleans and numbers.
        return np.stack([as_numbers(value[name], f"column {name!r} of {what}") for name in value.columns], 1)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DTypeError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"{what} must hold real numbers of at most 64 bits, but got {value!r:.60}")
    if _has_masked_entries(value, array.ndim):
        raise DTypeError(f"{what} has masked entries, but tensors have no mask: use .filled(value), or leave them out")
    return array


def _has_masked_entries(value: Any, ndim: int) -> bool:
    """Whether `value` is a numpy.ma array with masked entries, or nested lists with one among their rows."""
    if isinstance(value, list | tuple):
        return ndim > 1 and any(_has_masked_entries(row, ndim - 1) for row in value)
    return hasattr(value, "mask") and np.ma.is_masked(value)


def fits(array: Array, dtype: DType) -> bool:
    """Whether the integer or boolean type `dtype` holds every value of an integer array."""
    if array.size == 0 or np.can_cast(array.dtype, dtype):
        return True
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= int(array.min()) and int(array.max()) <= high


def convert_whole(value: Any, dtype: DType, what: str) -> Array:
    """Like `convert`, but floats that are whole numbers may become integers, as in np.zeros(3) for int32."""
    array = as_numbers(value, what)
    if array.dtype.kind == "f" and dtype.kind != "f" and ((array == np.trunc(array)) & (abs(array) < 2.0**63)).all():
        array = array.astype(INT64)
    return convert(array, dtype, what)


def convert(value: Any, dtype: DType, what: str) -> Array:
    """`value` as an array of `dtype`, refusing any conversion that does more than round."""
    array = as_numbers(value, what)
    if array.dtype == dtype:
        return array
    if dtype.kind != "f" and array.dtype.kind == "f" and array.size:
        raise DTypeError(f"{what} is {dtype}, but got {array.dtype} values")
    if dtype.kind != "f" and not fits(array, dtype):
        raise DTypeError(f"{what} is {dtype}, which cannot hold values from {array.min()} to {array.max()}")
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.astype(dtype)
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)]).max()
        raise DTypeError(f"{what} is {dtype}, which cannot hold {largest}") from None
