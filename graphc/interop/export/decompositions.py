"""Ops that ONNX lacks, or means otherwise at the edges, spelled in those that it has."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from graphc import ops
from graphc.compiler import simplify
from graphc.compiler.rewrite import rewrite
from graphc.graph import sizes, walk
from graphc.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from graphc.graph.primitive import Primitive, like_first, rebuild
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.primitives import elementwise as ew
from graphc.primitives import reductions, views
from graphc.primitives.leaves import from_array
from graphc.primitives.lookups import SCATTER, TAKE
from graphc.program.accumulation import widens

_LONGEST_NARROW_SUM = 2048

# native(*inputs, op=..., attributes=...) is an ONNX op on values of one shape and type.
NATIVE = Primitive("native", "elementwise", like_first)


def _native(op: str, *inputs: Tensor, **attributes: int) -> Tensor:
    return NATIVE(*inputs, op=op, attributes=tuple(attributes.items()))


def _not(x: Tensor) -> Tensor:
    return _native("Not", x)


def _log1p(node: Tensor, x: Tensor) -> Tensor:
    """Dividing by what was really added cancels the rounding of 1 + x."""
    u = 1 + x
    return ops.where((u == 1) | (u == math.inf), x, ops.log(u) * (x / (u - 1)))


def _expm1(node: Tensor, x: Tensor) -> Tensor:
    u = ops.exp(x)
    return ops.where(u == 1, x, ops.where(abs(x) < 1, (u - 1) * (x / ops.log(u)), u - 1))


def _logarithm(node: Tensor, x: Tensor) -> Tensor:
    """Dividing by the nearest power of the base first makes the result exact at those powers."""
    base, lowest, highest = (2, -1022, 1023) if node.op is ew.LOG2 else (10, -307, 308)
    x = ew.cast(x, FLOAT64)
    tiny = x < np.finfo(FLOAT64).tiny  # ONNX Runtime's Log may not know subnormal numbers
    x = ops.where(tiny, x * float(base) ** 64, x)
    whole = ops.clip(ops.round(ops.log(x) / math.log(base)), lowest, highest)
    result = whole + ops.log(x / base**whole) / math.log(base)
    return ew.cast(ops.where(tiny, result - 64, result), node.dtype)


def _is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # -0.0 too


def _copysign(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return abs(a) * (1 - 2 * _is_negative(b).astype(a.dtype))


def _atan2(node: Tensor, y: Tensor, x: Tensor) -> Tensor:
    slope = ops.where(abs(y) == abs(x), _not(y == 0).astype(y.dtype), abs(y / x))  # 0 / 0 and inf / inf
    angle = ops.atan(slope)
    return _copysign(node, ops.where(_is_negative(x), math.pi - angle, angle), y)


def _safe_divisor(b: Tensor) -> Tensor:
    """An integer division by 0, or of the lowest value by -1, would stop the process."""
    return ops.where((b == 0) | (b == -1), 1, b)


def _wraps(rest: Tensor, b: Tensor) -> Tensor:
    """Whether a division that rounded towards zero, and left `rest`, should have rounded down."""
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def _remainder(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if node.dtype.kind != "f":
        return _native("Mod", a, _safe_divisor(b))
    rest = _native("Mod", a, b, fmod=1)
    return ops.where(_wraps(rest, b), rest + b, rest)


def _floor_divide(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if node.dtype.kind == "f":
        rest = _native("Mod", a, b, fmod=1)
        return ops.where(b == 0, a / b, ops.round((a - rest) / b) - _wraps(rest, b))
    safe = _safe_divisor(b)
    quotient = _native("Div", a, safe)
    return ops.where(safe == b, quotient - _wraps(a - quotient * safe, safe), a * b)


def _power_of_two(exponent: Tensor, most: int) -> Tensor:
    """0 unless the exponent lies between 0 and `most`. ONNX shifts only unsigned types."""
    powers = np.append(np.left_shift(1, np.arange(most + 1)), 0).astype(exponent.dtype)
    inside = (exponent >= 0) & (exponent <= most)
    return TAKE(from_array(powers), ew.cast(ops.where(inside, exponent, most + 1), INT64))


def _shift_right(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    power = _power_of_two(b, 8 * a.dtype.itemsize - 2)
    return ops.where(power == 0, -(a < 0).astype(a.dtype), _floor_divide(node, a, power))


def _cast(node: Tensor, x: Tensor) -> Tensor:
    if x.dtype.kind != "f" or node.dtype.kind != "i":
        return ew.cast(x, node.dtype)
    low, high = np.iinfo(node.dtype).min, np.iinfo(node.dtype).max
    inside = ew.cast(ops.where(abs(x) < -float(low), x, 0), node.dtype)
    return ops.where(x >= -float(low), high, ops.where(x <= float(low), low, inside))


def _where(node: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (condition & a) | (_not(condition) & b) if node.dtype == BOOL else ew.WHERE(condition, a, b)


def _at_least_one(rows: Dim) -> Dim:
    """An index whose row goes unused may be 0 even if its table turns out to be empty."""
    return rows + sizes.clamp(1 - rows)


def _take(node: Tensor, table: Tensor, indices: Tensor) -> Tensor:
    return TAKE(views.pad(table, 0, 0, _at_least_one(table.shape[0])), indices)


def _scatter(node: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    wide = widens(node.dtype, node.attrs["combine"], indices.size, node.shape[0]) != 0  # or it may be, in some call
    table = rebuild(node, ew.cast(values, FLOAT64) if wide else values, indices, rows=_at_least_one(node.shape[0]))
    return ew.cast(views.narrow(table, 0, 0, node.shape[0]), node.dtype)


def _sum(node: Tensor, x: Tensor) -> Tensor:
    """ONNX Runtime may add floats in their own type, and float32 stops counting at 2**24."""
    if x.dtype.kind == "i" and not (x.op is ew.CAST and x.inputs[0].dtype == BOOL):
        return _integer_sum(node, ew.cast(x, INT64))
    count = sizes.product(x.shape[axis] for axis in node.attrs["axes"])
    narrow = x.dtype != FLOAT32 or (isinstance(count, int) and count <= _LONGEST_NARROW_SUM)
    return ew.cast(rebuild(node, x if narrow else ew.cast(x, FLOAT64)), node.dtype)


def _integer_sum(node: Tensor, x: Tensor) -> Tensor:
    """ONNX Runtime adds integers in float64, which is exact for parts of 22 bits."""
    totals = []
    for shift in (0, 22, 44):
        part = x & (2**22 - 1)
        totals.append(rebuild(node, part) * 2**shift)
        x = _native("Div", x - part, ops.full_like(x, 2**22))
    return ew.cast(totals[0] + totals[1] + totals[2], node.dtype)


def _anywhere(found: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reductions.MAX(ew.cast(found, INT32), axes=axes) > 0


def _extreme(node: Tensor, x: Tensor) -> Tensor:
    """ONNX leaves open whether a NaN is passed on."""
    result = node.op(x, **node.attrs)
    return ops.where(_anywhere(_not(x == x), node.attrs["axes"]), math.nan, result) if x.dtype.kind == "f" else result


def _softmax(node: Tensor, x: Tensor) -> Tensor:
    """ONNX gives NaN for a row that is all -inf."""
    op, masked = ("Softmax", 0) if node.op is reductions.SOFTMAX else ("LogSoftmax", -math.inf)
    return ops.where(_anywhere(_not(x == -math.inf), (x.ndim - 1,)), _native(op, x, axis=-1), masked)


_SPELLINGS: dict[Primitive, Callable[..., Tensor]] = {
    ew.LOG1P: _log1p,
    ew.LOG2: _logarithm,
    ew.LOG10: _logarithm,
    ew.EXPM1: _expm1,
    ew.COPYSIGN: _copysign,
    ew.ATAN2: _atan2,
    ew.REMAINDER: _remainder,
    ew.FLOOR_DIVIDE: _floor_divide,
    ew.SHIFT_LEFT: lambda node, a, b: a * _power_of_two(b, 8 * a.dtype.itemsize - 1),
    ew.SHIFT_RIGHT: _shift_right,
    ew.TRUNC: lambda node, x: ops.where(x < 0, ops.ceil(x), ops.floor(x)),
    ew.RELU: lambda node, x: ew.RELU(x) if x.dtype.kind == "f" else ops.maximum(x, 0),
    ew.NOT_EQUAL: lambda node, a, b: _not(a == b),
    ew.CAST: _cast,
    ew.WHERE: _where,
    TAKE: _take,
    SCATTER: _scatter,
    reductions.SUM: _sum,
    reductions.MAX: _extreme,
    reductions.MIN: _extreme,
    reductions.SOFTMAX: _softmax,
    reductions.LOG_SOFTMAX: _softmax,
}


def respelled(graph: Sequence[Tensor]) -> list[Tensor]:
    def change(node: Tensor, inputs: list[Tensor]) -> Tensor:
        return _SPELLINGS[node.op](node, *inputs) if node.op in _SPELLINGS else walk.with_inputs(node, inputs)

    return rewrite(walk.transform(graph, change), simplify.REQUIRED, Counter())
