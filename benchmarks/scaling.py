"""`python -m benchmarks.scaling`: graphc against itself, with more threads, a busy neighbour or a larger job."""

import dataclasses
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

import graphc as gx
from benchmarks.engines.with_graphc import compile_step
from benchmarks.workloads import WORKLOADS
from graphc.cli.bench import harness, table
from graphc_backends.numba import ceiling

ROUNDS = 7
BURST = 0.25  # seconds

Row = dict[str, str]


@dataclasses.dataclass
class Case:
    step: gx.Function
    batch: tuple[Any, ...]
    during: Callable[[], AbstractContextManager[object]] = nullcontext

    def seconds(self) -> float:
        with self.during():
            self.step(*self.batch)
            start, calls = time.perf_counter(), 0
            while time.perf_counter() - start < BURST:
                self.step(*self.batch)
                calls += 1
            return (time.perf_counter() - start) / calls

    @property
    def arena(self) -> int:
        executor: Any = self.step.executor
        return int(executor.contexts.free[-1].size)


def case(workload: str, changes: dict[str, int] | None = None, **options: Any) -> Case:
    model: Any = WORKLOADS[workload]
    model = dataclasses.replace(model, **(changes or {}))
    weights, batches = model.data()
    return Case(compile_step(model, weights, batches[0], **options), batches[0])


def time_ratio(first: Case, second: Case) -> str:
    """The first's time over the second's, from bursts taken in turn."""
    ratios = [first.seconds() / second.seconds() for _ in range(ROUNDS)]
    return table.ratio(harness.Ratio(statistics.median(ratios), min(ratios), max(ratios)))


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout and child.stdout.readline()
            yield
        finally:
            child.kill()


def threads() -> Iterator[Row]:
    for workload in ("lstm-tiny", "mlp", "rnn", "transformer", "lstm-small", "gru", "lstm-large"):
        shared = case(workload)
        yield {
            "workload": workload,
            "all threads' speed-up over one": time_ratio(case(workload, threads=1), shared),
            "time beside a busy process": time_ratio(dataclasses.replace(case(workload), during=busy_process), shared),
        }


def growth() -> Iterator[Row]:
    base = case("lstm-small")
    for name, changes in {"length": {"steps": 500}, "batch": {"rows": 500}, "depth": {"layers": 20}}.items():
        larger = case("lstm-small", changes)
        times = time_ratio(larger, base)
        yield {"lstm-small at ten times the": name, "time": times, "memory": f"{larger.arena / base.arena:.1f}x"}


def arithmetic() -> Iterator[Row]:
    speedup = time_ratio(case("lstm-large"), case("lstm-large", precision="bfloat16"))
    yield {"measure": "bfloat16's speed-up on lstm-large", "result": speedup}
    decayed = case("mlp")
    moments = [each for name, each in decayed.step.variables.items() if name.startswith("optimizer.") and each.ndim]

    def make_subnormal() -> AbstractContextManager[object]:
        for each in moments:
            each.value = np.full(each.host.shape, 1e-40, np.float32)
        return nullcontext()

    decayed.during, decayed.batch = make_subnormal, (0 * decayed.batch[0], *decayed.batch[1:])  # no new gradient
    yield {"measure": "time of mlp with subnormal moments", "result": time_ratio(decayed, case("mlp"))}
    yield {"measure": "one core's share of the ceiling on a product of 3200 x 512 x 2048", "result": product_share()}


def product_share() -> str:
    a, b = np.ones((3200, 512), np.float32), np.ones((512, 2048), np.float32)
    x = gx.input("x", a.shape)
    product = Case(gx.compile([x], (x @ gx.param(b))[0], threads=1), (a,))
    rates = [2e-9 * a.size * b.shape[1] / product.seconds() / ceiling.gflops_per_core() for _ in range(ROUNDS)]
    return f"{statistics.median(rates):.0%}"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (threads, growth, arithmetic)}
    for name in sys.argv[1:] or parts:
        print(table.markdown(list(parts[name]())), end="\n\n", flush=True)
