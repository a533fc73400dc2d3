"""`graphc bench`"""

import signal
import sys
from importlib import util
from pathlib import Path
from typing import Annotated

import typer

from graphc import charlm, interruption
from graphc.charlm import footprint
from graphc.cli.bench import backends as sides
from graphc.cli.bench import plot as plotting
from graphc.cli.bench import table
from graphc.cli.bench.harness import Settings
from graphc.cli.bench.process import count_cores
from graphc.errors import GraphcError

BASELINE = "numba"

Rounds = Annotated[int, typer.Option(min=1, max=10_000, help="How many bursts each engine runs.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Limit every engine to this many cores.")]


def _sizes(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 20 and int(part) > 0 for part in parts):
        raise GraphcError(f"--hidden takes positive whole numbers with commas between them, but got {text!r}")
    return sorted(set(map(int, parts)))


def _installed_backends() -> list[str]:
    return ["numpy", BASELINE, *(["cupy"] if util.find_spec("cupy") else [])]


def bench(
    backends: Annotated[list[str] | None, typer.Argument(help="By default, all that are installed.")] = None,
    hidden: Annotated[str, typer.Option(help="The hidden sizes, separated by commas.")] = "32,64,128,256,512",
    layers: Annotated[int, typer.Option(min=1)] = 2,
    batch: Annotated[int, typer.Option(min=1)] = 50,
    length: Annotated[int, typer.Option(min=1)] = 50,
    precision: Annotated[str, typer.Option(help="For the backends that offer it; the rest use float32.")] = "float32",
    threads: Threads = None,
    rounds: Rounds = 5,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Also draw a chart, such as bench.png.")] = None,
) -> None:
    """Time the backends side by side on a character-level LSTM's training step."""
    sizes, chosen = _sizes(hidden), sides.precisions(backends or _installed_backends(), precision)
    largest = charlm.Settings(layers=layers, hidden=sizes[-1], embed=sides.EMBED, batch=batch, length=length)
    footprint.require_room_to_train(largest, sides.CLASSES, batch)
    if plot:
        plotting.check(plot)
    measurements = {}
    for size in sizes:
        print(f"timing hidden size {size}", file=sys.stderr)
        shape = sides.Shape(layers, size, batch, length)
        with interruption.handled(signal.default_int_handler):  # unwinding removes the processes and their caches
            measurements[size] = sides.measure(shape, chosen, Settings(rounds, threads=threads))
    names = {backend: sides.label(backend, each) for backend, each in chosen.items()}
    baseline = names.get(BASELINE) or next(iter(names.values()))
    hardware = " and ".join([table.machine(count_cores(threads)), *sides.devices(chosen)])
    title = f"{layers}-layer LSTM, batch {batch}, length {length}, on {hardware}"
    print(f"{title}.\n\n{table.markdown(sides.rows(measurements, baseline, batch * length))}\n")
    for name in names.values():
        if name != baseline:
            print(sides.crossover(measurements, name, baseline))
    if plot:
        plotting.save(plot, measurements, title)
