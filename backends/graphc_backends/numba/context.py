"""What belongs to one running call on the CPU: its workspace, status, failure records and arena."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary

import numpy as np

from graphc.graph.dtypes import Array
from graphc.primitives.elementwise import Failure
from graphc.runtime import memory
from graphc_backends.numba import opcodes
from graphc_backends.numba.pool import WORKSPACE_WORDS

Places = list[tuple[Array, int]]  # for each input or output, its room in the arena, and its register or 0

_RECORD_WORDS = 3  # the address of the status word, a value and a limit
_HUGE_BYTES = 4 << 20  # from this size on, ask for huge pages, as NumPy does
_restore_exception = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 3)(("PyErr_Restore", ctypes.pythonapi))


def record_positions(failures: Iterable[Failure]) -> dict[Failure, int]:
    """Where each failure's record is in a context's workspace."""
    return {failure: WORKSPACE_WORDS + _RECORD_WORDS * i for i, failure in enumerate(failures)}


def _pages(size: int) -> Array:
    """Bytes straight from the system, which gets them back when they are dropped. `malloc` might keep them."""
    pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    if size >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class Context:
    needed_at = 0

    def __init__(self, records: Mapping[Failure, int], size: int) -> None:
        self.records, self.size = records, size
        try:
            self.arena = _pages(size)
            self.words = _pages(8 * (WORKSPACE_WORDS + _RECORD_WORDS * len(records))).view(np.int64)
        except OSError:
            raise memory.too_large(size, "that much is not free") from None
        self.address, self.registers = self.words.ctypes.data, self.words.data
        self.call_words = self.words[opcodes.CALL_WORDS :]
        self.words[opcodes.ARENA], self.words[opcodes.CALLER] = self.arena.ctypes.data, self.address
        self.words[opcodes.CALL_WORDS_ARRAY] = id(self.call_words)
        self.words[WORKSPACE_WORDS::_RECORD_WORDS] = self.address + 8 * opcodes.STATUS
        self.places: WeakKeyDictionary[object, tuple[Places, Places]] = WeakKeyDictionary()  # for each binding

    def raise_failure(self, status: int) -> None:
        """Raise what Python raised during the call, or else the error for the check that `status` points to."""
        if status == opcodes.RAISED:
            _restore_exception(*self.words[opcodes.EXCEPTION :][:3].tolist())  # ctypes raises it
        position = (status - self.address) // 8
        failure = next(each for each in self.records if self.records[each] == position)
        raise failure.exception(*self.words[position + 1 : position + _RECORD_WORDS])
