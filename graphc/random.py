"""Random nodes, which draw afresh at each call and each scan step.

A draw is a hash of the seed, the node's place since `seed`, the function's call count, the enclosing loop
indices and the element's index. So it is the same on every backend and thread count. Seeding again moves the
call counts of existing functions, and MPI ranks start theirs far apart.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from graphc.errors import DTypeError, GraphcError
from graphc.graph import context, dtypes, sizes
from graphc.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable, lock
from graphc.ops import elementwise, operands, statistics
from graphc.ops.elementwise import where
from graphc.primitives import leaves, views
from graphc.primitives.elementwise import HASH, cast


class _Stream:
    """All that `seed` resets."""

    def __init__(self, seed: int) -> None:
        self.counters: WeakValueDictionary[tuple[int, int], Variable] = WeakValueDictionary()  # by (seed, serial)
        self.restart(seed)

    def restart(self, seed: int) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise GraphcError(f"a seed must be an integer that is not negative, but got {seed!r}")
        self.seed = operator.index(seed)
        self.place = 0  # of the next random node
        self.host = np.random.default_rng(self.seed)
        with lock:
            for (declared, _), counter in self.counters.items():
                counter.value = self.first_count(declared)

    def first_count(self, declared: int) -> int:
        """Where the call count starts for nodes that were declared under the seed `declared`."""
        if declared == self.seed:
            return 0
        return int(np.random.SeedSequence([self.seed, declared]).generate_state(1, np.uint64)[0]) >> 2


_stream = ContextVar("stream", default=_Stream(0))  # noqa: B039 (all threads share the default stream)


def seed(n: int) -> None:
    """Restart every later draw: initial values, new random nodes, and functions that are already compiled.

    A process starts with seed 0.
    """
    _stream.get().restart(n)


@contextmanager
def private_seed(n: int) -> Iterator[None]:
    """Declare and compile as after `seed(n)`, but leave the caller's random state alone."""
    token = _stream.set(_Stream(n))
    try:
        yield
    finally:
        _stream.reset(token)


def generator() -> np.random.Generator:
    """The NumPy generator that `seed` resets, for layers' initial values."""
    return _stream.get().host


def bookmark() -> Callable[[], None]:
    """A function that returns to this place, so that tracing something again declares the same draws."""
    stream = _stream.get()
    return functools.partial(setattr, stream, "place", stream.place)


def call_counter(nodes: Iterable[Tensor]) -> Variable:
    """A new count of calls for a function made of `nodes`. `seed` restarts it."""
    stream, readers = _stream.get(), [node for node in nodes if node.op is leaves.CALL_COUNT]
    declared = max(readers, key=lambda node: node.serial).attrs["seed"] if readers else stream.seed
    counter = Variable(np.array(stream.first_count(declared), INT64), "random.calls", trainable=False)
    with lock:
        stream.counters[declared, counter.serial] = counter
    return counter


def _bits(shape: Any, *parameters: Any) -> Tensor:
    """A new node's 64 random bits for each element of `shape`, broadcast with the distribution's parameters."""
    shape = operands.common_shape([operands.as_shape(shape), *(operands.as_tensor(x).shape for x in parameters)])
    stream = _stream.get()
    entropy = np.random.SeedSequence(stream.seed, spawn_key=(stream.place,))
    stream.place += 1
    key = leaves.literal(entropy.generate_state(1, np.uint64).view(INT64)[0], INT64)
    for counter in (leaves.CALL_COUNT(seed=stream.seed), *context.current.steps):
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
    top = statistics.max(scores, -1, keepdims=True)
    shifted = cast(where(scores == top, 0, scores - top), FLOAT64)
    gumbel = -elementwise.log(-elementwise.log(_open_unit(_bits(scores.shape))))
    text = "categorical got a row of logits that holds NaN, or in which every class is masked"
    choice = statistics.argmax(shifted + gumbel, -1)
    return cast(elementwise.checked(choice, top[..., 0] > -math.inf, 0, GraphcError, text), INT32)


def randint(low: Any, high: Any, shape: Any = ()) -> Tensor:
    """Int32 values that are uniform on [low, high)."""
    low, high = (operands.as_indices(end, "randint's ends") for end in (low, high))
    ok = (low >= -(2**31)) & (low < high) & (high <= 2**31)
    span = elementwise.checked(high - low, ok, 0, GraphcError, "randint needs low < high, within the range of int32")
    return cast(_bits(shape, span) % span + low, INT32)
