"""The process's worker threads. They run only native code, and are made anew in a forked child."""

import ctypes
import functools
import os
import threading
from importlib import util
from pathlib import Path

import numpy as np

from graphc.graph.dtypes import INT64, Array
from graphc.graph.variable import aligned_empty
from graphc.runtime import cores
from graphc_backends.numba import opcodes
from graphc_backends.numba.native import Library
from graphc_kernels.cpu.products import SCRATCH_BYTES


def thread_count(wanted: int | None) -> int:
    return min(wanted or opcodes.MAX_THREADS, cores.count(), opcodes.MAX_THREADS)


@functools.cache
def _scheduler() -> Library:
    def write() -> str:
        from graphc_backends.numba import scheduler  # importing Numba takes longer than a warm compile

        return scheduler.module()

    numba = util.find_spec("numba")
    version = Path(str(numba and numba.origin)).with_name("_version.py")
    sources = [Path(__file__).with_name(f"{name}.py") for name in ("scheduler", "intrinsics", "opcodes")]
    library = Library("".join(path.read_text() for path in [*sources, version]), write, shared=True)
    _keep_for_ever(library)
    return library


def _keep_for_ever(thing: object) -> None:
    """Workers may still be spinning while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _held_lock() -> int:
    """CPython's own locks are portable, and work without the GIL."""
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
    return lock


class Pool:
    """Calls take turns, under the variables' lock, so one pool serves all functions."""

    def __init__(self) -> None:
        self.words = aligned_empty((opcodes.FIRST_THREAD + opcodes.MAX_THREADS * opcodes.THREAD_WORDS,), INT64)
        self.words[:] = 0
        for place, name in (
            (opcodes.ACQUIRE, "PyThread_acquire_lock_timed"),
            (opcodes.RELEASE, "PyThread_release_lock"),
        ):
            self.words[place] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        self.address: int = self.words.ctypes.data
        self.enter = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(_scheduler().address("enter"))
        self.workspaces: list[Array] = []
        self.grow(1)
        self.registers = self.workspaces[0].data
        _keep_for_ever(self)

    def grow(self, threads: int) -> None:
        for thread in range(len(self.workspaces), threads):
            self.workspaces.append(aligned_empty((opcodes.SCRATCH + SCRATCH_BYTES // 8,), np.dtype(np.int64)))
            block = self.words[opcodes.FIRST_THREAD + thread * opcodes.THREAD_WORDS :]
            block[opcodes.LOCK], block[opcodes.WORKSPACE] = _held_lock(), self.workspaces[thread].ctypes.data
            if thread:
                name = f"graphc-worker-{thread}"
                threading.Thread(target=self.enter, args=(self.address, 0, thread), name=name, daemon=True).start()


@functools.cache
def shared_pool() -> Pool:
    return Pool()


os.register_at_fork(after_in_child=shared_pool.cache_clear)
