"""Which engines run a workload, and what the comparison comes to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.corners import Corner
from benchmarks.models import CharLM, Model, Seq2Seq
from benchmarks.workloads import WORKLOADS
from graphc.cli.bench import harness
from graphc.cli.bench.harness import Ratio, Result, Settings
from graphc.cli.bench.process import Engine, count_cores
from graphc.errors import GraphcError
from graphc_backends.numba.ceiling import gflops_per_core

OURS = "graphc"

# Each engine's module under benchmarks/engines, with its options.
ENGINES: dict[str, tuple[str, dict[str, Any]]] = {
    OURS: ("with_graphc", {}),
    "torch": ("with_torch", {}),
    "torch-1": ("with_torch", {"threads": 1}),
    "torch-compile": ("with_torch", {"compiled": True}),
    "jax": ("with_jax", {}),
    "jax-unrolled": ("with_jax", {"unroll": 4}),
    "onnx": ("with_onnx", {}),
    "onnx-1": ("with_onnx", {"threads": 1}),
}


def applies(name: str, model: Model, cores: int) -> bool:
    """Whether the engine can run the model, and would not merely repeat another engine."""
    if name.endswith("-1") and cores == 1:
        return False
    if name.startswith("onnx"):
        return not model.trains
    return name != "jax-unrolled" or isinstance(model, CharLM | Seq2Seq) or (isinstance(model, Corner) and model.trains)


def engine(name: str, workload: str, backend: str) -> Engine:
    module, options = ENGINES[name]
    options = {"model": WORKLOADS[workload], **options} | ({"backend": backend} if name == OURS else {})
    return Engine(name, f"benchmarks.engines.{module}:job", options, caches=name == OURS)


@dataclass
class Outcome:
    workload: str
    results: dict[str, Result]
    ceiling: float | None  # GFLOP/s, for the workload's dtype on all the cores in use

    @property
    def model(self) -> Model:
        return WORKLOADS[self.workload]

    def fastest(self, prefix: str = "") -> str | None:
        """The quickest peer whose name starts so. Engines are compared only on rounds that they both ran."""
        peers = {name: each for name, each in self.results.items() if name != OURS and name.startswith(prefix)}
        best = None
        for name, result in peers.items():
            if best is None or harness.speedup(result, peers[best]).median > 1:
                best = name
        return best

    @property
    def speedup(self) -> Ratio | None:
        peer = self.fastest()
        return harness.speedup(self.results[OURS], self.results[peer]) if peer and OURS in self.results else None


def ceiling(model: Model, cores: int) -> float:
    return gflops_per_core() * cores / (2 if model.dtype == "float64" else 1)


def run(workload: str, names: Sequence[str], backend: str, settings: Settings) -> Outcome:
    """Compare those of the named engines that apply. graphc, if it is among them, goes first."""
    model, cores = WORKLOADS[workload], count_cores(settings.threads)
    chosen = [name for name in ENGINES if name in names and applies(name, model, cores)]
    if not chosen:
        raise GraphcError(f"none of {', '.join(names)} applies to it")
    results = harness.compare([engine(name, workload, backend) for name in chosen], settings)
    return Outcome(workload, results, ceiling(model, cores) if OURS in chosen else None)
