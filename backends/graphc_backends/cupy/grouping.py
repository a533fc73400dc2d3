"""Horizontal fusion: independent kernels share one launch, since a small kernel costs little more than that."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from graphc.program.hazards import Footprint
from graphc.program.program import Item
from graphc_kernels.cuda import tuning
from graphc_kernels.cuda.module import Work

T = TypeVar("T")


def _fit_one_launch(works: Sequence[Work]) -> bool:
    ops = sum(sweep.size for work in works for sweep in work.kernel.sweeps)
    return len(works) <= tuning.KERNELS_PER_LAUNCH and ops <= tuning.OPS_PER_LAUNCH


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
        group = next((each for each in later if _fit_one_launch([*each, work])), {})
        if not group:
            self.waiting.append(group)
        group[work] = footprint
        while sum(map(len, self.waiting)) > tuning.MOST_HELD_KERNELS:
            self._release(1)

    def add_other(self, other: T, item: Item) -> None:
        """`other` does the work of `item`. It is launched on its own, after the groups that it depends on."""
        self._release(self._needed(Footprint(item)))
        self.done.append(other)

    def result(self) -> Sequence[list[Work] | T]:
        self._release(len(self.waiting))
        return self.done
