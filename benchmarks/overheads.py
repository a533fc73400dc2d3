"""`python -m benchmarks.overheads`: how much of the bare step's speed the command and `gx.fit` keep.

Each is run for a few steps and for many. The difference leaves out what is paid once, such as compiling.
"""

import io
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import graphc as gx
from benchmarks.engines.with_graphc import GraphcLayers, adam, compiled
from benchmarks.workloads import WORKLOADS
from graphc import cli
from graphc.cli.bench import harness, table
from graphc.cli.bench.command import Rounds, Threads

FEW = 5

Train = Callable[[int], object]  # takes a number of steps


def bare(workload: str, backend: str, threads: int | None) -> Train:
    step, _ = compiled(workload, backend=backend, threads=threads)
    batches = WORKLOADS[workload].data()[1]
    return lambda steps: [step(*batches[index % len(batches)]) for index in range(steps)]


def command(folder: Path, backend: str, threads: int | None) -> Train:
    """Its defaults are lstm-small's sizes, and the text has as many distinct characters."""
    text = folder / "text.txt"
    text.write_bytes(np.random.default_rng(0).integers(48, 48 + 65, 10**6, np.uint8).tobytes())
    arguments = ["charlm", "train", str(text), "--out", str(folder / "run"), "--overwrite", "--val-fraction", "0"]
    arguments += ["--backend", backend, *(["--threads", str(threads)] if threads else [])]

    def train(steps: int) -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            status = cli.main([*arguments, "--steps", str(steps)])
        if status:
            raise gx.GraphcError(errors.getvalue())

    return train


def fit(workload: str, backend: str, threads: int | None) -> Train:
    model = WORKLOADS[workload]
    weights, batches = model.data()
    data, rows = tuple(map(np.concatenate, zip(*batches))), len(batches[0][0])

    def train(steps: int) -> None:
        loss = model.forward(GraphcLayers(model.dtype), weights)
        with redirect_stderr(io.StringIO()):
            gx.fit(loss, data, adam(), steps=steps, batch_size=rows, backend=backend, threads=threads)

    return train


def _seconds(train: Train, steps: int) -> float:
    began = time.perf_counter()
    train(steps)
    return time.perf_counter() - began


def compare(name: str, wrapped: Train, step: Train, rounds: int, seconds: float) -> dict[str, str]:
    wrapped(FEW), step(FEW)  # compile now
    steps = math.ceil(seconds * FEW / _seconds(step, FEW))
    ours, alone = harness.Result([], 0), harness.Result([], 0)
    for _ in range(rounds):
        ours.bursts.append((_seconds(wrapped, FEW + steps) - _seconds(wrapped, FEW)) / steps)
        alone.bursts.append(_seconds(step, steps) / steps)
    return {
        "through": name,
        "ms a step": table.number(1e3 * ours.seconds),
        "bare ms": table.number(1e3 * alone.seconds),
        "speed kept": table.ratio(harness.speedup(ours, alone)),
    }


def main(
    backend: str = "numba",
    rounds: Rounds = 5,
    threads: Threads = None,
    seconds: Annotated[float, typer.Option(min=0.01, help="Of steps, in each round.")] = 2.0,
) -> None:
    """Time `graphc charlm train` and `gx.fit` beside the compiled step that they wrap."""
    with tempfile.TemporaryDirectory() as folder:
        cases = [
            ("graphc charlm train", "lstm-small", command(Path(folder), backend, threads)),
            ("gx.fit", "mlp", fit("mlp", backend, threads)),
        ]
        rows = [
            compare(f"{name} ({workload})", wrapped, bare(workload, backend, threads), rounds, seconds)
            for name, workload, wrapped in cases
        ]
    print(table.markdown(rows))


if __name__ == "__main__":
    typer.run(main)
