"""What the ranks of a timed job run. Rank 0 prints the measurements as JSON."""

import dataclasses
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import typer

import graphc as gx
from benchmarks.engines.with_graphc import GraphcLayers, adam
from benchmarks.models import CharLM
from benchmarks.parallel.variants import ALONE, DDP, EVERY, SYNC, VARIANTS, model_of
from graphc.errors import GraphcError
from graphc.parallel.world import world

Train = Callable[[int], Any]  # from the number of a batch to its loss

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _compiled(model: CharLM, compile: Callable[..., Any], **options: Any) -> tuple[Any, Train]:
    weights, batches = model.data()
    inputs = [gx.input(name, shape, "int32") for name, shape in model.inputs().items()]
    loss = model.forward(GraphcLayers(model.dtype), weights)(*inputs)
    step = compile(inputs, loss, adam().minimize(loss), threads=1, **options)
    return step, lambda index: step(*batches[index % len(batches)])


def _burst(train: Train | None, steps: int) -> float:
    """Seconds a step, for the slowest rank. A rank with nothing to do sleeps."""
    world().barrier("the start of a burst")
    began = time.perf_counter()
    for index in range(steps if train else 0):
        train(index)  # type: ignore[misc]
    return float(world().barrier("the end of a burst", time.perf_counter() - began).max()) / steps


def _require_agreement(trainers: dict[str, Train]) -> None:
    """Each loss after the first depends on the exchange and the update."""
    losses = {name: [float(train(index)) for index in range(3)] for name, train in trainers.items()}
    means = {name: np.mean(world().comm.allgather(values), 0) for name, values in losses.items()}
    if not all(np.allclose(values, means[ALONE], 2e-5) for values in means.values()):
        raise GraphcError(f"the losses disagree: {means}")


def _race(model: CharLM, rounds: int, steps: int, ddp: bool) -> dict[str, Any]:
    compiled = {name: _compiled(model, gx.parallel.compile, **options) for name, options in VARIANTS.items()}
    trainers = {ALONE: _compiled(model, gx.compile)[1]} | {name: train for name, (_, train) in compiled.items()}
    if ddp:
        from benchmarks.parallel import with_ddp

        trainers[DDP] = with_ddp.trainer(model, gx.parallel.share(model.rows))
    _require_agreement({name: train for name, train in trainers.items() if name in (ALONE, SYNC, DDP)})
    bursts: dict[str, list[float]] = {name: [] for name in trainers}
    for number in range(rounds + 1):  # the first warms up
        before = {name: step.bytes_sent for name, (step, _) in compiled.items()}
        for name in list(trainers)[:: -1 if number % 2 else 1]:
            bursts[name].append(_burst(None if name == ALONE and gx.parallel.rank() else trainers[name], steps))
    sent = {name: (step.bytes_sent - before[name]) / steps for name, (step, _) in compiled.items()}
    return {"bursts": {name: each[1:] for name, each in bursts.items()}, "sent": sent}


@app.command()
def scaling(workload: str, rounds: int, folder: Path, ddp: bool = True) -> None:
    """Time the workload's batch divided among the ranks, and then a batch of that size for each."""
    if ddp:
        from benchmarks.parallel import with_ddp

        with_ddp.join(gx.parallel.rank(), gx.parallel.size(), folder)
    model = model_of(workload)
    batches = (model.rows, model.rows * gx.parallel.size())
    results = {rows: _race(dataclasses.replace(model, rows=rows), rounds, 3 * EVERY, ddp) for rows in batches}
    if ddp:
        with_ddp.leave()
    if gx.parallel.rank() == 0:
        print(json.dumps(results))


@app.command()
def straggler(workload: str, mode: str, steps: int, delay: float) -> None:
    """Time a run in which no rank sleeps, and one in which the last sleeps `delay` seconds in each of its steps."""
    step, train = _compiled(model_of(workload), gx.parallel.compile, mode=mode)
    seconds = []
    for count, pause in ((5, 0), (steps, 0), (steps, delay)):
        began = time.perf_counter()
        for index in step.steps(count):
            if pause and gx.parallel.rank() == gx.parallel.size() - 1:
                time.sleep(pause)
            train(index)
        seconds.append((time.perf_counter() - began) / count)
    if gx.parallel.rank() == 0:
        print(json.dumps(seconds[1:]))


if __name__ == "__main__":
    app()
