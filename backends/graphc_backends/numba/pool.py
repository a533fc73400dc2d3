"""The process's worker threads. They run only native code, and are made anew in a forked child."""

import ctypes
import functools
import os
import threading
import time
from importlib import util
from pathlib import Path

from graphc.graph.dtypes import INT64
from graphc.graph.variable import aligned_empty
from graphc.runtime import cores
from graphc_backends.numba import opcodes
from graphc_backends.numba.native import Library
from graphc_kernels.cpu.products import SCRATCH_BYTES

WORKSPACE_WORDS = opcodes.SCRATCH + SCRATCH_BYTES // 8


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
    """It serves all functions, one phase at a time. `threads` counts its workers and a caller."""

    def __init__(self) -> None:
        self.words = aligned_empty((opcodes.FIRST_THREAD + opcodes.MAX_THREADS * opcodes.THREAD_WORDS,), INT64)
        self.words[:] = 0
        for place, name in enumerate(opcodes.C_FUNCTIONS):
            self.words[place] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        self.words[opcodes.MAIN_THREAD] = ctypes.c_int64(threading.main_thread().ident or 0).value
        self.words[opcodes.CLOCK_ID] = time.CLOCK_MONOTONIC
        self.words[opcodes.FIRST_THREAD + opcodes.LOCK] = _held_lock()
        self.address: int = self.words.ctypes.data
        self.enter = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(_scheduler().address("enter"))
        self.threads = 1
        self._growing = threading.RLock()
        _keep_for_ever(self)

    def grow(self, threads: int) -> None:
        """Start workers. A phase does not need them all: the others take a missing one's tasks."""
        with self._growing:
            while (thread := self.threads) < threads:
                self.threads += 1
                workspace = aligned_empty((WORKSPACE_WORDS,), INT64)
                workspace[[opcodes.POOL, opcodes.ENTRY_PLAN, opcodes.THREAD]] = self.address, 0, thread
                _keep_for_ever(workspace)
                self.words[opcodes.FIRST_THREAD + thread * opcodes.THREAD_WORDS + opcodes.LOCK] = _held_lock()
                arguments = [workspace.ctypes.data]
                threading.Thread(target=self.enter, args=arguments, name=f"graphc-worker-{thread}", daemon=True).start()


@functools.cache
def shared_pool() -> Pool:
    return Pool()


os.register_at_fork(after_in_child=shared_pool.cache_clear)
