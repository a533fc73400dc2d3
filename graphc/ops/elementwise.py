"""Elementwise ops, with the array API standard's names. They broadcast and promote their operands."""

import functools
import math
from collections.abc import Callable
from typing import Any

from graphc.errors import DTypeError, GraphcError
from graphc.graph import dtypes
from graphc.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from graphc.graph.primitive import PRIMITIVES, Primitive
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_tensor, broadcast_together, floating, promote
from graphc.ops.scalars import Op, WeakScalar, keeps_digits, modular
from graphc.primitives import elementwise as primitives
from graphc.primitives import views
from graphc.primitives.elementwise import Failure, cast
from graphc.primitives.markers import STOP_GRADIENT

Unary = Callable[[Any], Tensor]
Binary = Callable[[Any, Any], Tensor]


def _apply(primitive: Primitive, least: DType, *values: Any) -> Tensor:
    return primitive(*broadcast_together(promote(*values, least=least), primitive.name))


def _named(op: Op, name: str, doc: str) -> Op:
    """`op` as if it had been defined here under `name`, so that it has its help, and pickles."""
    op.__name__, op.__qualname__, op.__module__, op.__doc__ = name, name, __name__, doc
    return op


@functools.cache
def public_op(primitive: Primitive) -> Callable[..., Tensor]:
    """The op that a record's `public` field asks for."""
    assert primitive.public is not None
    count, least, wraps = primitive.public

    def unary(x: Any) -> Tensor:
        return _apply(primitive, least, x)

    def binary(x1: Any, x2: Any) -> Tensor:
        return _apply(primitive, least, x1, x2)

    plain: dict[int, Callable[..., Tensor]] = {1: unary, 2: binary}
    op = _named(plain[count], primitive.name, primitive.doc)  # Python's own errors take the name from this one
    return modular(op) if wraps else keeps_digits(op)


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

    return _named(op, primitive.name, primitive.doc)


def _rounding(primitive: Primitive) -> Unary:
    @keeps_digits
    def op(x: Any) -> Tensor:
        tensor = as_tensor(x)
        return primitive(tensor) if tensor.dtype.kind == "f" else tensor

    return _named(op, primitive.name, primitive.doc)


def _bitwise(name: str, primitive: Primitive, least: DType = BOOL) -> Binary:
    @keeps_digits
    def op(x1: Any, x2: Any) -> Tensor:
        result = _apply(primitive, least, x1, x2)
        if result.dtype.kind == "f":
            raise DTypeError(f"bitwise {primitive} needs integers or booleans, but got {result.dtype}")
        return result

    return _named(op, name, primitive.doc)


def _logical(primitive: Primitive) -> Binary:
    def op(x1: Any, x2: Any) -> Tensor:
        return _apply(primitive, BOOL, astype(x1, BOOL), astype(x2, BOOL))

    return _named(op, f"logical_{primitive}", f"The logical {primitive} of each pair. Any number but 0 is true.")


def _extreme(primitive: Primitive) -> Binary:
    @keeps_digits
    def op(x1: Any, x2: Any) -> Tensor:
        a, b = promote(x1, x2)
        return cast(_apply(primitive, INT32, a, b), a.dtype)

    return _named(op, primitive.name, primitive.doc)


# Each op that a record asks for. One needs no line below: those are for type checkers and editors.
FROM_RECORDS = {name: public_op(primitive) for name, primitive in PRIMITIVES.items() if primitive.public}
globals().update(FROM_RECORDS)

add: Binary = public_op(primitives.ADD)
subtract: Binary = public_op(primitives.SUBTRACT)
divide: Binary = public_op(primitives.DIVIDE)
floor_divide: Binary = public_op(primitives.FLOOR_DIVIDE)
remainder: Binary = public_op(primitives.REMAINDER)
atan2: Binary = public_op(primitives.ATAN2)
copysign: Binary = public_op(primitives.COPYSIGN)
maximum: Binary = _extreme(primitives.MAXIMUM)
minimum: Binary = _extreme(primitives.MINIMUM)
less: Binary = _comparison(primitives.LESS)
less_equal: Binary = _comparison(primitives.LESS_EQUAL)
equal: Binary = _comparison(primitives.EQUAL)
not_equal: Binary = _comparison(primitives.NOT_EQUAL)

bitwise_and: Binary = _bitwise("bitwise_and", primitives.AND)
bitwise_or: Binary = _bitwise("bitwise_or", primitives.OR)
bitwise_xor: Binary = _bitwise("bitwise_xor", primitives.XOR)
bitwise_left_shift: Binary = _bitwise("bitwise_left_shift", primitives.SHIFT_LEFT, INT32)
bitwise_right_shift: Binary = _bitwise("bitwise_right_shift", primitives.SHIFT_RIGHT, INT32)
logical_and: Binary = _logical(primitives.AND)
logical_or: Binary = _logical(primitives.OR)
logical_xor: Binary = _logical(primitives.XOR)

negative: Unary = public_op(primitives.NEGATIVE)
abs: Unary = public_op(primitives.ABS)
relu: Unary = public_op(primitives.RELU)
sqrt: Unary = public_op(primitives.SQRT)
exp: Unary = public_op(primitives.EXP)
expm1: Unary = public_op(primitives.EXPM1)
log: Unary = public_op(primitives.LOG)
log1p: Unary = public_op(primitives.LOG1P)
tanh: Unary = public_op(primitives.TANH)
sigmoid: Unary = public_op(primitives.SIGMOID)
erf: Unary = public_op(primitives.ERF)
sin: Unary = public_op(primitives.SIN)
cos: Unary = public_op(primitives.COS)
tan: Unary = public_op(primitives.TAN)
asin: Unary = public_op(primitives.ASIN)
acos: Unary = public_op(primitives.ACOS)
atan: Unary = public_op(primitives.ATAN)
sinh: Unary = public_op(primitives.SINH)
cosh: Unary = public_op(primitives.COSH)
asinh: Unary = public_op(primitives.ASINH)
acosh: Unary = public_op(primitives.ACOSH)
atanh: Unary = public_op(primitives.ATANH)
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
    """`x1 * x2`. For booleans it is their logical and."""
    a, b = promote(x1, x2)
    return _apply(primitives.AND if a.dtype == BOOL else primitives.MULTIPLY, BOOL, a, b)


@modular
def pow(x1: Any, x2: Any) -> Tensor:
    """`x1 ** x2`. Integers give an integer, so their exponent must not be negative."""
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
    """Whether `x1 > x2`, for each element."""
    return less(x2, x1)


def greater_equal(x1: Any, x2: Any) -> Tensor:
    """Whether `x1 >= x2`, for each element."""
    return less_equal(x2, x1)


def logical_not(x: Any) -> Tensor:
    """Whether each element is false or 0."""
    return logical_xor(x, True)


def bitwise_invert(x: Any) -> Tensor:
    """`~x`, on integers or booleans."""
    x = as_tensor(x)
    return bitwise_xor(x, True if x.dtype == BOOL else -1)


def positive(x: Any) -> Tensor:
    """`+x`: the same value, as a tensor."""
    return as_tensor(x)


def square(x: Any) -> Tensor:
    """`x * x`."""
    return pow(x, 2)


def reciprocal(x: Any) -> Tensor:
    """`1 / x`."""
    return divide(1, x)


def rsqrt(x: Any) -> Tensor:
    """`1 / sqrt(x)`."""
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
    """-1, 0 or 1, as each element is negative, zero or positive. NaN stays NaN."""
    (x,) = promote(x, least=INT32)
    return where(x > 0, 1, where(x < 0, -1, stop_gradient(x)))


def isnan(x: Any) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor(x)
    return not_equal(x, x)


def isinf(x: Any) -> Tensor:
    """Whether each element is inf or -inf."""
    return abs(floating(x)) == math.inf


def isfinite(x: Any) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return abs(floating(x)) < math.inf


def signbit(x: Any) -> Tensor:
    """Whether each element's sign bit is set, as that of -0.0 is."""
    return copysign(1, x) < 0


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Each element moved into the range from `min` to `max`. Either end may be left out."""
    result = x if min is None else maximum(x, min)
    return as_tensor(result) if max is None else minimum(result, max)


@keeps_digits
def hypot(x1: Any, x2: Any) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow."""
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
    """`log(sigmoid(x))`, without overflow."""
    return -softplus(-floating(x))


@keeps_digits
def logaddexp(x1: Any, x2: Any) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    a, b = promote(x1, x2, least=FLOAT32)
    first = a > b
    high, low = where(first, a, b), where(first, b, a)
    return where(isinf(high) & (high == low), high, high + log1p(exp(low - high)))
