"""Elementwise ops, with the array API standard's names. They broadcast and promote their operands."""

import math
from collections.abc import Callable
from typing import Any

from graphc.errors import DTypeError, GraphcError
from graphc.graph import dtypes
from graphc.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from graphc.graph.primitive import Primitive
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_tensor, broadcast_together, floating, promote
from graphc.ops.scalars import WeakScalar, keeps_digits, modular
from graphc.primitives import elementwise as primitives
from graphc.primitives import views
from graphc.primitives.elementwise import Failure, cast
from graphc.primitives.markers import STOP_GRADIENT

Unary = Callable[[Any], Tensor]
Binary = Callable[[Any, Any], Tensor]


def _apply(primitive: Primitive, least: DType, *values: Any) -> Tensor:
    return primitive(*broadcast_together(promote(*values, least=least), primitive.name))


def _unary(primitive: Primitive, least: DType = FLOAT32) -> Unary:
    return (modular if primitive is primitives.NEGATIVE else keeps_digits)(lambda x: _apply(primitive, least, x))


def _binary(primitive: Primitive, least: DType = INT32) -> Binary:
    wraps = primitive in (primitives.ADD, primitives.SUBTRACT)
    return (modular if wraps else keeps_digits)(lambda x1, x2: _apply(primitive, least, x1, x2))


def _infinite_if_huge(x: Any) -> Any:
    """A Python int beyond int64 compares with integers as an infinity does."""
    return x if not isinstance(x, int) or -(2**63) <= x < 2**63 else math.inf if x > 0 else -math.inf


def _comparison(primitive: Primitive) -> Binary:
    @keeps_digits
    def op(x1: Any, x2: Any) -> Tensor:
        """Integer tensors meet floats in float64, as in NumPy: float32 would make neighbours equal."""
        if not any(isinstance(x, Tensor) and x.dtype.kind == "i" for x in (x1, x2)):
            return _apply(primitive, INT32, x1, x2)
        x1, x2 = (_infinite_if_huge(x) for x in (x1, x2))
        return _apply(primitive, FLOAT64 if promote(x1, x2)[0].dtype.kind == "f" else INT32, x1, x2)

    return op


def _rounding(primitive: Primitive) -> Unary:
    @keeps_digits
    def op(x: Any) -> Tensor:
        tensor = as_tensor(x)
        return primitive(tensor) if tensor.dtype.kind == "f" else tensor

    return op


def _bitwise(primitive: Primitive, least: DType = BOOL) -> Binary:
    @keeps_digits
    def op(x1: Any, x2: Any) -> Tensor:
        result = _apply(primitive, least, x1, x2)
        if result.dtype.kind == "f":
            raise DTypeError(f"bitwise {primitive} needs integers or booleans, but got {result.dtype}")
        return result

    return op


def _logical(primitive: Primitive) -> Binary:
    return lambda x1, x2: _apply(primitive, BOOL, astype(x1, BOOL), astype(x2, BOOL))


def _extreme(primitive: Primitive) -> Binary:
    @keeps_digits
    def op(x1: Any, x2: Any) -> Tensor:
        a, b = promote(x1, x2)
        return cast(_apply(primitive, INT32, a, b), a.dtype)

    return op


add: Binary = _binary(primitives.ADD)
subtract: Binary = _binary(primitives.SUBTRACT)
divide: Binary = _binary(primitives.DIVIDE, FLOAT32)
floor_divide: Binary = _binary(primitives.FLOOR_DIVIDE)
remainder: Binary = _binary(primitives.REMAINDER)
atan2: Binary = _binary(primitives.ATAN2, FLOAT32)
copysign: Binary = _binary(primitives.COPYSIGN, FLOAT32)
maximum: Binary = _extreme(primitives.MAXIMUM)
minimum: Binary = _extreme(primitives.MINIMUM)
less: Binary = _comparison(primitives.LESS)
less_equal: Binary = _comparison(primitives.LESS_EQUAL)
equal: Binary = _comparison(primitives.EQUAL)
not_equal: Binary = _comparison(primitives.NOT_EQUAL)

bitwise_and: Binary = _bitwise(primitives.AND)
bitwise_or: Binary = _bitwise(primitives.OR)
bitwise_xor: Binary = _bitwise(primitives.XOR)
bitwise_left_shift: Binary = _bitwise(primitives.SHIFT_LEFT, INT32)
bitwise_right_shift: Binary = _bitwise(primitives.SHIFT_RIGHT, INT32)
logical_and: Binary = _logical(primitives.AND)
logical_or: Binary = _logical(primitives.OR)
logical_xor: Binary = _logical(primitives.XOR)

negative: Unary = _unary(primitives.NEGATIVE, INT32)
abs: Unary = _unary(primitives.ABS, INT32)
relu: Unary = _unary(primitives.RELU, INT32)
sqrt: Unary = _unary(primitives.SQRT)
exp: Unary = _unary(primitives.EXP)
expm1: Unary = _unary(primitives.EXPM1)
log: Unary = _unary(primitives.LOG)
log1p: Unary = _unary(primitives.LOG1P)
tanh: Unary = _unary(primitives.TANH)
sigmoid: Unary = _unary(primitives.SIGMOID)
erf: Unary = _unary(primitives.ERF)
sin: Unary = _unary(primitives.SIN)
cos: Unary = _unary(primitives.COS)
tan: Unary = _unary(primitives.TAN)
asin: Unary = _unary(primitives.ASIN)
acos: Unary = _unary(primitives.ACOS)
atan: Unary = _unary(primitives.ATAN)
sinh: Unary = _unary(primitives.SINH)
cosh: Unary = _unary(primitives.COSH)
asinh: Unary = _unary(primitives.ASINH)
acosh: Unary = _unary(primitives.ACOSH)
atanh: Unary = _unary(primitives.ATANH)
floor: Unary = _rounding(primitives.FLOOR)
ceil: Unary = _rounding(primitives.CEIL)
trunc: Unary = _rounding(primitives.TRUNC)
round: Unary = _rounding(primitives.ROUND)


def astype(x: Any, dtype: Any) -> Tensor:
    """Floats become integers by dropping the fraction; those out of range saturate, and NaN becomes 0."""
    dtype = dtypes.as_dtype(dtype)
    if dtype.kind == "f":
        return as_tensor(x, dtype)
    tensor = as_tensor(x)
    rounded = tensor.dtype.kind == "f" and (tensor is not x or isinstance(x, WeakScalar))
    return cast(as_tensor(x, FLOAT64) if rounded else tensor, dtype)


def stop_gradient(x: Any) -> Tensor:
    """The same value, which gradients treat as a constant."""
    return STOP_GRADIENT(as_tensor(x))


@keeps_digits
def where(condition: Any, x1: Any, x2: Any) -> Tensor:
    """`x1` where the condition holds, else `x2`. The branch not taken adds 0 to gradients, never NaN."""
    mask = astype(condition, BOOL)  # promoted too, so that Python ints adapt to it and are int32
    return primitives.WHERE(*broadcast_together([mask, *promote(x1, x2, mask)[:2]], "where"))


def checked(x: Tensor, ok: Tensor, limit: Any, error: type[GraphcError], text: str) -> Tensor:
    """The integers `x`. A call in which `ok` fails anywhere raises `error`, and changes no variable.

    `text` may mention the offending `{value}` and the `{limit}`.
    """
    inputs = broadcast_together([cast(x, INT64), ok, as_tensor(limit, INT64)], "a check")
    return primitives.CHECK(*inputs, failure=Failure(error, text, ok.source))


@modular
def multiply(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2)
    return _apply(primitives.AND if a.dtype == BOOL else primitives.MULTIPLY, BOOL, a, b)


@modular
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
    """By squaring for the exponent's low bits, and by the binomial theorem for the rest, m. It wraps as NumPy's.

    After k squarings an even base is 0, and an odd one is 1 + t for a multiple t of 2**(k + 2). So t**3 wraps
    to 0, and (1 + t)**m has only three terms.
    """
    exponent = cast(checked(exponent, exponent >= 0, 0, DTypeError, _NEGATIVE_POWER), base.dtype)
    result, squarings = views.full((), 1, base.dtype), 9 if base.dtype == INT32 else 20
    for bit in range(squarings):
        result = where(exponent & (1 << bit), result * base, result)
        base = base * base
    t, m = base - 1, exponent >> squarings
    return result * where(base == 0, m == 0, 1 + m * t + m * (m - 1) * t * (t >> 1))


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


def _logarithm(x: Tensor, base: int) -> Tensor:
    return primitives.LOGARITHM(x, log(x), base=base)


@keeps_digits
def log2(x: Any) -> Tensor:
    """The logarithm to base 2, which is exact at powers of 2."""
    return _logarithm(floating(x), 2)


@keeps_digits
def log10(x: Any) -> Tensor:
    """The logarithm to base 10, which is exact at powers of 10."""
    return _logarithm(floating(x), 10)


@keeps_digits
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
    result = x if min is None else maximum(x, min)
    return as_tensor(result) if max is None else minimum(result, max)


@keeps_digits
def hypot(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2, least=FLOAT32)
    largest = stop_gradient(maximum(abs(a), abs(b)))
    scale = where(isfinite(largest), largest, 1)
    length = where(largest == 0, 0, scale * sqrt(square(a / scale) + square(b / scale)))
    return where(isinf(a) | isinf(b), math.inf, length)  # even beside a NaN


@keeps_digits
def softplus(x: Any) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    x = floating(x)
    high = x > 0  # one side's formula serves at 0 as well, so that all derivatives are right there
    return where(high, x, 0) + log1p(exp(where(high, -x, x)))


@keeps_digits
def log_sigmoid(x: Any) -> Tensor:
    return -softplus(-floating(x))


@keeps_digits
def logaddexp(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2, least=FLOAT32)
    first = a > b
    high, low = where(first, a, b), where(first, b, a)
    return where(isinf(high) & (high == low), high, high + log1p(exp(low - high)))
