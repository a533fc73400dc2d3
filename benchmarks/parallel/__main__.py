"""`python -m benchmarks.parallel scaling | straggler | losses FILE`"""

import json
import sys
import tempfile
from importlib import util
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.parallel import prediction
from benchmarks.parallel.launch import mpiexec
from benchmarks.parallel.variants import ALONE, DDP, EVERY, VARIANTS, model_of
from graphc.charlm import metrics, run
from graphc.cli.bench import table
from graphc.cli.bench.command import Rounds
from graphc.cli.bench.harness import Result, speedup
from graphc.errors import GraphcError
from graphc.graph import tree
from graphc.runtime import cores

RANKS = "benchmarks.parallel.ranks"
Workload = Annotated[str, typer.Option(help="One of the suite's language models.")]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _results(race: dict[str, Any]) -> dict[str, Result]:
    return {name: Result([], 0, bursts=bursts) for name, bursts in race["bursts"].items()}


def _speeds(batch: str, race: dict[str, Any]) -> list[dict[str, str]]:
    results = _results(race)
    return [
        {"batch": batch, "mode": name, "ms a step": table.number(1e3 * result.seconds)}
        | {f"over {other}": table.ratio(speedup(result, results[other])) for other in (ALONE, DDP) if other in results}
        | ({"kB sent a rank": table.number(race["sent"][name] / 1e3)} if name in race["sent"] else {})
        for name, result in results.items()
    ]


@app.command()
def scaling(
    workload: Workload = "lstm-small", rounds: Rounds = 9, ddp: bool = util.find_spec("torch") is not None
) -> None:
    """Time two one-thread ranks beside one process and PyTorch's DDP, and predict the speed of more."""
    model = model_of(workload)
    with tempfile.TemporaryDirectory() as folder:
        races = json.loads(mpiexec(2, RANKS, "scaling", workload, rounds, folder, "--ddp" if ddp else "--no-ddp"))
    print(f"{workload}, 2 ranks of one thread, on {table.machine(cores.count())}\n")
    print(table.markdown([row for batch, race in races.items() for row in _speeds(batch, race)]))
    divided, each = map(_results, races.values())
    gradient = np.zeros(sum(array.size for array in tree.leaves(model.data()[0])), model.dtype)
    print(f"\nA prediction: throughput over one process's, with a batch of {model.rows} for each rank\n")
    seconds = {name: each[name].seconds for name in VARIANTS}
    print(table.markdown(prediction.rows(divided[ALONE].seconds, seconds, gradient)))


@app.command()
def straggler(
    workload: Workload = "lstm-small",
    steps: Annotated[int, typer.Option(min=1)] = 150,
    delay: Annotated[float, typer.Option(min=0, help="Milliseconds that the slowed worker sleeps in a step.")] = 25,
) -> None:
    """Time two workers in each mode, with and without one of them slowed."""
    batch, rows = model_of(workload).rows, []
    for mode, ranks in (("sync", 2), ("async", 3)):
        even, slowed = json.loads(mpiexec(ranks, RANKS, "straggler", workload, mode, steps, delay / 1e3))
        speeds = {"sequences a second": even, f"with one worker {delay:g} ms slower": slowed}
        rows.append({"mode": mode, "ranks": str(ranks)} | {k: table.number(batch / v) for k, v in speeds.items()})
    print(table.markdown(rows))


@app.command()
def losses(file: Path, epochs: Annotated[int, typer.Option(min=1)] = 2) -> None:
    """Train the default char-LM on a text with two workers in each mode, and compare the validation losses."""
    modes = [(2, "sync"), (2, "sync --compress bfloat16"), (2, "sync --compress top-k")]
    modes += [(2, f"sync --exchange-every {EVERY}"), (3, "async"), (3, "async --compress top-k")]
    lasts = [_train(ranks, file, epochs, mode) for ranks, mode in modes]
    rows = [
        {
            "--parallel": mode,
            "ranks": str(ranks),
            "validation loss": f"{last['val_loss']:.4f}",
            "less sync's": f"{last['val_loss'] - lasts[0]['val_loss']:+.4f}",
            "MB sent in all": table.megabytes(last["bytes_sent"]),
        }
        for (ranks, mode), last in zip(modes, lasts)
    ]
    print(table.markdown(rows))


def _train(ranks: int, file: Path, epochs: int, mode: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["--out", folder, "--epochs", epochs, "--threads", 1, "--parallel", *mode.split()]
        mpiexec(ranks, "graphc", "charlm", "train", file, *arguments)
        *_, last = metrics.read(Path(folder) / run.METRICS)
    return last


if __name__ == "__main__":
    try:
        app(prog_name="python -m benchmarks.parallel")
    except GraphcError as error:
        sys.exit(f"error: {error}")
