"""The backends side by side, on the training step of a character-level LSTM."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

import graphc as gx
from graphc.cli.bench import harness, table
from graphc.cli.bench.harness import Result, Settings
from graphc.cli.bench.process import Engine
from graphc.cli.bench.worker import Job, Step
from graphc.errors import GraphcError
from graphc.runtime.backend import find

CLASSES, EMBED, BATCHES = 65, 64, 48
FULL_PRECISION = "float32"
REDUCED_TOLERANCE = 1e-2  # bfloat16 keeps 8 bits of each factor

Measurements = dict[int, dict[str, Result]]  # by hidden size, in rising order, and then by engine


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    batch: int
    length: int


def job(shape: Shape, backend: str, precision: str, threads: int | None) -> Job:
    find(backend)  # imported now, so that it does not count as compile time
    text = np.random.default_rng(0).integers(CLASSES, size=(BATCHES, shape.length + 1, shape.batch), dtype=np.int32)
    batches = [(window[:-1], window[1:]) for window in text]

    def build() -> Step:
        gx.seed(0)
        tokens, targets = (gx.input(name, ("time", "batch"), "int32") for name in ("tokens", "targets"))
        xs = gx.nn.Embedding(CLASSES, EMBED)(tokens)
        for width in [EMBED] + [shape.hidden] * (shape.layers - 1):
            cell = gx.nn.LSTMCell(width, shape.hidden)
            _, xs = gx.scan(cell, cell.initial(tokens.shape[1]), xs)
        loss = gx.losses.cross_entropy(gx.nn.Linear(shape.hidden, CLASSES)(xs), targets)
        updates = gx.optim.Adam(2e-3, clip_norm=5.0).minimize(loss)
        step = gx.compile([tokens, targets], loss, updates, backend, threads, precision)
        return lambda index: step(*batches[index % BATCHES])

    return Job(build)


def precisions(backends: Sequence[str], wanted: str) -> dict[str, str]:
    """What each backend runs in: `wanted` if it offers that, so that it can be set against float32 on the others."""
    offered = {backend: find(backend).precisions for backend in backends}
    if not any(wanted in each for each in offered.values()):
        offers = "; ".join(f"{backend} offers {', '.join(each)}" for backend, each in offered.items())
        raise GraphcError(f"no backend here has the precision {wanted!r}: {offers}")
    return {backend: wanted if wanted in each else FULL_PRECISION for backend, each in offered.items()}


def devices(backends: Iterable[str]) -> list[str]:
    """An executor that does not run on the CPU may name its hardware with a static `device_name`."""
    return [name() for backend in backends if (name := getattr(find(backend), "device_name", None))]


def label(backend: str, precision: str) -> str:
    return backend if precision == FULL_PRECISION else f"{backend} ({precision})"


def measure(shape: Shape, backends: dict[str, str], settings: Settings) -> dict[str, Result]:
    """`backends` maps each name to its precision."""
    engines = []
    for backend, precision in backends.items():
        options = {"shape": shape, "backend": backend, "precision": precision, "threads": settings.threads}
        engines.append(Engine(label(backend, precision), f"{__name__}:job", options, caches=True))
    if set(backends.values()) != {FULL_PRECISION}:
        settings = replace(settings, tolerance=REDUCED_TOLERANCE)
    return harness.compare(engines, settings)


def rows(measurements: Measurements, baseline: str, characters: int) -> list[dict[str, str]]:
    return [
        {
            "hidden": str(hidden),
            "backend": name,
            "ms a step": table.number(1e3 * result.seconds),
            "characters/s": table.number(characters / result.seconds),
            f"speed over {baseline}": "" if name == baseline else table.ratio(harness.speedup(result, each[baseline])),
            "cold compile s": table.seconds(result.cold),
            "warm compile s": table.seconds(result.warm),
            "peak MB": table.megabytes(result.memory),
        }
        for hidden, each in measurements.items()
        for name, result in each.items()
    ]


def crossover(measurements: Measurements, name: str, baseline: str) -> str:
    """A sentence on the size from which `name` is the faster, at that size and at every larger one."""
    wins = {hidden: harness.speedup(each[name], each[baseline]).median > 1 for hidden, each in measurements.items()}
    won = [str(hidden) for hidden in wins if wins[hidden]]
    if not won:
        return f"{name} does not beat {baseline} at any of these sizes."
    if not wins[max(wins)]:
        return f"{name} beats {baseline} only at hidden size {', '.join(won)}."
    start = min(hidden for hidden in wins if all(wins[larger] for larger in wins if larger >= hidden))
    return f"{name} beats {baseline} from hidden size {start} on."
