"""`python -m benchmarks [WORKLOAD...]`"""

import sys
from collections.abc import Collection, Sequence
from typing import Annotated

import typer

from benchmarks import report, suite
from benchmarks.corners import CORNERS
from benchmarks.workloads import SUITE, WORKLOADS
from graphc.cli.bench.command import Rounds, Threads
from graphc.cli.bench.harness import Settings
from graphc.cli.bench.process import count_cores
from graphc.errors import GraphcError

DEFAULT_ENGINES = ",".join(name for name in suite.ENGINES if name != "torch-compile")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _known(names: Sequence[str], choices: Collection[str], what: str) -> list[str]:
    for name in names:
        if name not in choices:
            raise typer.BadParameter(f"there is no {what} {name!r}: choose from {', '.join(choices)}")
    return list(dict.fromkeys(names))


@app.command(epilog=f"Workloads: {', '.join(WORKLOADS)}.")
def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="The main suite, unless named.")] = None,
    corners: Annotated[bool, typer.Option("--corners", help="The corners in place of the main suite.")] = False,
    engines: Annotated[str, typer.Option(help="Separated by commas.")] = DEFAULT_ENGINES,
    torch_compile: Annotated[bool, typer.Option("--torch-compile", help="Add torch.compile: slow to start.")] = False,
    backend: Annotated[str, typer.Option(help="graphc's backend.")] = "numba",
    rounds: Rounds = Settings.rounds,
    threads: Threads = None,
) -> None:
    """Time graphc beside the fastest form of PyTorch, JAX and ONNX Runtime, and print Markdown tables."""
    chosen = _known(workloads or list(CORNERS if corners else SUITE), WORKLOADS, "workload")
    names = _known(engines.split(",") + ["torch-compile"] * torch_compile, suite.ENGINES, "engine")
    settings = Settings(rounds, threads=threads, drop_slow_rivals=suite.OURS in names)
    outcomes = []
    for workload in chosen:
        try:
            outcomes.append(suite.run(workload, names, backend, settings))
            print(report.progress(outcomes[-1]), file=sys.stderr)
        except GraphcError as error:  # the other workloads are still worth having
            print(f"error: {workload}: {error}", file=sys.stderr)
    if outcomes:
        print(report.document(outcomes, count_cores(threads)))
    raise typer.Exit(len(outcomes) < len(chosen))


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
