"""Activations beyond `gx.relu`, `gx.sigmoid`, `gx.tanh` and `gx.softplus`."""

import math
from typing import Any

from graphc import ops
from graphc.errors import GraphcError
from graphc.graph.tensor import Tensor
from graphc.ops.operands import floating


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, and `negative_slope`·x elsewhere."""
    x = floating(x)
    return ops.where(x > 0, x, negative_slope * x)


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and `alpha`·(exp(x) - 1) elsewhere."""
    x = floating(x)
    return ops.where(x > 0, x, alpha * ops.expm1(x))


def selu(x: Any) -> Tensor:
    """The scaled `elu` whose outputs keep mean 0 and variance 1."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """x·Φ(x). `approximate="tanh"` is the cheaper form that GPT-2 uses."""
    if approximate not in ("none", "tanh"):
        raise GraphcError(f"`approximate` must be 'none' or 'tanh', but got {approximate!r}")
    z = floating(x)
    if approximate == "tanh":
        return 0.5 * z * (1 + ops.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))
    return 0.5 * z * (1 + ops.erf(z * math.sqrt(0.5)))


def silu(x: Any) -> Tensor:
    """x·σ(x), also called swish."""
    return ops.sigmoid(x) * floating(x)


def mish(x: Any) -> Tensor:
    """x·tanh(softplus(x)), a smooth relu that dips below 0."""
    return ops.tanh(ops.softplus(x)) * floating(x)


def hardtanh(x: Any, low: float = -1.0, high: float = 1.0) -> Tensor:
    """x clipped to the range from `low` to `high`."""
    return ops.clip(floating(x), low, high)


def glu(x: Any, axis: int = -1) -> Tensor:
    """The first half of an axis, gated by the second."""
    value, gate = ops.split(x, 2, axis)
    return value * ops.sigmoid(gate)
