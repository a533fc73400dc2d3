"""The free list of an executor's contexts. A context is all the memory that one running call needs."""

import contextlib
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

_SMALL_BYTES = 1 << 20  # a context this small is never too large for a call
_OVERSIZE = 4  # a call that needs less than a quarter of a context does not justify keeping it
_FIRST_PATIENCE, _MOST_PATIENCE = 32, 1024  # calls


class _Context(Protocol):
    size: int  # of its arena, in bytes
    needed_at: int  # the number of the last call that justified it


C = TypeVar("C", bound=_Context)


class Contexts(Generic[C]):
    """A call takes a context, and appends it to `free` when it is done. `make(size)` allocates one.

    A context that no call has needed for `patience` calls is dropped, whether it was made for a large call or for
    calls that overlapped. Each time that proves a mistake the patience doubles, so a cycle of sizes soon keeps it.
    """

    def __init__(self, make: Callable[[int], C]) -> None:
        self.make = make
        self.free: list[C] = []  # the most recently used is last
        self.calls, self.patience = 0, _FIRST_PATIENCE
        self.dropped = 0  # the size of the last context that was dropped

    def take(self, size: int) -> C:
        self.calls += 1
        if not self.calls % _FIRST_PATIENCE:
            self._drop_unneeded()
        try:
            context = self.free.pop()
        except IndexError:
            return self._new(size)
        if context.size < size:
            del context  # first, so that both need not fit
            return self._new(size)
        if context.size <= _SMALL_BYTES or context.size <= _OVERSIZE * size:
            context.needed_at = self.calls
        return context

    def _new(self, size: int) -> C:
        if 0 < self.dropped <= _OVERSIZE * size:
            self.dropped, self.patience = 0, min(2 * self.patience, _MOST_PATIENCE)
        context = self.make(size)
        context.needed_at = self.calls
        return context

    def _drop_unneeded(self) -> None:
        for context in self.free.copy():
            if self.calls - context.needed_at > self.patience:
                with contextlib.suppress(ValueError):  # another thread has just taken it
                    self.free.remove(context)
                    self.dropped = context.size
