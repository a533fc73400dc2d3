"""Declaring tensors."""

from typing import Any

import numpy as np

from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.graph import dtypes, sizes
from graphc.graph.dtypes import FLOAT32, FLOAT64, Array
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.ops import operands
from graphc.ops.elementwise import floor, where
from graphc.ops.operands import as_dim, as_shape, as_tensor
from graphc.primitives import leaves, views
from graphc.primitives.elementwise import cast


def input(name: str, shape: Any, dtype: Any = "float32") -> Tensor:
    """A placeholder. Each size is an int, or a name that is bound at each call."""
    if not isinstance(name, str):
        raise GraphcError(f"an input's name must be a string, but got {name!r}")
    return leaves.INPUT(name=name, shape=as_shape(shape), dtype=dtypes.as_dtype(dtype))


def size(name: str) -> Size:
    """A named size. Listed among a function's inputs, it takes an int at each call."""
    if not isinstance(name, str):
        raise GraphcError(f"a size's name must be a string, but got {name!r}; x.size counts elements")
    return sizes.named(name)


def _stored(value: Any, dtype: Any, what: str) -> Array:
    array = dtypes.as_numbers(value, what)
    return dtypes.convert_whole(array, dtypes.default_dtype(array) if dtype is None else dtypes.as_dtype(dtype), what)


def param(array: Any, name: str | None = None, dtype: Any = None) -> Variable:
    """A trainable variable. It is float32 unless `dtype` says otherwise."""
    if dtype is not None and dtypes.as_dtype(dtype).kind != "f":
        raise DTypeError(f"a param must be floating, but got {dtype}: use gx.state for other types")
    return Variable(_stored(array, FLOAT32 if dtype is None else dtype, "a param"), name, trainable=True)


def state(array: Any, name: str | None = None, dtype: Any = None) -> Variable:
    """A variable that is not trained."""
    return Variable(_stored(array, dtype, "a state"), name, trainable=False)


def constant(array: Any, name: str | None = None, dtype: Any = None) -> Tensor:
    """A fixed value, copied now. `name` only labels errors about it."""
    return leaves.from_array(_stored(array, dtype, f"the constant {name!r}" if name else "a constant").copy())


def asarray(value: Any, dtype: Any = None) -> Tensor:
    """A tensor as it is; anything else as a constant."""
    return as_tensor(value, None if dtype is None else dtypes.as_dtype(dtype))


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """A tensor of `shape` filled with `fill_value`, which may be any tensor that broadcasts to it."""
    value, shape = asarray(fill_value, dtype), as_shape(shape)
    return operands.stretch(value, shape, f"cannot fill {shape} with shape {value.shape}")


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    """A tensor of zeros, float32 by default. `shape` may hold named sizes."""
    return full(shape, 0, FLOAT32 if dtype is None else dtype)


def ones(shape: Any, dtype: Any = None) -> Tensor:
    """A tensor of ones, float32 by default. `shape` may hold named sizes."""
    return full(shape, 1, FLOAT32 if dtype is None else dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """`fill_value` in the shape of `x`, and in its dtype unless `dtype` is given."""
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    """Zeros in the shape of `x`, and in its dtype unless `dtype` is given."""
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    """Ones in the shape of `x`, and in its dtype unless `dtype` is given."""
    return full_like(x, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    """Evenly spaced values. The ends may be named sizes."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not isinstance(step, int | float | np.number) or step == 0:
        raise GraphcError(f"arange needs a fixed step other than zero, but got {step!r}")
    if any(isinstance(value, float | np.floating) for value in (start, stop, step)):
        if any(isinstance(end, Size | Tensor) for end in (start, stop)):
            raise DTypeError("arange cannot mix named sizes with floats: scale gx.arange(n), or use gx.linspace")
        return asarray(np.arange(start, stop, float(step)), dtype)
    start, stop, step = as_dim(start), as_dim(stop), int(step)
    span = stop - start if step > 0 else start - stop
    values = leaves.IOTA(size=sizes.clamp((span + abs(step) - 1) // abs(step)))
    return asarray(values if (start, step) == (0, 1) else values * step + start, dtype)


def linspace(start: float, stop: float, num: Any, dtype: Any = None, endpoint: bool = True) -> Tensor:
    """`num` evenly spaced values, computed as NumPy does: in float64, and rounded down for an integer `dtype`."""
    dtype, intervals = dtypes.as_dtype(FLOAT32 if dtype is None else dtype), sizes.larger(as_dim(num) - endpoint, 1)
    first, last, steps = as_tensor(start, FLOAT64), as_tensor(stop, FLOAT64), arange(num)
    values = where(steps == intervals, last, steps * ((last - first) / intervals) + first)
    return cast(floor(values) if dtype.kind == "i" else values, dtype)


def _diagonal_offsets(rows: Any, columns: Any) -> Tensor:
    rows, columns = as_shape((rows, columns))
    return arange(columns) - arange(rows)[:, None]


def eye(n_rows: Any, n_cols: Any = None, k: int = 0, dtype: Any = None) -> Tensor:
    """A matrix with ones on diagonal `k` (above the main one if positive) and zeros elsewhere."""
    diagonal = _diagonal_offsets(n_rows, n_rows if n_cols is None else n_cols) == k
    return asarray(diagonal, FLOAT32 if dtype is None else dtype)


def _triangle(x: Any, k: int, lower: bool) -> Tensor:
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"a triangle needs at least two axes, but got the shape {x.shape}")
    offsets = _diagonal_offsets(*x.shape[-2:])
    return where(offsets <= k if lower else offsets >= k, x, views.full((), 0, x.dtype))


def tril(x: Any, k: int = 0) -> Tensor:
    """The lower triangle of the last two axes: `x` with zeros above diagonal `k`."""
    return _triangle(x, k, lower=True)


def triu(x: Any, k: int = 0) -> Tensor:
    """The upper triangle of the last two axes: `x` with zeros below diagonal `k`."""
    return _triangle(x, k, lower=False)
