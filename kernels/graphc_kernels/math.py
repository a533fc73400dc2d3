"""The math that every target shares: each elementwise primitive in terms of a few basic ops.

After `in_basic_ops`, a sweep holds only these:

    load, index, constant, check
    where, cast, bitcast                            a cast from float to int saturates, and NaN becomes 0
    add, subtract, multiply, negative               integers wrap
    divide, fma, sqrt, abs, copysign, floor, ceil, trunc, round     on floats; round takes ties to even
    less, less_equal, equal, not_equal, and, or, xor
    shl, ashr, lshr, quotient                       only with amounts and divisors that C allows
    any other name                                  the C library's function

exp, expm1, the logarithms, tanh and sigmoid are within 4 ulp, and branch-free so that they vectorise.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from graphc.errors import GraphcError
from graphc.graph.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from graphc.graph.primitive import PRIMITIVES, Lowering
from graphc.primitives.elementwise import HASH_ROUNDS, HASH_STEP
from graphc.program.expressions import Numbering
from graphc.program.sweeps import Constant, Op, Sweep

# The ops in the table above, apart from the C library's.
BASIC_OPS = frozenset(
    {"load", "index", "constant", "check", "where", "cast", "bitcast", "add", "subtract", "multiply", "negative"}
    | {"divide", "fma", "sqrt", "abs", "copysign", "floor", "ceil", "trunc", "round"}
    | {"less", "less_equal", "equal", "not_equal", "and", "or", "xor", "shl", "ashr", "lshr", "quotient"}
)
FORMULAS: dict[str, Callable[..., Value]] = {}
_Formula = TypeVar("_Formula", bound=Callable[..., Any])

_LOG10_OF_2 = (1233 / 4096, 4.605038981195214e-06)  # a part whose multiples are exact, and the rest


def _binary(name: str, swap: bool = False, compares: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        return a.apply(name, b, dtype=BOOL if compares else None)

    return method


class Value:
    """An op in a list that is being written. Python's operators append more."""

    def __init__(self, ops: Numbering, position: int) -> None:
        self.ops, self.position = ops, position
        self.dtype: DType = ops.ops[position].dtype

    def like(self, other: Any) -> Value:
        if isinstance(other, Value):
            return other
        return Value(self.ops, self.ops.add(Constant(other, self.dtype)))

    def apply(self, name: str, *others: Any, dtype: DType | None = None) -> Value:
        args = (self.position, *(self.like(other).position for other in others))
        return Value(self.ops, self.ops.add(Op(name, self.dtype if dtype is None else dtype, args)))

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swap=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swap=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr")
    __lt__, __gt__ = _binary("less", compares=True), _binary("less", swap=True, compares=True)
    __le__, __ge__ = _binary("less_equal", compares=True), _binary("less_equal", swap=True, compares=True)
    equals, differs = _binary("equal", compares=True), _binary("not_equal", compares=True)

    def __neg__(self) -> Value:
        return self.apply("negative")

    def __abs__(self) -> Value:
        return self.apply("abs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def bits(self) -> Value:
        return self.apply("bitcast", dtype=INT32 if self.dtype == FLOAT32 else INT64)

    def pick(self, single: Any, double: Any) -> Any:
        return single if self.dtype == FLOAT32 else double


def formula(function: _Formula) -> _Formula:
    """Make `function` the code of the primitive that has its name."""
    FORMULAS[function.__name__] = function
    return function


formula(abs)  # Python's own, which calls `Value.__abs__`


def where(condition: Value, yes: Any, no: Any) -> Value:
    model: Value = yes if isinstance(yes, Value) else no
    return condition.apply("where", model.like(yes), model.like(no), dtype=model.dtype)


def fma(a: Value, b: Any, c: Any) -> Value:
    return a.apply("fma", b, c)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Coefficients start with the constant term."""
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def _clamped(x: Value, low: float, high: float) -> Value:
    """NaN passes through."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _ln2_parts(x: Value) -> tuple[float, float]:
    """ln 2 as a part with few digits, whose multiples are exact, and the rest."""
    single, double = (0.693359375, math.log(2) - 0.693359375), (0.6931471803691238, 1.9082149292705877e-10)
    return single if x.dtype == FLOAT32 else double


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """An integer n and a small p with exp(x) = 2**n * (1 + p). Only the low bits of n are right."""
    magic = 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # adding it rounds, and leaves the integer in the low bits
    shifted = fma(x, 1 / math.log(2), magic)
    n, (high, low) = shifted - magic, _ln2_parts(x)
    r = fma(n, -low, fma(n, -high, x))
    tail = _polynomial(r, [1 / math.factorial(k) for k in range(2, x.pick(8, 14))])
    return shifted.bits(), fma(r * r, tail, r)


def _power_of_two(n: Value, like: Value) -> Value:
    limits = np.finfo(like.dtype)
    return ((n + (limits.maxexp - 1)) << limits.nmant).apply("bitcast", dtype=like.dtype)


@formula
def exp(x: Value) -> Value:
    n, p = _exp_parts(_clamped(x, *x.pick((-104, 89), (-746, 710))))
    half = n >> 1  # in two steps, because 2**n alone may overflow when the result does not
    scale = _power_of_two(half, x)
    return fma(p, scale, scale) * _power_of_two(n - half, x)


@formula
def expm1(x: Value) -> Value:
    n, p = _exp_parts(_clamped(x, *x.pick((-20, 89), (-40, 710))))
    half = _power_of_two(n - 1, x)
    return where(abs(x) < 1e-20, x, 2 * fma(p, half, half - 0.5))


@formula
def tanh(x: Value) -> Value:
    size, limit = abs(x), x.pick(10, 20)
    n, p = _exp_parts(2 * where(size > limit, limit, size))
    scale = _power_of_two(n, x)
    growth = fma(p, scale, scale - 1)
    return (growth / (growth + 2)).apply("copysign", x)


@formula
def sigmoid(x: Value) -> Value:
    n, p = _exp_parts(-_clamped(x, *x.pick((-88.7, 30), (-709.7, 50))))  # at the low end, 2**n is inf
    return 1 / fma(p + 1, _power_of_two(n, x), 1)


def _log_parts(x: Value) -> tuple[Value, Value, Value]:
    """An integer n, a small f and a smaller c with x = 2**n * (1 + f) and log(1 + f) = f - c, for a normal x."""
    limits = np.finfo(x.dtype)
    start = x.like(math.sqrt(0.5)).bits()
    exponent = (x.bits() - start) >> limits.nmant
    f = (x.bits() - (exponent << limits.nmant)).apply("bitcast", dtype=x.dtype) - 1
    s = f / (2 + f)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(x.pick(4, 10))])
    return exponent.apply("cast", dtype=x.dtype), f, s * (f - tail)


def _log_edges(x: Value, result: Value) -> Value:
    result = where(x < float(np.finfo(x.dtype).tiny), where(x < 0, x.like(math.nan), -math.inf), result)
    return where(x < math.inf, result, x)


@formula
def log(x: Value) -> Value:
    (n, f, c), (high, low) = _log_parts(x), _ln2_parts(x)
    return _log_edges(x, fma(n, high, f - fma(n, -low, c)))


def _log_to_base(base: int, x: Value) -> Value:
    """Exact at powers of the base: the large term has no rounding error, and the others are added to it last."""
    limits, bits = np.finfo(x.dtype), x.bits()
    subnormal = (bits > 0) & (bits < 1 << limits.nmant)  # by its bits, since arithmetic may flush it to zero
    x = where(subnormal, bits.apply("cast", dtype=x.dtype), x)
    n, f, c = _log_parts(x)
    n = where(subnormal, n + (limits.minexp - limits.nmant), n)
    high, low = (1, 0) if base == 2 else _LOG10_OF_2
    return _log_edges(x, fma(n, high, fma(f - c, 1 / math.log(base), n * low)))


@formula
def log2(x: Value) -> Value:
    return _log_to_base(2, x)


@formula
def log10(x: Value) -> Value:
    return _log_to_base(10, x)


@formula
def log1p(x: Value) -> Value:
    u = 1 + x
    lost = where((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)  # what rounding 1 + x dropped
    return where(u.equals(1), x, log(u) + lost)


@functools.cache
def _fit(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    """Coefficients in x - low."""
    shifted = np.vectorize(lambda t: function(t + low))
    fitted = np.polynomial.Chebyshev.interpolate(shifted, degree, domain=[0, high - low])
    return [float(np.float32(c)) for c in fitted.convert(kind=np.polynomial.Polynomial).coef]


def _erf_slope(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc(x: float) -> float:
    return math.log(math.erfc(x))


@formula
def erf(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return x.apply("erf")
    near = x * _polynomial(x * x, _fit(_erf_slope, 6, 0, 1))
    n, p = _exp_parts(_polynomial(_clamped(abs(x), 1, 4) - 1, _fit(_log_erfc, 8, 1, 4)))
    return where(abs(x) < 1, near, fma(p + 1, -_power_of_two(n, x), 1).apply("copysign", x))


@formula
def relu(x: Value) -> Value:
    return where(x < 0, 0, x)


@formula
def maximum(a: Value, b: Value) -> Value:
    larger = where(a > b, a, b)
    return where(a.differs(a), a, larger) if a.dtype.kind == "f" else larger


@formula
def minimum(a: Value, b: Value) -> Value:
    smaller = where(a < b, a, b)
    return where(a.differs(a), a, smaller) if a.dtype.kind == "f" else smaller


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """As NumPy: the remainder has the divisor's sign, and dividing integers by zero gives 0."""
    if a.dtype.kind == "f":
        rest = a.apply("fmod", b)
        whole = (a - rest) / b
    else:
        odd = b.equals(0) | b.equals(-1)  # these two can trap
        whole = where(odd, a * b, a.apply("quotient", where(odd, 1, b)))
        rest = where(odd, 0, a - whole * b)
    overshot = rest.differs(0) & ((rest < 0) ^ (b < 0))
    whole, rest = where(overshot, whole - 1, whole), where(overshot, rest + b, rest)
    if a.dtype.kind != "f":
        return whole, rest
    whole = where(whole.equals(0), a.like(0).apply("copysign", a / b), whole.apply("round"))
    return where(b.equals(0), a / b, whole), rest.apply("copysign", b)


@formula
def floor_divide(a: Value, b: Value) -> Value:
    return _divmod(a, b)[0]


@formula
def remainder(a: Value, b: Value) -> Value:
    return _divmod(a, b)[1]


def _shift_fits(amount: Value) -> Value:
    return (amount >= 0) & (amount < 8 * amount.dtype.itemsize)


@formula
def shift_left(a: Value, amount: Value) -> Value:
    return where(_shift_fits(amount), a << (amount & (8 * a.dtype.itemsize - 1)), 0)


@formula
def shift_right(a: Value, amount: Value) -> Value:
    return a >> where(_shift_fits(amount), amount, 8 * a.dtype.itemsize - 1)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


@formula
def hash(key: Value, counter: Value) -> Value:
    bits = key + (counter + 1) * _signed(HASH_STEP)
    for shift, multiplier in HASH_ROUNDS:
        bits = (bits ^ bits.apply("lshr", shift)) * _signed(multiplier)
    return bits


def _formula_for(name: str) -> Callable[..., Value] | None:
    """None if the op is left as it is. Targets take any name that they do not know for a C function."""
    if name in FORMULAS or name in BASIC_OPS or name not in PRIMITIVES or PRIMITIVES[name].lowering is Lowering.LIBRARY:
        return FORMULAS.get(name)
    raise GraphcError(f"the primitive {name} has no formula: write one of that name in graphc_kernels/math.py")


def in_basic_ops(sweep: Sweep) -> Sweep:
    ops = Numbering()
    moved: list[int] = []
    for op in sweep.ops:
        args = tuple(moved[arg] for arg in op.args)
        if definition := _formula_for(op.name):
            moved.append(definition(*(Value(ops, arg) for arg in args)).position)
        else:
            moved.append(ops.add(op.with_args(args)))
    stores = [
        store._replace(value=moved[store.value], shift=None if store.shift is None else moved[store.shift])
        for store in sweep.stores
    ]
    return Sweep(sweep.width, ops.ops, stores)
