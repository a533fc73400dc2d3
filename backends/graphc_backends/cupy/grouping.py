"""Horizontal fusion: independent kernels share one launch, since a small kernel costs little more than that."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from graphc.program.hazards import Footprint
from graphc.program.program import Item
from graphc_kernels.cuda.work import Work

T = TypeVar("T")

_MOST_WAITING = 32  # a kernel that waits keeps its inputs alive
_MOST_PARTS = 16
_MOST_OPS = 400


def _ops(works: Iterable[Work]) -> int:
    return sum(sweep.size for work in works for sweep in work.kernel.sweeps)


class Grouping(Generic[T]):
    """Holds groups of kernels back, so that later ones can join them, until another launch needs their results."""

    def __init__(self) -> None:
        self.done: list[list[Work] | T] = []
        self.waiting: list[dict[Work, Footprint]] = []

    def _needed(self, footprint: Footprint) -> int:
        """How many of the waiting groups must come first."""
        clashes = (i + 1 for i, group in enumerate(self.waiting) if any(map(footprint.must_follow, group.values())))
        return max(clashes, default=0)

    def _release(self, count: int) -> None:
        self.done += [list(group) for group in self.waiting[:count]]
        del self.waiting[:count]

    def add_work(self, work: Work) -> None:
        if work.units == 0:
            return
        footprint = Footprint(work.kernel)
        later = self.waiting[self._needed(footprint) :]
        group = next((each for each in later if len(each) < _MOST_PARTS and _ops([*each, work]) <= _MOST_OPS), {})
        if not group:
            self.waiting.append(group)
        group[work] = footprint
        while sum(map(len, self.waiting)) > _MOST_WAITING:
            self._release(1)

    def add_other(self, other: T, item: Item) -> None:
        """`other` does the work of `item`. It is launched on its own, after the groups that it depends on."""
        self._release(self._needed(Footprint(item)))
        self.done.append(other)

    def result(self) -> Sequence[list[Work] | T]:
        self._release(len(self.waiting))
        return self.done
