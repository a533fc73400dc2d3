"""Named sizes as numbers. Arithmetic on them alone, such as `n**3` or `1 / n`, keeps the digits that Python's would."""

import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from graphc import ops
from graphc.errors import DTypeError
from graphc.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.primitives.elementwise import CHECK, WIDEN, Failure, cast
from graphc.primitives.leaves import size_value

Op = TypeVar("Op", bound=Callable[..., Tensor])


class WeakScalar(Tensor):
    """A copy of the node `plain`, which was computed from sizes and Python numbers alone.

    Like a Python number, it has all its digits when it meets a float64 tensor: `precise` is its value in float64.
    """

    __slots__ = ("plain", "precise")

    def __init__(self, plain: Tensor, precise: Tensor) -> None:
        super().__init__(plain.op, plain.inputs, plain.attrs, plain.shape, plain.dtype, plain.free, plain.source)
        self.plain, self.precise = plain, precise


def has_own_type(value: Any) -> bool:
    """Whether `value` is a tensor that does not adapt to the float type that it meets."""
    return isinstance(value, Tensor) and not (isinstance(value, WeakScalar) and value.dtype.kind == "f")


def converted(value: Size | WeakScalar, dtype: DType | None) -> Tensor:
    """`value` as a tensor. A call in which it does not fit an integer `dtype` raises an error."""
    x = _from_size(value) if isinstance(value, Size) else value
    if dtype is None or dtype == x.dtype:
        return x
    if isinstance(x, WeakScalar) and x.dtype.kind == "f":
        return cast(WIDEN(x, x.precise), dtype)
    if isinstance(x, WeakScalar) and dtype.kind == "f":
        return cast(x.precise, dtype)
    if dtype == INT32 and x.dtype == INT64:
        x = _checked(x, cast(x, INT32) == x, "int32 cannot hold the size {value}: use int64")
    return cast(x, dtype)


def _from_size(size: Size) -> Tensor:
    """A cube or a large multiple may outgrow int64, so it reaches the backend in two parts."""
    if all(abs(factor) < 2**32 and len(atoms) - len(set(atoms)) < 2 for atoms, factor in size.terms.items()):
        return size_value(size)
    quotient = (size + 2**61) // 2**62  # rounded, so that a small negative size is all in the low part
    high, low = size_value(quotient), size_value(size - quotient * 2**62)
    return _integer(high * 2**62 + low, cast(high, FLOAT64) * 2.0**62 + cast(low, FLOAT64))


def _checked(x: Tensor, ok: Tensor, text: str) -> Tensor:
    return CHECK(x, ok, size_value(0), failure=Failure(DTypeError, text, ok.source))


def _integer(wrapped: Tensor, estimate: Tensor) -> WeakScalar:
    """An integer, from its low 64 bits and its float64 estimate. Beyond int64 it can only be used as a float."""
    fits = abs(estimate - cast(wrapped, FLOAT64)) < 2.0**62
    exact = _checked(wrapped, fits, "an integer computed from named sizes overflows int64: make an operand a float")
    return WeakScalar(exact, ops.where(fits, cast(wrapped, FLOAT64), estimate))


def _as_integer(value: Size | WeakScalar, wraps: bool) -> Tensor:
    """The integer as an ordinary tensor. An op that `wraps` needs only the low bits, so it skips the range check."""
    x = converted(value, None)
    x = x.plain if isinstance(x, WeakScalar) else x
    x = x.inputs[0] if wraps and x.op is CHECK else x
    return x if x.dtype == BOOL else cast(x, INT64)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Size | WeakScalar | int | float | np.number | np.bool_)


def _is_floating(value: Any) -> bool:
    return isinstance(value, float | np.floating) or (isinstance(value, WeakScalar) and value.dtype.kind == "f")


def keeps_digits(op: Op) -> Op:
    """`op`, such that it gives a WeakScalar if its operands are sizes or weak scalars, and perhaps Python numbers."""
    return _extended(op, wraps=False)


def modular(op: Op) -> Op:
    """`keeps_digits` for an op such as + or *, whose integer result is right in its low 64 bits even on overflow."""
    return _extended(op, wraps=True)


def _extended(op: Op, wraps: bool) -> Op:
    @functools.wraps(op)
    def extended(*args: Any, **kwargs: Any) -> Tensor:
        values = [*args, *kwargs.values()]
        if not (all(map(_is_scalar, values)) and any(isinstance(x, Size | WeakScalar) for x in values)):
            return op(*args, **kwargs)

        def apply(convert: Callable[[Size | WeakScalar], Tensor]) -> Tensor:
            operands = [convert(x) if isinstance(x, Size | WeakScalar) else x for x in values]
            return op(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :])))

        in_float64 = functools.partial(apply, lambda x: converted(x, FLOAT64))
        result = None if any(map(_is_floating, values)) else apply(lambda x: _as_integer(x, wraps))
        if result is None or result.dtype.kind == "f":
            result = in_float64()
        if wraps and result.dtype.kind == "i":
            return _integer(cast(result, INT64), in_float64())
        return WeakScalar(cast(result, FLOAT32) if result.dtype.kind == "f" else result, cast(result, FLOAT64))

    return typing.cast(Op, extended)
