"""The random state: the seed, the place of the next random node, and the call counts of compiled functions."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from graphc.errors import GraphcError
from graphc.graph.dtypes import INT64, Array
from graphc.graph.locks import Access
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable, assign_together
from graphc.primitives import leaves


class _Stream:
    """The random state that `seed` resets: NumPy's generator, the node count and the functions' call counters."""

    def __init__(self, seed: int) -> None:
        self.counters: WeakValueDictionary[tuple[int, int], Variable] = WeakValueDictionary()  # by (seed, serial)
        self.restart(seed)

    def restart(self, seed: int) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise GraphcError(f"a seed must be an integer that is not negative, but got {seed!r}")
        self.seed = operator.index(seed)
        self.place = 0  # how many random nodes have been declared, which keys the next one
        self.host = np.random.default_rng(self.seed)
        counters = ((ref.key[0], ref()) for ref in self.counters.valuerefs())  # a list: other threads may add to them
        assign_together({each: np.array(self.first_count(seed)) for seed, each in counters if each is not None})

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


def next_key() -> tuple[int, int]:
    """The seed, and the 64 bits that tell a new random node from all others."""
    stream = _stream.get()
    entropy = np.random.SeedSequence(stream.seed, spawn_key=(stream.place,))
    stream.place += 1
    return stream.seed, int(entropy.generate_state(1, np.uint64).view(INT64)[0])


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
    return _Counter(stream.first_count(declared), declared)


class _Counter(Variable):
    """`declared` is the seed that its function's random nodes were declared under."""

    def __init__(self, count: int, declared: int) -> None:
        super().__init__(np.array(count, INT64), "random.calls", trainable=False)
        self.__setstate__(({"declared": declared}, {}))

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """A copy joins the stream too, so that `seed` reaches it."""
        for name, value in (state[0] | state[1]).items():
            setattr(self, name, value)
        _stream.get().counters[state[0]["declared"], self.serial] = self


class CountedCalls:
    """Gives each call of a function a count of its own, and holds the counter only for as long as that takes."""

    def __init__(self, counter: Variable) -> None:
        self.counter, self._access = counter, Access(writes=[counter])

    def run(self, call: Callable[[Sequence[Array]], list[Array]], arrays: Sequence[Array]) -> list[Array]:
        """`call`, with the count as its last input. One that fails gives it back, unless a later one is taken."""
        count = self._access.run(self._reserve)
        try:
            return call([*arrays, count])
        except BaseException:
            self._access.run(self._give_back, count)
            raise

    def _reserve(self) -> Array:
        count = self.counter.current().item()
        self.counter.version += 1
        self.counter.host[()] = count + 1
        return np.array(count, INT64)

    def _give_back(self, count: Array) -> None:
        if self.counter.current() == count + 1:
            self.counter.value = count
