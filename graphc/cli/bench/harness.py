"""Compare engines on one workload: check that they agree, then time them in turn.

A shared machine's speed drifts from minute to minute. So engines run in short bursts, one after another, and a ratio
is only ever taken between bursts of the same round.
"""

import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from graphc.cli.bench.process import Engine, Process
from graphc.errors import GraphcError
from graphc.graph.dtypes import Array

REPEATS = 2  # further steps on the first batch whose outputs are compared
HEATS = 2  # rounds that every engine runs before slow ones are dropped
OUTPACED = 1.3  # a rival that is this much slower than another in every heat cannot be the fastest


@dataclass(frozen=True)
class Settings:
    rounds: int = 7
    burst: float = 0.15  # seconds
    threads: int | None = None
    tolerance: float = 1e-4  # on the outputs, relative to the largest of them
    drop_slow_rivals: bool = False  # saves time where only the first engine and the fastest of the others matter


@dataclass
class Result:
    """What one engine did. Compile times run from declaring the model to its first outputs, less the steps' time."""

    outputs: list[Array]
    cold: float
    warm: float | None = None
    memory: int | None = None  # bytes at the peak, compiling included, above the imports and the data
    warm_memory: int | None = None
    newcomer: "Result | None" = None  # a start with only what every model shares in the cache
    bursts: list[float] = field(default_factory=list)  # seconds a step, in each round

    @property
    def seconds(self) -> float:
        return statistics.median(self.bursts)


@dataclass(frozen=True)
class Ratio:
    median: float
    low: float
    high: float


def speedup(result: Result, over: Result) -> Ratio:
    """How many times as fast `result` was as `over`, round by round."""
    ratios = [theirs / ours for ours, theirs in zip(result.bursts, over.bursts)]
    return Ratio(statistics.median(ratios), min(ratios), max(ratios))


def compare(engines: Sequence[Engine], settings: Settings) -> dict[str, Result]:
    """Results by engine name. Raises if an engine fails, or if its outputs are not the first engine's."""
    with ExitStack() as stack:
        caches = {each.name: stack.enter_context(tempfile.TemporaryDirectory(prefix="graphc-")) for each in engines}

        def launch(engine: Engine) -> Process:
            return stack.enter_context(Process(engine, caches[engine.name], settings.threads))

        processes = [launch(engine) for engine in engines]
        restarts = [launch(engine) for engine in engines if engine.caches]
        period = max(process.receive() for process in processes + restarts)  # nothing is timed while any imports
        results = {process.name: _start(process) for process in processes}
        for name, result in results.items():
            _check(name, result.outputs, engines[0].name, results[engines[0].name].outputs, settings.tolerance)
        for process in restarts:
            result = results[process.name]
            result.warm, outputs = process.call("start")
            result.warm_memory = process.call("peak_memory")
            _check(f"{process.name} from its cache", outputs, process.name, result.outputs, settings.tolerance)
        _race(processes, results, settings)
        for process in processes:
            _finish(results[process.name], process, period)
        for engine in engines:
            result = results[engine.name]
            result.newcomer = _as_new_model(engine, Path(caches[engine.name]), period * result.seconds, settings)
    return results


def _start(process: Process) -> Result:
    seconds, outputs = process.call("start")
    return Result(outputs + process.call("repeat_first", REPEATS), seconds)


def _as_new_model(engine: Engine, cache: Path, running: float, settings: Settings) -> Result | None:
    shared = set(cache.glob("shared-*"))
    if not shared:
        return None
    for entry in set(cache.iterdir()) - shared:
        entry.unlink()
    with Process(engine, str(cache), settings.threads) as process:
        process.receive()
        result = _start(process)
        return Result(result.outputs, max(result.cold - running, 0), memory=process.call("peak_memory"))


def _check(name: str, outputs: list[Array], other: str, expected: list[Array], tolerance: float) -> None:
    for step, (ours, theirs) in enumerate(zip(outputs, expected), 1):
        if not np.isfinite(ours).all():
            raise GraphcError(f"{name} gives a result that is not finite at step {step}")
        if ours.shape != theirs.shape or np.abs(ours - theirs).max() > tolerance * np.abs(theirs).max():
            with np.printoptions(threshold=8):
                raise GraphcError(f"{name} and {other} disagree at step {step}: {ours} against {theirs}")


def _race(processes: list[Process], results: dict[str, Result], settings: Settings) -> None:
    for number in range(settings.rounds):
        if number == HEATS and settings.drop_slow_rivals:
            first, *rivals = processes
            field = [results[rival.name] for rival in rivals]
            processes = [first, *(rival for rival in rivals if not outpaced(results[rival.name], field))]
        for process in processes[:: -1 if number % 2 else 1]:  # alternate the order, to cancel drift
            results[process.name].bursts.append(process.call("burst", settings.burst))


def outpaced(result: Result, rivals: Sequence[Result]) -> bool:
    return any(speedup(rival, result).low > OUTPACED for rival in rivals)


def _finish(result: Result, process: Process, period: int) -> None:
    running = period * result.seconds
    result.cold = max(result.cold - running, 0)
    result.warm = None if result.warm is None else max(result.warm - running, 0)
    result.memory = process.call("peak_memory")
