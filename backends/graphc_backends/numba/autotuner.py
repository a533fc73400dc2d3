"""Whether threads pay depends on how short a step is, how far apart the cores are, and what else is running."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from graphc.runtime.backend import Run

_SETTLING_CALLS = 2  # data has to move between caches after a change of plan
_TIMED_CALLS = 6  # in a lap
_LEAST_LAPS = 15  # between two tries of the slower plan
_BACKING_OFF = 30.0
_FEW_CORES = 1.6
_SHARED, _ALONE = 0, 1


class ThreadAutotuner:
    """Runs the faster of a shared plan and a one-thread plan, which give the same bits.

    The other plan is tried when the present one falls behind it, and also now and then. For a step that is not
    `short`, one thread is only worth trying while the process gets few cores.
    """

    def __init__(self, shared: Run, make_alone: Callable[[], Run], short: bool) -> None:
        self.plans, self.make_alone, self.short = [shared], make_alone, short
        self.current = _SHARED
        self.rival = 0.0  # the other plan's time for a lap
        self.patience = math.inf  # the most laps until it is tried again
        self.calls, self.laps = -_SETTLING_CALLS, 0
        self.seconds = self.core_seconds = 0.0

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        if self.current == len(self.plans):
            self.plans.append(self.make_alone())
        start, core_start = time.perf_counter(), 0 if self.short else time.process_time()
        results = self.plans[self.current](arrays)
        self.calls += 1
        if self.calls > 0:
            self.seconds += time.perf_counter() - start
            self.core_seconds += 0 if self.short else time.process_time() - core_start
        if self.calls >= _TIMED_CALLS:
            self._end_lap()
        return results

    def _end_lap(self) -> None:
        self.calls, self.laps = 0, self.laps + 1
        loss = min(self.rival / max(self.seconds, 1e-9) - 1, 1)
        if loss < 0:  # one interruption can spoil a lap, so a plan that had been winning soon gets another
            self.patience = _BACKING_OFF * self.patience if self.laps == 1 else 1
        due = loss < 0 or self.laps > min(self.patience, _LEAST_LAPS + 130 * loss)  # so tries cost about 1%
        if due and (self.current == _ALONE or self.core_seconds < _FEW_CORES * self.seconds):
            self.current, self.rival = 1 - self.current, self.seconds
            self.calls, self.laps = -_SETTLING_CALLS, 0
        self.seconds = self.core_seconds = 0.0
