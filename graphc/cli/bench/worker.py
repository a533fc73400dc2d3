"""The process that runs one engine. It answers the harness's requests, one at a time."""

import contextlib
import math
import os
import pickle
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphc.errors import GraphcError
from graphc.graph.dtypes import Array

# Runs one step on the batch of the given number, and returns its loss or output. `np.asarray` must wait for it.
Step = Callable[[int], Any]


@dataclass(frozen=True)
class Job:
    """An engine whose imports are done and whose data is made. All that `build` does counts as compiling."""

    build: Callable[[], Step]
    period: int = 1  # batches repeat their shapes after this many steps


class Runner:
    """The requests that a process answers, in the order in which they come."""

    def load(self, factory: str, options: dict[str, Any]) -> int:
        job: Job = pkgutil.resolve_name(factory)(**options)
        self._job, self._calls = job, 0
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak that importing and making data reached
        self._imports = _memory("VmRSS")
        return job.period

    def start(self) -> tuple[float, list[Array]]:
        """Build, and run a batch of each shape. Returns the seconds that this took, and the outputs."""
        began = time.perf_counter()
        self._step = self._job.build()
        outputs = [np.array(np.asarray(self._step(index))) for index in range(self._job.period)]
        return time.perf_counter() - began, outputs

    def repeat_first(self, count: int) -> list[Array]:
        """Outputs on a batch that has been trained on already: those are what a wrong gradient changes most."""
        began = time.perf_counter()
        outputs = [np.array(np.asarray(self._step(0))) for _ in range(count)]
        self._pace = (time.perf_counter() - began) / count
        return outputs

    def burst(self, seconds: float) -> float:
        """Run for about `seconds`, in whole periods, and return the seconds that a step took."""
        period = self._job.period
        periods = math.ceil(seconds / (self._pace * period))
        if periods > 2:
            self._run(period * math.ceil(periods / 8))  # wakes the threads and refills the caches
        self._pace = self._run(period * periods)
        return self._pace

    def peak_memory(self) -> int | None:
        peak = _memory("VmHWM")
        return None if peak is None or self._imports is None else peak - self._imports

    def _run(self, count: int) -> float:
        step, first = self._step, self._calls
        self._calls += count
        began = time.perf_counter()
        for index in range(first, first + count):
            output = step(index)
        np.asarray(output)
        return (time.perf_counter() - began) / count


def _memory(field: str) -> int | None:
    """A line of Linux's account of this process, in bytes. `getrusage` would include the parent's peak."""
    if sys.platform != "linux":
        return None
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _wait_for_idle_threads(interval: float = 0.02, limit: float = 1.0) -> None:
    """Wait until this process's thread pools stop spinning, or they would slow the engine that is timed next."""
    for _ in range(round(limit / interval)):
        used = time.process_time()
        time.sleep(interval)
        if time.process_time() - used < interval / 10:
            return


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an engine prints must not end up among the replies
    runner = Runner()
    reply: tuple[str | None, Any]  # what went wrong, or the value
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = None, getattr(runner, method)(*arguments)
        except (GraphcError, ImportError, MemoryError) as error:
            reply = str(error), None
        except Exception:
            reply = traceback.format_exc(), None
        _wait_for_idle_threads()
        pickle.dump(reply, replies)
        replies.flush()
