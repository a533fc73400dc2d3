"""Reductions, and the ops built on them."""

import math
from typing import Any

from graphc.errors import GraphcError
from graphc.graph import dtypes, sizes
from graphc.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from graphc.graph.primitive import Primitive
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.ops import elementwise, operands
from graphc.ops.control.scan import scan
from graphc.ops.creation import arange, asarray
from graphc.ops.elementwise import astype, stop_gradient, where
from graphc.ops.indexing import take_along_axis
from graphc.ops.operands import as_axes, as_axis, as_tensor, floating, promote
from graphc.primitives import reductions, views
from graphc.primitives.elementwise import cast

_BLOCK = 8  # elements that `top_k` first judges by their maximum


def _finish(result: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    return views.reshape(result, tuple(shape))


def _reduce(primitive: Primitive, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = as_axes(axis, x.ndim)
    real = tuple(sorted(each for each in axes if x.shape[each] != 1))
    return _finish(primitive(x, axes=real) if real else x, x, axes, keepdims)


def _count(x: Tensor, axis: Any) -> Dim:
    return sizes.product(x.shape[each] for each in as_axes(axis, x.ndim))


def _as_rows(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` with `axes` merged into a last one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    moved = views.transpose(x, [*kept, *sorted(axes)])
    return views.reshape(moved, (*moved.shape[: len(kept)], _count(x, axes)))


def _summable(x: Any, dtype: Any) -> Tensor:
    tensor = asarray(x, dtype)
    return tensor if dtype is not None and tensor.dtype != BOOL else cast(tensor, _sum_type(tensor))


def _sum_type(x: Tensor) -> dtypes.DType:
    return x.dtype if x.dtype.kind == "f" else INT64


def sum(x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis` (an int, a tuple, or None for all). Booleans and integers add up as int64."""
    return _reduce(reductions.SUM, _summable(x, dtype), axis, keepdims)


def _extreme(primitive: Primitive, x: Any, axis: Any, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    x = operands.require(x, _count(x, axis), 1, f"the shape {x.shape} is empty: it has no {primitive}", False)
    return cast(_reduce(primitive, promote(x, least=INT32)[0], axis, keepdims), x.dtype)


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`, or over all axes. NaN propagates, and an empty axis is an error."""
    return _extreme(reductions.MAX, x, axis, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`, or over all axes. NaN propagates, and an empty axis is an error."""
    return _extreme(reductions.MIN, x, axis, keepdims)


def _for_moments(x: Any) -> tuple[Tensor, dtypes.DType]:
    """`x` as floats, and the result's type. Integers are rounded to float32 only at the end, or neighbours merge."""
    x = as_tensor(x)
    return (cast(x, FLOAT64), FLOAT32) if x.dtype.kind == "i" else (floating(x), dtypes.widest([x.dtype, FLOAT32]))


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis` (an int, a tuple, or None for all). That of integers or booleans is float32."""
    x, dtype = _for_moments(x)
    return cast(sum(x, axis, keepdims=keepdims) / _count(x, axis), dtype)


def var(x: Any, axis: Any = None, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The variance over `axis`: squared deviations over N - `correction`. Pass 1 for the unbiased estimate."""
    x, dtype = _for_moments(x)
    centred = x - mean(x, axis, keepdims=True)
    freedom = elementwise.maximum(as_tensor(_count(x, axis), x.dtype) - correction, 0)
    return cast(sum(centred * centred, axis, keepdims=keepdims) / freedom, dtype)


def _root(squares: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0."""
    return where(squares == 0, 0, elementwise.sqrt(squares))


def std(x: Any, axis: Any = None, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation, the square root of `var`. Its gradient is 0 where all elements are equal."""
    return _root(var(x, axis, correction, keepdims))


def count_nonzero(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """How many elements along `axis` are not 0, as int64."""
    return sum(astype(x, BOOL), axis, keepdims=keepdims)


def any(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Whether some element along `axis` is true or nonzero. It is False for an empty axis."""
    return _reduce(reductions.MAX, cast(astype(x, BOOL), INT32), axis, keepdims) > 0


def all(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis` is true or nonzero. It is True for an empty axis."""
    return ~any(~astype(x, BOOL), axis, keepdims)


def _first_extreme(primitive: Primitive, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = stop_gradient(x)
    axes = as_axes(axis, x.ndim)
    rows = _as_rows(x, axes)
    chosen = (rows == _extreme(primitive, rows, -1, True)) | elementwise.isnan(rows)
    return _finish(min(where(chosen, arange(rows.shape[-1]), rows.shape[-1]), -1), x, axes, keepdims)


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, or of the first NaN. With no `axis`, it indexes `x.flatten()`."""
    return _first_extreme(reductions.MAX, x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, or of the first NaN. With no `axis`, it indexes `x.flatten()`."""
    return _first_extreme(reductions.MIN, x, axis, keepdims)


def top_k(x: Any, k: Any, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest values in falling order, and their indices. Of equal values, the first comes first."""
    x, (k,) = as_tensor(x), operands.as_shape(k)
    axis = as_axis(axis, x.ndim)
    x = operands.require(x, x.shape[axis], k, f"axis {axis} of the shape {x.shape} has no top {k}", False)
    (rows,) = promote(stop_gradient(views.move_axis(x, axis, x.ndim - 1)), least=INT32)
    indices = views.move_axis(_best_places(rows, k), x.ndim - 1, axis)
    return take_along_axis(x, indices, axis), indices


def _best_places(rows: Tensor, k: Dim) -> Tensor:
    """The k best of a long row lie in the k blocks that have the best maxima, so only those are searched."""
    *others, width = rows.shape
    if not (isinstance(width, int) and isinstance(k, int) and k > 2 and width >= 1.5 * k * _BLOCK):
        return _by_passes(rows, arange(width), k)
    count = -(-width // _BLOCK)
    filler = views.full((*others, count * _BLOCK - width), reductions.identity("maximum", rows.dtype), rows.dtype)
    blocks = views.reshape(views.concat([rows, filler], len(others)), (*others, count, _BLOCK))
    chosen = _best_places(max(blocks, -1), k)[..., None]
    candidates, places = take_along_axis(blocks, chosen, -2), chosen * _BLOCK + arange(_BLOCK)
    shape = (*others, k * _BLOCK)
    return _by_passes(views.reshape(candidates, shape), views.reshape(places, shape), k)


def _by_passes(rows: Tensor, places: Tensor, k: Dim) -> Tensor:
    """The `places` of the k best, with one pass along the rows for each."""

    def take_best(left: Tensor, _: None) -> tuple[Tensor, Tensor]:
        top = _reduce(reductions.MAX, where(left, rows, reductions.identity("maximum", rows.dtype)), -1, True)
        chosen = left & ((rows == top) | elementwise.isnan(rows))
        best = _reduce(reductions.MIN, where(chosen, places, reductions.identity("minimum", INT64)), -1, False)
        return left & (places != best[..., None]), best

    return views.move_axis(scan(take_best, views.full(rows.shape, True, BOOL), length=k)[1], 0, rows.ndim - 1)


def _running(x: Tensor, axis: int, combine: Any, start: int) -> tuple[Tensor, Tensor]:
    """The last and all partial results along an axis, accumulated in a wide type."""
    steps, wide = views.move_axis(x, axis, 0), FLOAT64 if x.dtype.kind == "f" else x.dtype

    def step(total: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
        total = combine(total, cast(term, wide))
        return total, cast(total, x.dtype)

    last, partial = scan(step, views.full(steps.shape[1:], start, wide), steps)
    return cast(last, x.dtype), views.move_axis(partial, 0, axis)


def _cumulative(x: Tensor, axis: int | None, include_initial: bool, combine: Any, start: int) -> Tensor:
    x = x.flatten() if axis is None else x
    axis = as_axis(axis or 0, x.ndim)
    initial = views.full(views.with_size(x.shape, axis, int(include_initial)), start, x.dtype)
    return views.concat([initial, _running(x, axis, combine, start)[1]], axis)


def cumulative_sum(x: Any, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """Running sums along `axis`, or along `x.flatten()`. `include_initial` puts a 0 first."""
    return _cumulative(_summable(x, dtype), axis, include_initial, elementwise.add, 0)


def cumulative_prod(x: Any, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """Running products along `axis`, or along `x.flatten()`. `include_initial` puts a 1 first."""
    return _cumulative(_summable(x, dtype), axis, include_initial, elementwise.multiply, 1)


def prod(x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product over `axis` (an int, a tuple, or None for all). Its gradient is exact at zeros too."""
    x = _summable(x, dtype)
    axes = as_axes(axis, x.ndim)
    rows = _as_rows(x, axes)  # a scan never divides, so zeros are right in derivatives of any order
    return _finish(_running(rows, rows.ndim - 1, elementwise.multiply, 1)[0], x, axes, keepdims)


def _along_rows(primitive: Primitive, x: Any, axis: Any) -> Tensor:
    x = floating(x)
    axes = as_axes(axis, x.ndim)
    order = [*(each for each in range(x.ndim) if each not in axes), *sorted(axes)]
    result = views.reshape(primitive(_as_rows(x, axes)), tuple(x.shape[each] for each in order))
    return views.transpose(result, [order.index(each) for each in range(x.ndim)])


def softmax(x: Any, axis: Any = -1) -> Tensor:
    """exp(x) / sum(exp(x)) over `axis`, without overflow. A row that is all -inf gives 0."""
    return _along_rows(reductions.SOFTMAX, x, axis)


def log_softmax(x: Any, axis: Any = -1) -> Tensor:
    """x - logsumexp(x) over `axis`: the log of `softmax`, accurate where that underflows."""
    return _along_rows(reductions.LOG_SOFTMAX, x, axis)


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) over `axis`, without overflow or underflow."""
    x = floating(x)
    axes = as_axes(axis, x.ndim)
    return _finish(reductions.LOGSUMEXP(_as_rows(x, axes)), x, axes, keepdims)


def norm(x: Any, ord: float = 2, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The vector norm over `axis`, without overflow or underflow. Its gradient at 0 is 0."""
    x = floating(x)
    if not isinstance(ord, int | float) or not (ord >= 0 or ord == -math.inf):
        raise GraphcError(f"a norm's ord must be a number that is not negative, or -inf, but got {ord!r}")
    if ord in (0, 1):
        return sum(abs(x) if ord else cast(x != 0, x.dtype), axis, keepdims=keepdims)
    if math.isinf(ord):
        return (max if ord > 0 else min)(abs(x), axis, keepdims)
    if ord == 2 and x.dtype == FLOAT32:
        return cast(_root(sum(cast(x, FLOAT64) ** 2, axis, keepdims=keepdims)), FLOAT32)
    largest = stop_gradient(_reduce(reductions.MAX, abs(x), axis, True))
    scale = where(elementwise.isfinite(largest) & (largest > 0), largest, 1)
    powers = sum((x / scale if ord == 2 else abs(x / scale)) ** ord, axis, keepdims=True)
    return _finish(where(powers == 0, 0, scale * powers ** (1 / ord)), x, as_axes(axis, x.ndim), keepdims)
