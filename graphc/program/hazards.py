"""Hazard analysis: when two pieces of work may change places, and when they may run at the same time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from graphc.program.program import Item


class Footprint:
    """The buffers that an item reads and writes, for deciding order. A window counts as its whole buffer."""

    def __init__(self, item: Item) -> None:
        self.item = item
        shared = [access for access in item.accesses() if access.view.buffer.role != "local"]
        self.reads = {access.view.buffer.root for access in shared if not access.writes}
        self.writes = {access.view.buffer.root for access in shared if access.writes}

    def must_follow(self, earlier: Footprint) -> bool:
        """Whether there is a read-after-write, write-after-read or write-after-write dependence.

        A call to the host follows everything, since it must not be made once an earlier check has failed.
        """
        disjoint = self.item.writes_once and earlier.item.writes_once  # such as the parts of a concatenation
        rewrites = not disjoint and self.writes & earlier.writes
        return bool(self.item.calls_host or self.reads & earlier.writes or self.writes & earlier.reads or rewrites)


class Touch(NamedTuple):
    """An access to `place` by parallel workers.

    `partition` says which worker has which element: equal partitions agree, and with None any may touch any.
    """

    place: Hashable
    writes: bool
    partition: Hashable

    def races_with(self, other: Touch) -> bool:
        """Whether, on the same place, one worker may write what another touches."""
        return (self.writes or other.writes) and (self.partition is None or self.partition != other.partition)


class Touches:
    """All that parallel workers have touched since their last barrier."""

    def __init__(self, touches: Iterable[Touch] = ()) -> None:
        self.by_place: dict[Hashable, set[Touch]] = defaultdict(set)
        self.add(touches)

    def add(self, touches: Iterable[Touch]) -> None:
        for touch in touches:
            self.by_place[touch.place].add(touch)

    def race_with(self, touches: Iterable[Touch]) -> bool:
        """Whether `touches` need a barrier first."""
        return any(new.races_with(old) for new in touches for old in self.by_place.get(new.place, ()))
