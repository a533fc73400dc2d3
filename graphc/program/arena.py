"""The memory plan: an offset in one arena for each buffer, with space reused once a buffer is dead."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from graphc.graph.sizes import Dim
from graphc.program import tuning
from graphc.program.memory import Buffer
from graphc.program.program import Item


def buffers_of(items: Iterable[Item]) -> list[Buffer]:
    """The buffers that `items` need room for in the arena."""
    roots = dict.fromkeys(access.view.buffer.root for item in items for access in item.accesses())
    return [buffer for buffer in roots if buffer.role in ("input", "output", "temporary")]


class Lifetimes:
    """`stages` run one after another, and each lists the buffers that it needs at once."""

    def __init__(self, stages: Sequence[Iterable[Buffer]]) -> None:
        spans: dict[Buffer, list[int]] = {}
        for position, stage in enumerate(stages):
            for buffer in stage:
                spans.setdefault(buffer, [position, position])[1] = position
        self.born: dict[int, list[Buffer]] = defaultdict(list)
        self.dead: dict[int, list[Buffer]] = defaultdict(list)
        for buffer, (first, last) in spans.items():
            self.born[first].append(buffer)
            self.dead[last].append(buffer)
        self.count = len(stages)

    def place(
        self, value: Callable[[Dim], int], resized: Mapping[Buffer, int] | None = None
    ) -> tuple[dict[Buffer, int], int]:
        """Each buffer's offset and the arena's size, in bytes, for one binding. `resized` overrides some sizes."""
        space = _FreeSpace()
        offsets: dict[Buffer, int] = {}
        taken: dict[Buffer, int] = {}
        for position in range(self.count):
            for buffer in self.born.get(position, ()):
                # Always some slack, so that buffers of equal size do not fall on the same cache sets.
                size = (resized or {}).get(buffer) or value(buffer.size) * buffer.dtype.itemsize
                taken[buffer] = (size // tuning.ARENA_ALIGNMENT + 1) * tuning.ARENA_ALIGNMENT
                offsets[buffer] = space.take(taken[buffer])
            for buffer in self.dead.get(position, ()):
                space.release(offsets[buffer], taken[buffer])
        return offsets, space.end


class _FreeSpace:
    def __init__(self) -> None:
        self.gaps: list[tuple[int, int]] = []  # (start, stop), in order
        self.end = 0

    def take(self, size: int) -> int:
        fitting = [gap for gap in self.gaps if gap[1] - gap[0] >= size]
        if not fitting:
            start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.end else self.end
            self.end = start + size
            return start
        start, stop = min(fitting, key=lambda gap: gap[1] - gap[0])
        self.gaps.remove((start, stop))
        if stop - start > size:
            bisect.insort(self.gaps, (start + size, stop))
        return start

    def release(self, start: int, size: int) -> None:
        stop, place = start + size, bisect.bisect(self.gaps, (start, start))
        if place < len(self.gaps) and self.gaps[place][0] == stop:
            stop = self.gaps.pop(place)[1]
        if place and self.gaps[place - 1][1] == start:
            place -= 1
            start = self.gaps.pop(place)[0]
        self.gaps.insert(place, (start, stop))
