"""Elementwise primitives. All inputs of one have the same shape: broadcasting is a view made beforehand."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc import ops
from graphc.errors import GraphcError
from graphc.graph.context import Source
from graphc.graph.dtypes import BOOL, Array, DType
from graphc.graph.primitive import Primitive, like_first, rebuild
from graphc.graph.sizes import Shape
from graphc.graph.tensor import Tensor

Rule = Callable[..., Tensor] | None


def _define(
    name: str,
    numpy: Callable[..., Any],
    *rules: Rule,
    infer: Callable[..., tuple[Shape, DType]] = like_first,
) -> Primitive:
    """`rules` has one `(g, result, *inputs) -> cotangent` for each input; a missing one means zero."""

    def gradient(g: Tensor, node: Tensor, i: int) -> Tensor | None:
        rule = rules[i] if i < len(rules) else None
        return None if rule is None else rule(g, node, *node.inputs)

    return Primitive(name, "elementwise", infer, numpy, gradient, rebuild)


def _comparison(name: str, numpy: Callable[..., Any]) -> Primitive:
    return _define(name, numpy, infer=lambda a, b: (a.shape, BOOL))


def _share(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return ops.where(wins, g, ops.where(ties, 0.5 * g, 0))


def _pow_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * b * a ** ops.where((b == 0) & (a == 0), 1, b - 1)


def _pow_exponent(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * y * ops.log(ops.where(a == 0, 1, a))


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x.astype(np.float64)))
    return np.where(x >= 0, 1, small) / (1 + small)


def _logarithm(x: Array, base: int) -> Any:
    """In the widest type, since NumPy's vectorised forms need not be exact at powers of the base."""
    return (np.log2 if base == 2 else np.log10)(x.astype(np.longdouble))


def _cast(x: Array, dtype: DType) -> Array:
    if x.dtype.kind != "f" or dtype.kind != "i":
        return x.astype(dtype)
    limits = np.iinfo(dtype)  # saturate, with NaN as 0: left alone, each processor has its own answer
    inside = np.where(np.abs(x) < -float(limits.min), x, 0).astype(dtype)
    return np.where(x >= -float(limits.min), limits.max, np.where(x <= limits.min, limits.min, inside))


# The constants of SplitMix64: the step of its counter, then the shift and multiplier of each round.
HASH_STEP = 0x9E3779B97F4A7C15
HASH_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def _hash(key: Array, counter: Array) -> Array:
    bits = key.astype(np.uint64) + (counter.astype(np.uint64) + np.uint64(1)) * np.uint64(HASH_STEP)
    for shift, multiplier in HASH_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return bits.astype(np.int64)


class Failure:
    """What to raise when a check fails at run time. `{value}` and `{limit}` in the text are filled in."""

    def __init__(self, error: type[GraphcError], text: str, source: Source) -> None:
        self.error, self.text, self.source = error, text, source

    def exception(self, value: int, limit: int) -> GraphcError:
        return self.error(f"{self.text.format(value=value, limit=limit)} (at {self.source})")


def _check(x: Array, ok: Array, limit: Array, failure: Failure) -> Array:
    if not ok.all():
        raise failure.exception(x[~ok][0], limit[~ok][0])
    return x


ADD = _define("add", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g)
SUBTRACT = _define("subtract", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: -g)
MULTIPLY = _define("multiply", np.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
DIVIDE = _define("divide", np.divide, lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y)
FLOOR_DIVIDE = _define("floor_divide", np.floor_divide)
REMAINDER = _define("remainder", np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b))
POW = _define("pow", np.power, _pow_base, _pow_exponent)
ATAN2 = _define(
    "atan2",
    np.arctan2,
    lambda g, y, a, b: g * b / (a * a + b * b),
    lambda g, y, a, b: -g * a / (a * a + b * b),
)
MAXIMUM = _define(
    "maximum",
    np.maximum,
    lambda g, y, a, b: _share(g, a > b, a == b),
    lambda g, y, a, b: _share(g, b > a, a == b),
)
MINIMUM = _define(
    "minimum",
    np.minimum,
    lambda g, y, a, b: _share(g, a < b, a == b),
    lambda g, y, a, b: _share(g, b < a, a == b),
)
COPYSIGN = _define("copysign", np.copysign, lambda g, y, a, b: g * ops.sign(a) * ops.sign(y))

NEGATIVE = _define("negative", np.negative, lambda g, y, x: -g)
ABS = _define("abs", np.abs, lambda g, y, x: g * ops.sign(x))
RELU = _define("relu", lambda x: np.maximum(x, 0), lambda g, y, x: ops.where(y <= 0, 0, g))
SQRT = _define("sqrt", np.sqrt, lambda g, y, x: 0.5 * g / y)
EXP = _define("exp", np.exp, lambda g, y, x: g * y)
EXPM1 = _define("expm1", np.expm1, lambda g, y, x: g * ops.exp(x))
LOG = _define("log", np.log, lambda g, y, x: g / x)
LOG2 = _define("log2", lambda x: _logarithm(x, 2), lambda g, y, x: g / x / math.log(2))
LOG10 = _define("log10", lambda x: _logarithm(x, 10), lambda g, y, x: g / x / math.log(10))
LOG1P = _define("log1p", np.log1p, lambda g, y, x: g / (1 + x))
TANH = _define("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
SIGMOID = _define("sigmoid", _sigmoid, lambda g, y, x: g * (y * (1 - y)))
ERF = _define(
    "erf",
    np.vectorize(math.erf, otypes=[float]),
    lambda g, y, x: g * (2 / math.sqrt(math.pi)) * ops.exp(-x * x),
)
SIN = _define("sin", np.sin, lambda g, y, x: g * ops.cos(x))
COS = _define("cos", np.cos, lambda g, y, x: -g * ops.sin(x))
TAN = _define("tan", np.tan, lambda g, y, x: g * (1 + y * y))
ASIN = _define("asin", np.arcsin, lambda g, y, x: g / ops.sqrt((1 - x) * (1 + x)))
ACOS = _define("acos", np.arccos, lambda g, y, x: -g / ops.sqrt((1 - x) * (1 + x)))
ATAN = _define("atan", np.arctan, lambda g, y, x: g / (1 + x * x))
SINH = _define("sinh", np.sinh, lambda g, y, x: g * ops.cosh(x))
COSH = _define("cosh", np.cosh, lambda g, y, x: g * ops.sinh(x))
ASINH = _define("asinh", np.arcsinh, lambda g, y, x: g / ops.hypot(x, 1))
ACOSH = _define("acosh", np.arccosh, lambda g, y, x: g / (ops.sqrt(x - 1) * ops.sqrt(x + 1)))
ATANH = _define("atanh", np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)))
FLOOR = _define("floor", np.floor)
CEIL = _define("ceil", np.ceil)
TRUNC = _define("trunc", np.trunc)
ROUND = _define("round", np.rint)

LESS = _comparison("less", np.less)
LESS_EQUAL = _comparison("less_equal", np.less_equal)
EQUAL = _comparison("equal", np.equal)
NOT_EQUAL = _comparison("not_equal", np.not_equal)
AND = _define("and", np.bitwise_and)
OR = _define("or", np.bitwise_or)
XOR = _define("xor", np.bitwise_xor)
SHIFT_LEFT = _define("shift_left", np.left_shift)
SHIFT_RIGHT = _define("shift_right", np.right_shift)

# Differentiation masks the branch that was not taken, so both rules pass the cotangent on whole.
WHERE = _define("where", np.where, None, lambda g, *_: g, lambda g, *_: g, infer=lambda c, a, b: (a.shape, a.dtype))
CAST = _define("cast", _cast, lambda g, y, x: cast(g, x.dtype), infer=lambda x, dtype: (x.shape, dtype))
HASH = _define("hash", _hash)  # 64 random bits from an int64 key and counter

# check(x, ok, limit) is the integer x where ok holds. Elsewhere it is 0, and the call fails.
CHECK = _define("check", _check)


def _best_logarithm(where: Callable[..., Any], direct: Any, natural: Any, base: int) -> Any:
    """`direct` is exact at powers of the base, so it wins unless the stable form has kept digits that it lacks."""
    stable = natural * (1 / math.log(base))
    return where(abs(direct - stable) <= 4 * float(np.finfo(direct.dtype).eps) * abs(stable), direct, stable)


def _expand_logarithm(x: Tensor, natural: Tensor, base: int) -> Tensor:
    direct = LOG2(x) if base == 2 else LOG10(x)
    unchanged = natural.op is LOG and natural.inputs[0] is x
    result: Tensor = direct if unchanged else _best_logarithm(ops.where, direct, natural, base)
    return result


# logarithm(x, log(x), base=2 or 10). Stable forms and gradients see only the natural logarithm.
LOGARITHM = Primitive(
    "logarithm",
    "elementwise",
    like_first,
    lambda x, natural, base: _best_logarithm(np.where, _logarithm(x, base).astype(x.dtype), natural, base),
    lambda g, node, i: g / math.log(node.attrs["base"]) if i else None,
    rebuild,
    _expand_logarithm,
)

# widen(x, precise) is `precise`, the float64 value that `x` was rounded from. Its gradient goes to `x`.
WIDEN = Primitive(
    "widen",
    "elementwise",
    lambda x, precise: like_first(precise),
    lambda x, precise: precise,
    lambda g, node, i: None if i else cast(g, node.inputs[0].dtype),
    rebuild,
    lambda x, precise: precise,
)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else CAST(x, dtype=dtype)
