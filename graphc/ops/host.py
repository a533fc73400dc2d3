"""`host_call`: a NumPy function of the user's as an op.

The primitive has one result. Several travel through it end to end, as one float64 vector.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.graph import context, dtypes, sizes, tree
from graphc.graph.context import Source
from graphc.graph.dtypes import FLOAT64, INT64, Array
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_tensor
from graphc.primitives import leaves, views
from graphc.primitives.elementwise import cast
from graphc.primitives.host import HOST_CALL

_HALF = 2**32  # a float64 cannot hold every int64, so those travel in two halves


def host_call(function: Callable[..., Any], *arguments: Any, like: Any) -> Any:
    """`function(*arguments)`, run in Python on NumPy arrays in the middle of each call.

    `like` is a tensor with the result's shape and dtype, or a tuple, list or dict of them; it is not computed.
    The function should be pure: it is not called unless a result is needed. Give it a gradient with `custom_grad`.
    """
    if not callable(function):
        raise GraphcError(f"host_call needs a function, but got {function!r:.60}")
    models = tree.leaves(like)
    if not models or not all(isinstance(model, Tensor) for model in models):
        raise DTypeError(f"`like` must be a tensor for each result, such as x or gx.zeros(shape), but got {like!r:.60}")
    inputs = [as_tensor(x) for x in tree.leaves(arguments)]
    call = _Call(function, arguments, like, context.user_line())
    if len(models) == 1:
        return tree.refill(like, [HOST_CALL(*inputs, function=call, shape=models[0].shape, dtype=models[0].dtype)])
    dims = [leaves.size_value(dim) for model in models for dim in model.shape]
    lengths = [model.size * (2 if model.dtype == INT64 else 1) for model in models]
    packed = HOST_CALL(*inputs, *dims, function=call, shape=(sizes.total(lengths),), dtype=FLOAT64)
    starts = itertools.accumulate(lengths, lambda start, length: start + length, initial=0)
    parts = (views.narrow(packed, 0, start, length) for start, length in zip(starts, lengths))
    return tree.refill(like, map(_unpacked, parts, models))


def _packed(array: Array, model: Tensor) -> Sequence[Array]:
    return np.divmod(array.ravel().astype(INT64), _HALF) if model.dtype == INT64 else [array.ravel()]


def _unpacked(part: Tensor, model: Tensor) -> Tensor:
    part = cast(part, model.dtype)
    if model.dtype == INT64:
        high, low = (views.narrow(part, 0, start, model.size) for start in (0, model.size))
        part = high * _HALF + low
    return views.reshape(part, model.shape)


@dataclass(eq=False, repr=False)
class _Call:
    """The user's function as the primitive calls it: on flat arrays, with its results checked."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    like: Any
    source: Source

    def __repr__(self) -> str:
        return f"the host_call of {getattr(self.function, '__name__', type(self.function).__name__)}"

    def __call__(self, shape: tuple[int, ...], *arrays: Array) -> Array:
        remaining, models = iter(arrays), tree.leaves(self.like)
        try:
            returned = self.function(*tree.refill(self.arguments, remaining))
        except Exception as error:
            error.add_note(f"in {self} (at {self.source}); no variable has changed")
            raise
        if len(models) == 1:
            return self._checked(returned, [shape])[0]
        shapes = [tuple(int(next(remaining)) for _ in model.shape) for model in models]
        parts = map(_packed, self._checked(returned, shapes), models)
        return np.concatenate([half for part in parts for half in part], dtype=FLOAT64)

    def _checked(self, returned: Any, shapes: Iterable[tuple[int, ...]]) -> list[Array]:
        try:
            values = tree.leaves_like(self.like, returned)
        except GraphcError as error:
            raise GraphcError(f"{self} must return results like `like`: {error} (at {self.source})") from None
        arrays = []
        for i, (value, model, shape) in enumerate(zip(values, tree.leaves(self.like), shapes)):
            what = f"{f'result {i}' if len(values) > 1 else 'the result'} of {self} (at {self.source})"
            array = dtypes.as_numbers(value, what)
            if array.shape != shape:
                raise ShapeError(f"{what} must have the shape {shape}, but has {array.shape}")
            dtypes.convert(array, model.dtype, what)  # only to check: check_grad needs the digits that it drops
            arrays.append(array)
        return arrays
