"""Whether threads pay depends on how short a step is, how far apart the cores are, and what else is running."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from graphc.runtime.backend import Run

_WARM_UP_CALLS = 2  # data has to move between caches after a change of plan
_WINDOW_CALLS = 6  # timed together
_LEAST_WINDOWS = 15  # between two tries of the slower plan
_WINDOWS_PER_LOSS = 130  # more of them, for each time the slower plan is as slow again, so that tries cost about 1%
_BACKOFF = 30.0
_FEW_CORES = 1.6
_SHARED, _ALONE = 0, 1


class ThreadAutotuner:
    """Runs the faster of a shared plan and a one-thread plan, which give the same bits.

    The other plan is tried when the present one falls behind it, and also now and then. For a step that is not
    `short`, one thread is only worth trying while the process gets few cores. Calls that overlap may spoil a
    measurement, but nothing else.
    """

    def __init__(self, shared: Run, make_alone: Callable[[], Run], short: bool) -> None:
        self.plans, self.make_alone, self.short = {_SHARED: shared}, make_alone, short
        self.current = _SHARED
        self.other_seconds = 0.0  # for the other plan's last window
        self.patience = math.inf  # the most windows until it is tried again
        self.calls, self.windows = -_WARM_UP_CALLS, 0
        self.seconds = self.core_seconds = 0.0

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        plan = self.plans.get(self.current) or self.plans.setdefault(_ALONE, self.make_alone())
        start, core_start = time.perf_counter(), 0 if self.short else time.process_time()
        results = plan(arrays)
        self.calls += 1
        if self.calls > 0:
            self.seconds += time.perf_counter() - start
            self.core_seconds += 0 if self.short else time.process_time() - core_start
        if self.calls >= _WINDOW_CALLS:
            self._end_window()
        return results

    def _end_window(self) -> None:
        self.calls, self.windows = 0, self.windows + 1
        loss = min(self.other_seconds / max(self.seconds, 1e-9) - 1, 1)  # what the other plan would add, as a share
        if loss < 0:  # one interruption can spoil a window, so a plan that had been winning is soon tried again
            self.patience = _BACKOFF * self.patience if self.windows == 1 else 1
        due = loss < 0 or self.windows > min(self.patience, _LEAST_WINDOWS + _WINDOWS_PER_LOSS * loss)
        if due and (self.current == _ALONE or self.core_seconds < _FEW_CORES * self.seconds):
            self.current, self.other_seconds = 1 - self.current, self.seconds
            self.calls, self.windows = -_WARM_UP_CALLS, 0
        self.seconds = self.core_seconds = 0.0
