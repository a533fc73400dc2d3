"""`python -m benchmarks.gpu`: the GPU tests, then graphc beside PyTorch and beside the CPU, within a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib import util
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from benchmarks.engines.with_graphc import compile_step
from benchmarks.layers import Tensor
from benchmarks.models import CharLM, Model
from benchmarks.workloads import WORKLOADS
from graphc.cli.bench import backends, harness, table
from graphc.cli.bench.harness import Result, Settings
from graphc.cli.bench.process import Engine, usable_cores
from graphc.cli.bench.worker import Job
from graphc.errors import GraphcError
from graphc_backends.cupy import discovery

OURS = "graphc"
MODELS = WORKLOADS | {"lstm-768": CharLM("lstm", layers=1, hidden=768, rows=16, steps=1024)}

# The most telling first, since the last may not get their turn.
RUNS = [
    ("lstm-small", "float32"),
    ("lstm-large", "tf32"),
    ("lnlstm", "float32"),
    ("lstm-large", "float32"),
    ("lstm-768", "bfloat16"),
    ("gru", "float32"),
    ("lstm-small", "tf32"),
    ("mlstm", "tf32"),
    ("lstm-long", "float32"),
    ("transformer", "tf32"),
    ("mlp", "float32"),
]
HIDDEN_SIZES = (16, 64, 256)
TESTS_SHARE, CROSSOVER_SHARE = 0.35, 0.15  # of the time, at most
MOST_WORKERS = 12  # each has a CUDA context
TOLERANCES = {"float32": 1e-4, "tf32": 2e-3, "bfloat16": backends.REDUCED_TOLERANCE}
ROOT = Path(__file__).parent.parent

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def job(model: Model, precision: str) -> Job:
    discovery.device()  # starting CUDA is not compiling
    weights, batches = model.data()

    def build() -> Callable[[int], Tensor]:
        step = compile_step(model, weights, batches[0], backend="cupy", precision=precision)
        return lambda index: step(*batches[index % len(batches)])

    return Job(build)


def engines(model: Model, precision: str) -> list[Engine]:
    """cuDNN has its persistent kernel for large LSTMs in float16 alone, so that runs beside bfloat16."""
    peers = {"torch": (precision, False), "torch-graph": (precision, True)}
    peers |= {"torch-graph-float16": ("float16", True)} if precision == "bfloat16" else {}
    factory = "benchmarks.engines.with_torch_gpu:job"
    return [
        Engine(OURS, "benchmarks.gpu:job", {"model": model, "precision": precision}),
        *(Engine(name, factory, {"model": model, "precision": p, "graph": g}) for name, (p, g) in peers.items()),
    ]


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    def expire(*_: object) -> NoReturn:
        raise GraphcError("out of time")

    if (left := deadline - time.monotonic()) <= 0:
        expire()
    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, left)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_tests(deadline: float) -> tuple[bool, str]:
    """Whether all passed, and pytest's last line."""
    workers = ["-n", str(min(MOST_WORKERS, len(usable_cores())))] if util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--gpu=real", "--tb=short", *workers]
    command.append("--continue-on-collection-errors")  # other tests may need packages that are not there
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, process_group=0) as tests:
        try:
            output = tests.communicate(timeout=deadline - time.monotonic())[0]
        except BaseException as error:
            os.killpg(tests.pid, signal.SIGKILL)
            print(tests.communicate()[0], file=sys.stderr)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return False, "out of time"
    print(output, file=sys.stderr)
    return tests.returncode == 0, output.strip().rpartition("\n")[2] or "pytest did not start"


def race(workload: str, precision: str, rounds: int) -> dict[str, str]:
    settings = Settings(rounds, burst=0.1, tolerance=TOLERANCES[precision])
    results = harness.compare(engines(MODELS[workload], precision), settings)
    row = {f"{name} ms": table.number(1e3 * result.seconds) for name, result in results.items()}
    ours = results.pop(OURS)
    fastest: Result = min(results.values(), key=lambda result: result.seconds)
    return {
        "over the fastest": table.ratio(harness.speedup(ours, fastest)),
        "compile s": table.seconds(ours.cold),
    } | row


def crossover(rounds: int) -> str:
    both, settings = dict.fromkeys(("numba", "cupy"), "float32"), Settings(rounds, burst=0.1)
    measured = {size: backends.measure(backends.Shape(2, size, 50, 50), both, settings) for size in HIDDEN_SIZES}
    times = (
        f"{size}: " + " against ".join(table.number(1e3 * result.seconds) for result in each.values())
        for size, each in measured.items()
    )
    return f"{backends.crossover(measured, 'cupy', 'numba')} CPU against GPU, in ms: {'; '.join(times)}."


def failure(what: str, error: GraphcError) -> str:
    print(f"error: {what}: {error}", file=sys.stderr)
    return str(error).strip().rpartition("\n")[2][:80]


@app.command()
def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="All of them, unless named.")] = None,
    minutes: Annotated[float, typer.Option(min=0, help="Whatever is left to do by then is left out.")] = 7.5,
    tests: Annotated[bool, typer.Option(help="Run the tests first.")] = True,
    cpu: Annotated[bool, typer.Option(help="Find the size from which the GPU beats the CPU.")] = True,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Run the GPU tests and all GPU timings, and print a table. The exit status is 1 if anything failed."""
    start, known = time.monotonic(), dict(RUNS)
    if unknown := set(workloads or ()) - set(known):
        raise typer.BadParameter(f"there is no workload {min(unknown)!r}: choose from {', '.join(known)}")
    try:
        lines = [f"{discovery.device().fingerprint}; {table.machine(len(usable_cores()))}."]
    except GraphcError as error:
        sys.exit(f"error: {error}")
    ok = True
    if tests:
        ok, summary = run_tests(start + 60 * minutes * TESTS_SHARE)
        lines.append(f"Tests: {summary}.")
    if cpu:
        try:
            with until(time.monotonic() + 60 * minutes * CROSSOVER_SHARE):
                lines.append(crossover(rounds))
        except GraphcError as error:
            ok, lines = False, [*lines, f"CPU against GPU: {failure('CPU against GPU', error)}."]
    rows = []
    for workload, precision in (run for run in RUNS if not workloads or run[0] in workloads):
        rows.append({"workload": workload, "precision": precision})
        try:
            with until(start + 60 * minutes):
                rows[-1] |= race(workload, precision, rounds)
            print(*rows[-1].values(), file=sys.stderr)
        except GraphcError as error:
            ok, rows[-1]["failed"] = False, failure(workload, error)
    print("\n".join([*lines, "", table.markdown(rows)]))
    raise typer.Exit(not ok)


if __name__ == "__main__":
    app(prog_name="benchmarks/gpu.sh")
