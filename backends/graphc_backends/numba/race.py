"""Whether threads pay for a short step depends on how far apart the cores are, and on what else is running."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from graphc.runtime.backend import Run

_TRIAL_CALLS = 6
_SETTLING_CALLS = 2  # data has to move between caches after a change of plan
_LEAST_REST = 100


class Race:
    """Runs the faster of two plans that give the same bits, and now and then times them again."""

    def __init__(self, first: Run, make_second: Callable[[], Run]) -> None:
        self.plans, self.make_second = [first], make_second
        self.left = 3 * _TRIAL_CALLS
        self.seconds = [0.0, 0.0]

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        self.left -= 1
        if self.left >= 2 * _TRIAL_CALLS:
            return self.plans[0](arrays)
        if len(self.plans) == 1:
            self.plans.append(self.make_second())
        turn, start = int(self.left < _TRIAL_CALLS), time.perf_counter()
        results = self.plans[turn](arrays)
        if self.left % _TRIAL_CALLS < _TRIAL_CALLS - _SETTLING_CALLS:
            self.seconds[turn] += time.perf_counter() - start
        if self.left <= 0:
            self._decide()
        return results

    def _decide(self) -> None:
        if self.seconds[1] < self.seconds[0]:
            self.plans.reverse()
        loss = max(self.seconds) / max(min(self.seconds), 1e-9) - 1
        self.left = _LEAST_REST + int(100 * _TRIAL_CALLS * min(loss, 1))  # trials cost about 1%
        self.seconds = [0.0, 0.0]
