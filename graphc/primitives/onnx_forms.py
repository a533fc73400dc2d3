"""Elementwise ops that ONNX lacks, or means otherwise at the edges, decomposed into those that it has."""

import math

import numpy as np

from graphc import ops
from graphc.graph.dtypes import BOOL, FLOAT64, INT64
from graphc.graph.primitive import Onnx, Primitive, like_first
from graphc.graph.tensor import Tensor
from graphc.primitives import elementwise as ew
from graphc.primitives import lookups
from graphc.primitives.leaves import from_array

ONNX_OP = Primitive(
    "onnx_op",
    "elementwise",
    like_first,
    doc="onnx_op(*inputs, op=, attributes=) is an ONNX op on values of one shape and type. Only export makes it.",
    export=Onnx(),
)


def onnx_op(op: str, *inputs: Tensor, **attributes: int) -> Tensor:
    return ONNX_OP(*inputs, op=op, attributes=tuple(attributes.items()))


def logical_not(x: Tensor) -> Tensor:
    return onnx_op("Not", x)


def log1p(node: Tensor, x: Tensor) -> Tensor:
    """Dividing by what was really added cancels the rounding of 1 + x."""
    u = 1 + x
    return ops.where((u == 1) | (u == math.inf), x, ops.log(u) * (x / (u - 1)))


def expm1(node: Tensor, x: Tensor) -> Tensor:
    u = ops.exp(x)
    return ops.where(u == 1, x, ops.where(abs(x) < 1, (u - 1) * (x / ops.log(u)), u - 1))


def logarithm(node: Tensor, x: Tensor) -> Tensor:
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


def copysign(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return abs(a) * (1 - 2 * _is_negative(b).astype(a.dtype))


def atan2(node: Tensor, y: Tensor, x: Tensor) -> Tensor:
    slope = ops.where(abs(y) == abs(x), logical_not(y == 0).astype(y.dtype), abs(y / x))  # 0 / 0 and inf / inf
    angle = ops.atan(slope)
    return copysign(node, ops.where(_is_negative(x), math.pi - angle, angle), y)


def _safe_divisor(b: Tensor) -> Tensor:
    """An integer division by 0, or of the lowest value by -1, would stop the process."""
    return ops.where((b == 0) | (b == -1), 1, b)


def _wraps(rest: Tensor, b: Tensor) -> Tensor:
    """Whether a division that rounded towards zero, and left `rest`, should have rounded down."""
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def remainder(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if node.dtype.kind != "f":
        return onnx_op("Mod", a, _safe_divisor(b))
    rest = onnx_op("Mod", a, b, fmod=1)
    return ops.where(_wraps(rest, b), rest + b, rest)


def floor_divide(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if node.dtype.kind == "f":
        rest = onnx_op("Mod", a, b, fmod=1)
        return ops.where(b == 0, a / b, ops.round((a - rest) / b) - _wraps(rest, b))
    safe = _safe_divisor(b)
    quotient = onnx_op("Div", a, safe)
    return ops.where(safe == b, quotient - _wraps(a - quotient * safe, safe), a * b)


def _power_of_two(exponent: Tensor, most: int) -> Tensor:
    """0 unless the exponent lies between 0 and `most`. ONNX shifts only unsigned types."""
    powers = np.append(np.left_shift(1, np.arange(most + 1)), 0).astype(exponent.dtype)
    inside = (exponent >= 0) & (exponent <= most)
    return lookups.TAKE(from_array(powers), ew.cast(ops.where(inside, exponent, most + 1), INT64))


def shift_left(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return a * _power_of_two(b, 8 * a.dtype.itemsize - 1)


def shift_right(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    power = _power_of_two(b, 8 * a.dtype.itemsize - 2)
    return ops.where(power == 0, -(a < 0).astype(a.dtype), floor_divide(node, a, power))


def cast(node: Tensor, x: Tensor) -> Tensor:
    if x.dtype.kind != "f" or node.dtype.kind != "i":
        return ew.cast(x, node.dtype)
    low, high = np.iinfo(node.dtype).min, np.iinfo(node.dtype).max
    inside = ew.cast(ops.where(abs(x) < -float(low), x, 0), node.dtype)
    return ops.where(x >= -float(low), high, ops.where(x <= float(low), low, inside))


def where(node: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (condition & a) | (logical_not(condition) & b) if node.dtype == BOOL else ew.WHERE(condition, a, b)


def trunc(node: Tensor, x: Tensor) -> Tensor:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def relu(node: Tensor, x: Tensor) -> Tensor:
    return ew.RELU(x) if x.dtype.kind == "f" else ops.maximum(x, 0)


def not_equal(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return logical_not(a == b)
