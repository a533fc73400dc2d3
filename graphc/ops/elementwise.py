"""Elementwise ops, with the array API standard's names. They broadcast and promote their operands."""

import math
from collections.abc import Callable
from typing import Any

from graphc.errors import DTypeError, GraphcError
from graphc.graph import dtypes
from graphc.graph.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from graphc.graph.primitive import Primitive
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_tensor, broadcast_together, floating, promote
from graphc.primitives import elementwise as primitives
from graphc.primitives import views
from graphc.primitives.elementwise import Failure, cast
from graphc.primitives.markers import STOP_GRADIENT


def _apply(primitive: Primitive, least: DType, *values: Any) -> Tensor:
    return primitive(*broadcast_together(promote(*values, least=least), primitive.name))


def _unary(primitive: Primitive, least: DType = FLOAT32) -> Callable[[Any], Tensor]:
    return lambda x: _apply(primitive, least, x)


def _binary(primitive: Primitive, least: DType = INT32) -> Callable[[Any, Any], Tensor]:
    return lambda x1, x2: _apply(primitive, least, x1, x2)


def _rounding(primitive: Primitive) -> Callable[[Any], Tensor]:
    return lambda x: primitive(tensor) if (tensor := as_tensor(x)).dtype.kind == "f" else tensor


def _bitwise(primitive: Primitive, least: DType = BOOL) -> Callable[[Any, Any], Tensor]:
    def op(x1: Any, x2: Any) -> Tensor:
        result = _apply(primitive, least, x1, x2)
        if result.dtype.kind == "f":
            raise DTypeError(f"bitwise {primitive} needs integers or booleans, but got {result.dtype}")
        return result

    return op


def _logical(primitive: Primitive) -> Callable[[Any, Any], Tensor]:
    return lambda x1, x2: _apply(primitive, BOOL, astype(x1, BOOL), astype(x2, BOOL))


def _extreme(primitive: Primitive) -> Callable[[Any, Any], Tensor]:
    def op(x1: Any, x2: Any) -> Tensor:
        a, b = promote(x1, x2)
        return cast(_apply(primitive, INT32, a, b), a.dtype)

    return op


add = _binary(primitives.ADD)
subtract = _binary(primitives.SUBTRACT)
divide = _binary(primitives.DIVIDE, FLOAT32)
floor_divide = _binary(primitives.FLOOR_DIVIDE)
remainder = _binary(primitives.REMAINDER)
atan2 = _binary(primitives.ATAN2, FLOAT32)
copysign = _binary(primitives.COPYSIGN, FLOAT32)
maximum = _extreme(primitives.MAXIMUM)
minimum = _extreme(primitives.MINIMUM)
less = _binary(primitives.LESS)
less_equal = _binary(primitives.LESS_EQUAL)
equal = _binary(primitives.EQUAL)
not_equal = _binary(primitives.NOT_EQUAL)

bitwise_and = _bitwise(primitives.AND)
bitwise_or = _bitwise(primitives.OR)
bitwise_xor = _bitwise(primitives.XOR)
bitwise_left_shift = _bitwise(primitives.SHIFT_LEFT, INT32)
bitwise_right_shift = _bitwise(primitives.SHIFT_RIGHT, INT32)
logical_and = _logical(primitives.AND)
logical_or = _logical(primitives.OR)
logical_xor = _logical(primitives.XOR)

negative = _unary(primitives.NEGATIVE, INT32)
abs = _unary(primitives.ABS, INT32)
relu = _unary(primitives.RELU, INT32)
sqrt = _unary(primitives.SQRT)
exp = _unary(primitives.EXP)
expm1 = _unary(primitives.EXPM1)
log = _unary(primitives.LOG)
log1p = _unary(primitives.LOG1P)
tanh = _unary(primitives.TANH)
sigmoid = _unary(primitives.SIGMOID)
erf = _unary(primitives.ERF)
sin = _unary(primitives.SIN)
cos = _unary(primitives.COS)
tan = _unary(primitives.TAN)
asin = _unary(primitives.ASIN)
acos = _unary(primitives.ACOS)
atan = _unary(primitives.ATAN)
sinh = _unary(primitives.SINH)
cosh = _unary(primitives.COSH)
asinh = _unary(primitives.ASINH)
acosh = _unary(primitives.ACOSH)
atanh = _unary(primitives.ATANH)
floor = _rounding(primitives.FLOOR)
ceil = _rounding(primitives.CEIL)
trunc = _rounding(primitives.TRUNC)
round = _rounding(primitives.ROUND)


def astype(x: Any, dtype: Any) -> Tensor:
    """Floats become integers by dropping the fraction; those out of range saturate, and NaN becomes 0."""
    dtype = dtypes.as_dtype(dtype)
    return as_tensor(x, dtype) if dtype.kind == "f" else cast(as_tensor(x), dtype)


def stop_gradient(x: Any) -> Tensor:
    """The same value, which gradients treat as a constant."""
    return STOP_GRADIENT(as_tensor(x))


def where(condition: Any, x1: Any, x2: Any) -> Tensor:
    """`x1` where the condition holds, else `x2`. The branch not taken adds 0 to gradients, never NaN."""
    return primitives.WHERE(*broadcast_together([astype(condition, BOOL), *promote(x1, x2)], "where"))


def checked(x: Tensor, ok: Tensor, limit: Any, error: type[GraphcError], text: str) -> Tensor:
    """The integers `x`. A call in which `ok` fails anywhere raises `error`, and changes no variable.

    `text` may mention the offending `{value}` and the `{limit}`.
    """
    inputs = broadcast_together([cast(x, INT64), ok, as_tensor(limit, INT64)], "a check")
    return primitives.CHECK(*inputs, failure=Failure(error, text, ok.source))


def multiply(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2)
    return _apply(primitives.AND if a.dtype == BOOL else primitives.MULTIPLY, BOOL, a, b)


def pow(x1: Any, x2: Any) -> Tensor:
    base, exponent = promote(x1, x2, least=INT32)
    power = None if isinstance(x2, Tensor) else views.literal_value(exponent)
    if base.dtype.kind == "i":
        return _integer_power(base, exponent) if power is None else _repeated_product(base, power)
    if power in (0, 1, 2, 3, 4):
        return _repeated_product(base, int(power))
    if power in (0.5, -0.5, -1):
        root = base if power == -1 else sqrt(base)
        return root if power > 0 else 1 / root
    return _apply(primitives.POW, FLOAT32, base, exponent)


_NEGATIVE_POWER = "an integer cannot be raised to the negative power {value}: make the base floating"


def _repeated_product(x: Tensor, times: int) -> Tensor:
    if times < 0:
        raise DTypeError(_NEGATIVE_POWER.format(value=times))
    if times < 2:
        return x if times else views.full(x.shape, 1, x.dtype)
    half = _repeated_product(x, times // 2)
    return half * half * x if times % 2 else half * half


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring. Past 63 only the exponent's parity can matter: any base but 0, 1 or -1 has overflowed."""
    exponent = checked(exponent, exponent >= 0, 0, DTypeError, _NEGATIVE_POWER)
    exponent = minimum(exponent, 62 + (exponent & 1))
    result = views.full((), 1, base.dtype)
    for bit in range(6):
        result = where(exponent & (1 << bit), result * base, result)
        base = base * base
    return result


def greater(x1: Any, x2: Any) -> Tensor:
    return less(x2, x1)


def greater_equal(x1: Any, x2: Any) -> Tensor:
    return less_equal(x2, x1)


def logical_not(x: Any) -> Tensor:
    return logical_xor(x, True)


def bitwise_invert(x: Any) -> Tensor:
    x = as_tensor(x)
    return bitwise_xor(x, True if x.dtype == BOOL else -1)


def positive(x: Any) -> Tensor:
    return as_tensor(x)


def square(x: Any) -> Tensor:
    return pow(x, 2)


def reciprocal(x: Any) -> Tensor:
    return divide(1, x)


def rsqrt(x: Any) -> Tensor:
    return 1 / sqrt(x)


def log2(x: Any) -> Tensor:
    return log(x) / math.log(2)


def log10(x: Any) -> Tensor:
    return log(x) / math.log(10)


def sign(x: Any) -> Tensor:
    (x,) = promote(x, least=INT32)
    return where(x > 0, 1, where(x < 0, -1, stop_gradient(x)))


def isnan(x: Any) -> Tensor:
    x = as_tensor(x)
    return not_equal(x, x)


def isinf(x: Any) -> Tensor:
    return abs(floating(x)) == math.inf


def isfinite(x: Any) -> Tensor:
    return abs(floating(x)) < math.inf


def signbit(x: Any) -> Tensor:
    return copysign(1, x) < 0


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    result = as_tensor(x) if min is None else maximum(x, min)
    return result if max is None else minimum(result, max)


def hypot(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2, least=FLOAT32)
    largest = stop_gradient(maximum(abs(a), abs(b)))
    scale = where(isfinite(largest), largest, 1)
    return where(largest == 0, 0, scale * sqrt(square(a / scale) + square(b / scale)))


def softplus(x: Any) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    x = floating(x)
    high = x > 0  # one side's formula serves at 0 as well, so that all derivatives are right there
    return where(high, x, 0) + log1p(exp(where(high, -x, x)))


def log_sigmoid(x: Any) -> Tensor:
    return -softplus(-floating(x))


def logaddexp(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2, least=FLOAT32)
    first = a > b
    high, low = where(first, a, b), where(first, b, a)
    return where(isinf(high) & (high == low), high, high + log1p(exp(low - high)))
