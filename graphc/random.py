"""Random nodes, which draw afresh at each call and each scan step.

A draw is a hash of the seed, the node's place since `seed`, the function's call count, the enclosing loop
indices and the element's index. So it is the same on every backend and thread count. Seeding again moves the
call counts of existing functions, and MPI ranks start theirs far apart.
"""

import math
from typing import Any

from graphc.errors import DTypeError, GraphcError
from graphc.graph import context, dtypes, sizes
from graphc.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64
from graphc.graph.streams import generator, next_key, private_seed, seed
from graphc.graph.tensor import Tensor
from graphc.ops import elementwise, operands, reductions
from graphc.ops.elementwise import where
from graphc.primitives import leaves, views
from graphc.primitives.elementwise import HASH, cast

__all__ = ["bernoulli", "categorical", "generator", "normal", "private_seed", "randint", "seed", "uniform"]


def _bits(shape: Any, *parameters: Any) -> Tensor:
    """A new node's 64 random bits for each element of `shape`, broadcast with the distribution's parameters."""
    shape = operands.common_shape([operands.as_shape(shape), *(operands.as_tensor(x).shape for x in parameters)])
    declared, bits = next_key()
    key = leaves.literal(bits, INT64)
    for counter in (leaves.CALL_COUNT(seed=declared), *context.current.steps):
        key = HASH(key, counter)
    return HASH(views.broadcast(key, shape), views.reshape(leaves.IOTA(size=sizes.product(shape)), shape))


def _floating_type(dtype: Any) -> dtypes.DType:
    found = dtypes.as_dtype(dtype)
    if found.kind != "f":
        raise DTypeError(f"this draw is floating, but got the dtype {found}")
    return found


def uniform(shape: Any = (), low: Any = 0.0, high: Any = 1.0, dtype: Any = FLOAT32) -> Tensor:
    """Uniform on [low, high)."""
    dtype = _floating_type(dtype)
    digits, integer = (24, INT32) if dtype == FLOAT32 else (53, INT64)
    whole = cast(_bits(shape, low, high) >> (64 - digits), integer) & (2**digits - 1)
    unit: Tensor = cast(whole, dtype) * 2.0**-digits
    if isinstance(low, int | float) and isinstance(high, int | float) and (low, high) == (0, 1):
        return unit
    return elementwise.add(unit * (high - operands.as_tensor(low, dtype)), low)


def _open_unit(bits: Tensor) -> Tensor:
    """Float64 strictly between 0 and 1, from the low 32 bits."""
    return elementwise.multiply(cast(bits & (2**32 - 1), FLOAT64) + 0.5, 2.0**-32)


def normal(shape: Any = (), mean: Any = 0.0, std: Any = 1.0, dtype: Any = FLOAT32) -> Tensor:
    """Normal values, drawn anew at each call. `mean` and `std` may be tensors, and broadcast with `shape`."""
    bits = _bits(shape, mean, std)  # Box and Muller's transform, in float64 so that backends round it alike
    radius = elementwise.sqrt(-2 * elementwise.log(_open_unit(bits >> 32)))
    unit = radius * elementwise.cos(2 * math.pi * _open_unit(bits))
    return elementwise.add(cast(unit, _floating_type(dtype)) * std, mean)


def bernoulli(p: Any = 0.5, shape: Any = ()) -> Tensor:
    """Booleans that are true with probability `p`."""
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise GraphcError(f"a probability must lie between 0 and 1, but got {p}")
    p = operands.floating(p)
    return elementwise.less(uniform(operands.common_shape([operands.as_shape(shape), p.shape])), p)


def categorical(logits: Any, axis: int = -1) -> Tensor:
    """One int32 class for each row, drawn from softmax(logits)."""
    scores = elementwise.stop_gradient(operands.floating(logits))
    scores = views.move_axis(scores, operands.as_axis(axis, scores.ndim), scores.ndim - 1)
    top = reductions.max(scores, -1, keepdims=True)
    shifted = cast(where(scores == top, 0, scores - top), FLOAT64)
    gumbel = -elementwise.log(-elementwise.log(_open_unit(_bits(scores.shape))))
    text = "categorical got a row of logits that holds NaN, or in which every class is masked"
    choice = reductions.argmax(shifted + gumbel, -1)
    return cast(elementwise.checked(choice, top[..., 0] > -math.inf, 0, GraphcError, text), INT32)


def randint(low: Any, high: Any, shape: Any = ()) -> Tensor:
    """Int32 values that are uniform on [low, high)."""
    low, high = (operands.as_indices(end, "randint's ends") for end in (low, high))
    ok = (low >= -(2**31)) & (low < high) & (high <= 2**31)
    span = elementwise.checked(high - low, ok, 0, GraphcError, "randint needs low < high, within the range of int32")
    return cast(_bits(shape, span) % span + low, INT32)
