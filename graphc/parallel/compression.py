"""The forms in which a flat buffer travels, and how each is summed over the ranks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from graphc.graph.dtypes import Array

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

NAMES = ("bfloat16", "top-k")


class Exact:
    """Sends `buffer` as it is. A subclass packs it into a smaller `message`."""

    def __init__(self, buffer: Array) -> None:
        self.buffer = self.message = buffer

    def encode(self) -> None:
        """Pack the buffer into the message."""

    def decode(self) -> None:
        """Unpack the message into the buffer."""

    def add_up(self, comm: Comm) -> None:
        """Replace the buffer by its sum over the ranks, the same on each."""
        from mpi4py import MPI

        comm.Allreduce(MPI.IN_PLACE, self.buffer)

    def traffic(self, ranks: int) -> int:
        """The bytes that a rank sends in `add_up`: one reduce-scatter and one all-gather."""
        return 2 * (ranks - 1) * self.message.nbytes // ranks


class BFloat16(Exact):
    """MPI has no portable sum of this type. So each rank adds up one part in full precision, and hands it round."""

    def __init__(self, buffer: Array, ranks: int) -> None:
        from ml_dtypes import bfloat16

        self.buffer = buffer
        self.message = np.zeros((ranks, math.ceil(buffer.size / ranks)), np.uint16)
        self._rounded = self.message.reshape(-1).view(bfloat16)[: buffer.size]
        self._received = np.empty_like(self.message)

    def encode(self) -> None:
        self._rounded[:] = self.buffer

    def decode(self) -> None:
        self.buffer[:] = self._rounded

    def add_up(self, comm: Comm) -> None:
        self.encode()
        comm.Alltoall(self.message, self._received)
        total = self._received.view(self._rounded.dtype).astype(self.buffer.dtype).sum(0)
        comm.Allgather(total.astype(self._rounded.dtype).view(np.uint16), self.message)
        self.decode()


class TopK(Exact):
    """Sends the largest entries. The rest is added to the next buffer (error feedback), so nothing is lost."""

    def __init__(self, buffer: Array, density: float) -> None:
        self.buffer = buffer
        entry = np.dtype([("index", np.min_scalar_type(buffer.size)), ("value", buffer.dtype)])
        self._entries = np.zeros(math.ceil(density * buffer.size), entry)
        self.message = self._entries.view(np.uint8)
        self._residual, self._residual_before = np.zeros_like(buffer), np.zeros_like(buffer)

    def encode(self) -> None:
        self._residual, self._residual_before = (
            np.add(self.buffer, self._residual, out=self._residual_before),
            self._residual,
        )
        count = len(self._entries)
        largest = np.argpartition(np.abs(self._residual), -count)[-count:]  # NaN counts as largest, so it is sent
        self._entries["index"], self._entries["value"] = largest, self._residual[largest]
        self._residual[largest] = 0
        self._forget_unless_finite(self._entries)

    def _forget_unless_finite(self, entries: Array) -> None:
        """Restore the residual if the step will be skipped, or its NaN would spoil every later one."""
        if not np.isfinite(entries["value"]).all():
            self._residual[:] = self._residual_before

    def decode(self) -> None:
        self._scatter(self._entries)

    def _scatter(self, entries: Array) -> None:
        self.buffer[:] = 0
        np.add.at(self.buffer, entries["index"].astype(np.intp), entries["value"].copy())

    def add_up(self, comm: Comm) -> None:
        self.encode()
        everyones = np.empty(comm.size * len(self._entries), self._entries.dtype)
        comm.Allgather(self.message, everyones.view(np.uint8))
        self._forget_unless_finite(everyones)
        self._scatter(everyones)

    def traffic(self, ranks: int) -> int:
        return (ranks - 1) * self.message.nbytes


def codec(buffer: Array, name: str | None, density: float, ranks: int) -> Exact:
    if name is None:
        return Exact(buffer)
    return BFloat16(buffer, ranks) if name == "bfloat16" else TopK(buffer, density)
