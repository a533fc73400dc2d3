"""Putting independent kernels side by side in one launch: a small kernel costs little more than its launch."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from graphc.program.program import Item
from graphc_kernels.cuda.work import Work

T = TypeVar("T")

_MOST_WAITING = 32  # a kernel that waits keeps its inputs alive
_MOST_PARTS = 16
_MOST_OPS = 400


class _Footprint:
    def __init__(self, item: Item) -> None:
        touched = [access for access in item.accesses() if access.view.buffer.role != "local"]
        self.reads = {access.view.buffer.root for access in touched if not access.writes}
        self.writes = {access.view.buffer.root for access in touched if access.writes}
        self.writes_once = item.kind == "rows"  # two such kernels never write the same element

    def must_follow(self, earlier: "_Footprint") -> bool:
        rewrites = self.writes & earlier.writes and not (self.writes_once and earlier.writes_once)
        return bool(self.reads & earlier.writes or self.writes & earlier.reads or rewrites)


def _ops(works: Iterable[Work]) -> int:
    return sum(sweep.size for work in works for sweep in work.kernel.sweeps)


class Grouping(Generic[T]):
    """Kernels wait for company until something that cannot join them needs them done."""

    def __init__(self) -> None:
        self.done: list[list[Work] | T] = []
        self.waiting: list[dict[Work, _Footprint]] = []

    def _needed(self, footprint: _Footprint) -> int:
        """How many of the waiting groups must come first."""
        clashes = (i + 1 for i, group in enumerate(self.waiting) if any(map(footprint.must_follow, group.values())))
        return max(clashes, default=0)

    def _release(self, count: int) -> None:
        self.done += [list(group) for group in self.waiting[:count]]
        del self.waiting[:count]

    def add_work(self, work: Work) -> None:
        if work.units == 0:
            return
        footprint = _Footprint(work.kernel)
        later = self.waiting[self._needed(footprint) :]
        group = next((each for each in later if len(each) < _MOST_PARTS and _ops([*each, work]) <= _MOST_OPS), {})
        if not group:
            self.waiting.append(group)
        group[work] = footprint
        while sum(map(len, self.waiting)) > _MOST_WAITING:
            self._release(1)

    def add_other(self, other: T, item: Item) -> None:
        """`other` does the work of `item`. A call to the host waits for everything, so that it sees every check."""
        self._release(len(self.waiting) if item.calls_host else self._needed(_Footprint(item)))
        self.done.append(other)

    def result(self) -> Sequence[list[Work] | T]:
        self._release(len(self.waiting))
        return self.done
