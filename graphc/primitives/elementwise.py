"""Elementwise primitives. All inputs of one have the same shape: broadcasting is a view made beforehand."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc import ops
from graphc.errors import GraphcError
from graphc.graph.context import Source
from graphc.graph.dtypes import BOOL, INT32, Array, DType
from graphc.graph.primitive import Lowering, Onnx, Primitive, Public, like_first, rebuild
from graphc.graph.sizes import Shape
from graphc.graph.tensor import Tensor
from graphc.primitives import onnx_forms

Rule = Callable[..., Tensor] | None


INSTRUCTION, FORMULA, LIBRARY = Lowering.INSTRUCTION, Lowering.FORMULA, Lowering.LIBRARY
_USUAL_COST = 20  # of a formula or a library function
_UNARY, _BINARY = Public(1), Public(2)


def define(
    name: str,
    doc: str,
    numpy: Callable[..., Any],
    *rules: Rule,
    lowering: Lowering = FORMULA,
    infer: Callable[..., tuple[Shape, DType]] = like_first,
    public: Public | None = _UNARY,
    **fields: Any,
) -> Primitive:
    """The record of an elementwise primitive. By default it is also the public op `gx.<name>(x)`, on floats.

    `rules` has one `(g, result, *inputs) -> cotangent` for each input; a missing one means zero.
    """

    def gradient(g: Tensor, node: Tensor, i: int) -> Tensor | None:
        rule = rules[i] if i < len(rules) else None
        return None if rule is None else rule(g, node, *node.inputs)

    fields.setdefault("cost", 1 if lowering is INSTRUCTION else _USUAL_COST)
    return Primitive(
        name, "elementwise", infer, numpy, gradient, rebuild, doc=doc, lowering=lowering, public=public, **fields
    )


def _library(name: str, doc: str, numpy: Callable[..., Any], rule: Rule, float64: bool = False) -> Primitive:
    """A function that the C library and ONNX both have under this name."""
    return define(name, doc, numpy, rule, lowering=LIBRARY, export=Onnx(name.title(), float64=float64))


def _instruction(name: str, doc: str, numpy: Callable[..., Any], export: Onnx, **fields: Any) -> Primitive:
    """A basic op without a gradient. Its public op has its own way with dtypes."""
    return define(name, doc, numpy, lowering=INSTRUCTION, export=export, public=None, **fields)


def _comparison(name: str, sign: str, numpy: Callable[..., Any], export: Onnx) -> Primitive:
    doc = f"Whether `x1 {sign} x2`, for each element."
    return _instruction(name, doc, numpy, export, infer=lambda a, b: (a.shape, BOOL))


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


ADD = define(
    "add",
    "`x1 + x2`.",
    np.add,
    lambda g, y, a, b: g,
    lambda g, y, a, b: g,
    lowering=INSTRUCTION,
    export=Onnx("Add"),
    public=Public(2, INT32, wraps=True),
)
SUBTRACT = define(
    "subtract",
    "`x1 - x2`.",
    np.subtract,
    lambda g, y, a, b: g,
    lambda g, y, a, b: -g,
    lowering=INSTRUCTION,
    export=Onnx("Sub"),
    public=Public(2, INT32, wraps=True),
)
MULTIPLY = define(
    "multiply",
    "`x1 * x2`.",
    np.multiply,
    lambda g, y, a, b: g * b,
    lambda g, y, a, b: g * a,
    lowering=INSTRUCTION,
    export=Onnx("Mul"),
    public=None,
)
DIVIDE = define(
    "divide",
    "`x1 / x2`, which is floating even for integers.",
    np.divide,
    lambda g, y, a, b: g / b,
    lambda g, y, a, b: -(g / b) * y,
    lowering=INSTRUCTION,
    export=Onnx("Div"),
    public=_BINARY,
)
FLOOR_DIVIDE = define(
    "floor_divide",
    "`x1 // x2`: the quotient rounded down. An integer divided by zero gives 0.",
    np.floor_divide,
    export=Onnx(None, onnx_forms.floor_divide),
    public=Public(2, INT32),
)
REMAINDER = define(
    "remainder",
    "`x1 % x2`, which has the sign of `x2`.",
    np.remainder,
    lambda g, y, a, b: g,
    lambda g, y, a, b: -g * (a // b),
    export=Onnx(None, onnx_forms.remainder),
    public=Public(2, INT32),
)
POW = define(
    "pow",
    "`x1 ** x2` on floats.",
    np.power,
    _pow_base,
    _pow_exponent,
    lowering=LIBRARY,
    export=Onnx("Pow"),
    public=None,
)
ATAN2 = define(
    "atan2",
    "The angle of the point (`x2`, `x1`), from -pi to pi.",
    np.arctan2,
    lambda g, y, a, b: g * b / (a * a + b * b),
    lambda g, y, a, b: -g * a / (a * a + b * b),
    lowering=LIBRARY,
    export=Onnx(None, onnx_forms.atan2),
    public=_BINARY,
)
MAXIMUM = define(
    "maximum",
    "The larger of each pair, or NaN if either is. Equal operands share the gradient.",
    np.maximum,
    lambda g, y, a, b: _share(g, a > b, a == b),
    lambda g, y, a, b: _share(g, b > a, a == b),
    export=Onnx("Max"),
    cost=1,
    public=None,
)
MINIMUM = define(
    "minimum",
    "The smaller of each pair, or NaN if either is. Equal operands share the gradient.",
    np.minimum,
    lambda g, y, a, b: _share(g, a < b, a == b),
    lambda g, y, a, b: _share(g, b < a, a == b),
    export=Onnx("Min"),
    cost=1,
    public=None,
)
COPYSIGN = define(
    "copysign",
    "The magnitude of `x1` with the sign of `x2`.",
    np.copysign,
    lambda g, y, a, b: g * ops.sign(a) * ops.sign(y),
    lowering=INSTRUCTION,
    export=Onnx(None, onnx_forms.copysign),
    public=_BINARY,
)

NEGATIVE = define(
    "negative",
    "`-x`.",
    np.negative,
    lambda g, y, x: -g,
    lowering=INSTRUCTION,
    export=Onnx("Neg"),
    public=Public(1, INT32, wraps=True),
)
ABS = define(
    "abs",
    "The absolute value. Its gradient at 0 is 0.",
    np.abs,
    lambda g, y, x: g * ops.sign(x),
    export=Onnx("Abs"),
    cost=1,
    public=Public(1, INT32),
)
RELU = define(
    "relu",
    "`maximum(x, 0)`, with a gradient of 0 at 0.",
    lambda x: np.maximum(x, 0),
    lambda g, y, x: ops.where(y <= 0, 0, g),
    export=Onnx("Relu", onnx_forms.relu),
    cost=1,
    public=Public(1, INT32),
)
SQRT = define(
    "sqrt", "The square root.", np.sqrt, lambda g, y, x: 0.5 * g / y, lowering=INSTRUCTION, export=Onnx("Sqrt")
)
EXP = define("exp", "e to the power `x`.", np.exp, lambda g, y, x: g * y, export=Onnx("Exp"), cost=12)
EXPM1 = define(
    "expm1",
    "`exp(x) - 1`, which keeps its digits near 0.",
    np.expm1,
    lambda g, y, x: g * ops.exp(x),
    export=Onnx(None, onnx_forms.expm1),
    cost=12,
)
LOG = define("log", "The natural logarithm.", np.log, lambda g, y, x: g / x, export=Onnx("Log"))
LOG2 = define(
    "log2",
    "The logarithm to base 2, which is exact at powers of 2.",
    lambda x: _logarithm(x, 2),
    lambda g, y, x: g / x / math.log(2),
    export=Onnx(None, onnx_forms.logarithm),
    cost=25,
    public=None,
)
LOG10 = define(
    "log10",
    "The logarithm to base 10, which is exact at powers of 10.",
    lambda x: _logarithm(x, 10),
    lambda g, y, x: g / x / math.log(10),
    export=Onnx(None, onnx_forms.logarithm),
    cost=25,
    public=None,
)
LOG1P = define(
    "log1p",
    "`log(1 + x)`, which keeps its digits near 0.",
    np.log1p,
    lambda g, y, x: g / (1 + x),
    export=Onnx(None, onnx_forms.log1p),
    cost=25,
)
TANH = define("tanh", "The hyperbolic tangent.", np.tanh, lambda g, y, x: g * (1 - y * y), export=Onnx("Tanh"), cost=15)
SIGMOID = define(
    "sigmoid",
    "`1 / (1 + exp(-x))`, without overflow.",
    _sigmoid,
    lambda g, y, x: g * (y * (1 - y)),
    export=Onnx("Sigmoid"),
    cost=15,
)
ERF = define(
    "erf",
    "The error function.",
    np.vectorize(math.erf, otypes=[float]),
    lambda g, y, x: g * (2 / math.sqrt(math.pi)) * ops.exp(-x * x),
    export=Onnx("Erf", float64=False),
    cost=30,
)
SIN = _library("sin", "The sine of an angle in radians.", np.sin, lambda g, y, x: g * ops.cos(x), float64=True)
COS = _library("cos", "The cosine of an angle in radians.", np.cos, lambda g, y, x: -g * ops.sin(x), float64=True)
TAN = _library("tan", "The tangent of an angle in radians.", np.tan, lambda g, y, x: g * (1 + y * y))
ASIN = _library("asin", "The inverse sine.", np.arcsin, lambda g, y, x: g / ops.sqrt((1 - x) * (1 + x)))
ACOS = _library("acos", "The inverse cosine.", np.arccos, lambda g, y, x: -g / ops.sqrt((1 - x) * (1 + x)))
ATAN = _library("atan", "The inverse tangent.", np.arctan, lambda g, y, x: g / (1 + x * x))
SINH = _library("sinh", "The hyperbolic sine.", np.sinh, lambda g, y, x: g * ops.cosh(x))
COSH = _library("cosh", "The hyperbolic cosine.", np.cosh, lambda g, y, x: g * ops.sinh(x))
ASINH = _library("asinh", "The inverse hyperbolic sine.", np.arcsinh, lambda g, y, x: g / ops.hypot(x, 1))
ACOSH = _library(
    "acosh", "The inverse hyperbolic cosine.", np.arccosh, lambda g, y, x: g / (ops.sqrt(x - 1) * ops.sqrt(x + 1))
)
ATANH = _library("atanh", "The inverse hyperbolic tangent.", np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)))
FLOOR = _instruction("floor", "Each element rounded down.", np.floor, Onnx("Floor"))
CEIL = _instruction("ceil", "Each element rounded up.", np.ceil, Onnx("Ceil"))
TRUNC = _instruction("trunc", "Each element rounded towards zero.", np.trunc, Onnx(None, onnx_forms.trunc))
ROUND = _instruction("round", "The nearest whole number; of two, the even one.", np.rint, Onnx("Round"))

LESS = _comparison("less", "<", np.less, Onnx("Less"))
LESS_EQUAL = _comparison("less_equal", "<=", np.less_equal, Onnx("LessOrEqual"))
EQUAL = _comparison("equal", "==", np.equal, Onnx("Equal"))
NOT_EQUAL = _comparison("not_equal", "!=", np.not_equal, Onnx(None, onnx_forms.not_equal))
AND = _instruction("and", "`x1 & x2`, on integers or booleans.", np.bitwise_and, Onnx("And"))
OR = _instruction("or", "`x1 | x2`, on integers or booleans.", np.bitwise_or, Onnx("Or"))
XOR = _instruction("xor", "`x1 ^ x2`, on integers or booleans.", np.bitwise_xor, Onnx("Xor"))
SHIFT_LEFT = define(
    "shift_left",
    "`x1 << x2`, on integers. A shift beyond the type's width gives 0.",
    np.left_shift,
    export=Onnx(None, onnx_forms.shift_left),
    cost=1,
    public=None,
)
SHIFT_RIGHT = define(
    "shift_right",
    "`x1 >> x2`, on integers. It keeps the sign.",
    np.right_shift,
    export=Onnx(None, onnx_forms.shift_right),
    cost=1,
    public=None,
)

# Differentiation masks the branch that was not taken, so both rules pass the cotangent on whole.
WHERE = define(
    "where",
    "where(condition, x1, x2) is `x1` where the condition holds, else `x2`.",
    np.where,
    None,
    lambda g, *_: g,
    lambda g, *_: g,
    lowering=INSTRUCTION,
    infer=lambda c, a, b: (a.shape, a.dtype),
    export=Onnx("Where", onnx_forms.where),
    public=None,
)
CAST = define(
    "cast",
    "cast(x, dtype=) converts. From float to integer it saturates, and NaN becomes 0.",
    _cast,
    lambda g, y, x: cast(g, x.dtype),
    lowering=INSTRUCTION,
    infer=lambda x, dtype: (x.shape, dtype),
    export=Onnx("Cast", onnx_forms.cast),
    public=None,
)
HASH = define("hash", "hash(key, counter) is 64 random bits, from two int64s.", _hash, public=None)
CHECK = _instruction(
    "check",
    "check(x, ok, limit, failure=) is the integer x where ok holds. Elsewhere it is 0, and the call fails.",
    _check,
    Onnx(),
)


def _best_logarithm(where: Callable[..., Any], direct: Any, natural: Any, base: int) -> Any:
    """`direct` is exact at powers of the base, so it wins unless the stable form has kept digits that it lacks."""
    stable = natural * (1 / math.log(base))
    return where(abs(direct - stable) <= 4 * float(np.finfo(direct.dtype).eps) * abs(stable), direct, stable)


def _expand_logarithm(x: Tensor, natural: Tensor, base: int) -> Tensor:
    direct = LOG2(x) if base == 2 else LOG10(x)
    unchanged = natural.op is LOG and natural.inputs[0] is x
    result: Tensor = direct if unchanged else _best_logarithm(ops.where, direct, natural, base)
    return result


LOGARITHM = Primitive(
    "logarithm",
    "elementwise",
    like_first,
    lambda x, natural, base: _best_logarithm(np.where, _logarithm(x, base).astype(x.dtype), natural, base),
    lambda g, node, i: g / math.log(node.attrs["base"]) if i else None,
    rebuild,
    _expand_logarithm,
    doc="logarithm(x, log(x), base=2 or 10). Stable forms and gradients see only the natural logarithm.",
)

WIDEN = Primitive(
    "widen",
    "elementwise",
    lambda x, precise: like_first(precise),
    lambda x, precise: precise,
    lambda g, node, i: None if i else cast(g, node.inputs[0].dtype),
    rebuild,
    lambda x, precise: precise,
    doc="widen(x, precise) is `precise`, the float64 value that `x` was rounded from. Its gradient goes to `x`.",
)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else CAST(x, dtype=dtype)
