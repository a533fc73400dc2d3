"""The rounds of communication in one call of an exact step.

A round starts with a barrier, at which a rank that has failed says so. A rank without rows computes nothing, since an
empty graph would skip its all-reduces. It only answers each round, and what it sends is ignored.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphc.errors import GraphcError
from graphc.graph.dtypes import FLOAT64, Array, DType
from graphc.parallel.layout import PER_SHARD_HINT
from graphc.parallel.world import world

IDLE, LAST = -1, -2  # any other round goes by the checksum of its label


class Rounds:
    """One rank's side of the collectives in a call.

    place: how the step is named in errors.
    traffic: the bytes that this rank has sent in the current call.
    """

    def __init__(self) -> None:
        self.place, self.traffic, self._world = "", 0, world()
        self.checksum = 0  # of the arguments that all ranks must agree on
        self._active = np.ones(self._world.size, bool)
        self._raised: GraphcError | None = None

    @contextmanager
    def call(self) -> Iterator[None]:
        """Up to the last barrier. If one rank raises inside, all do."""
        self.traffic, self._raised = 0, None
        try:
            yield
        except Exception as error:
            if self._raised is None:
                self._world.barrier(self.place, failure=error)
            raise

    def barrier(self, number: int, length: int = 0) -> tuple[int, int]:
        """The number and the length in bytes of the round that the ranks with rows are at."""
        if self._raised is not None:
            raise self._raised
        try:
            return self._agreed(self._world.compare(self.place, (number, length, self.checksum)))
        except GraphcError as error:
            self._raised = error
            raise

    def _agreed(self, table: Array) -> tuple[int, int]:
        rows = table.tolist()
        if any(checksum != self.checksum for *_, checksum in rows):
            raise GraphcError(
                "the ranks' calls differ in more than their rows: in an input without the batch's axis, in a size "
                f"that the outputs or updates read, or in the seed. {PER_SHARD_HINT}"
            )
        rounds = {(int(number), int(length)) for number, length, _ in rows if number != IDLE}
        if len(rounds) > 1:
            raise GraphcError(
                "the ranks' reductions over the batch do not line up: feed them shards that differ only in their "
                f"number of rows. {PER_SHARD_HINT}"
            )
        self._active = table[:, 0] != IDLE
        return rounds.pop() if rounds else (IDLE, 0)

    def follow(self) -> bool:
        """Answer the other ranks up to the last barrier. False if none of them has rows either."""
        while (round := self.barrier(IDLE))[0] not in (IDLE, LAST):
            self._gather(np.zeros(round[1], np.uint8))
        return round[0] == LAST

    def all_reduce(self, label: str, combines: Sequence[str], arrays: Sequence[Array]) -> list[Array]:
        """A round in the middle of a call."""
        self.barrier(zlib.crc32(label.encode()), sum(array.nbytes for array in arrays))
        with np.errstate(all="ignore"):
            return self.combine(combines, arrays)

    def combine(self, combines: Sequence[str], arrays: Sequence[Array]) -> list[Array]:
        """Each array, reduced over the ranks with rows. All reduce in the same order, so they get the same bits."""
        if not arrays:
            return []
        message = np.array([tuple(arrays)], _record(tuple((array.dtype, array.shape) for array in arrays)))
        table = self._gather(message)[self._active]
        return [_reduced(combine, table[name]) for combine, name in zip(combines, message.dtype.names or ())]

    def _gather(self, message: Array) -> Array:
        table = np.empty(self._world.size * len(message), message.dtype)
        if message.nbytes:
            self._world.comm.Allgather(message.view(np.uint8), table.view(np.uint8))
        self.traffic += (self._world.size - 1) * message.nbytes
        return table


@functools.lru_cache
def _record(fields: tuple[tuple[DType, tuple[int, ...]], ...]) -> np.dtype[Any]:
    return np.dtype([("", *field) for field in fields])


def _reduced(combine: str, parts: Array) -> Array:
    wide = FLOAT64 if parts.dtype.kind == "f" else parts.dtype
    return np.asarray(getattr(np, combine).reduce(parts, 0, wide), parts.dtype)
