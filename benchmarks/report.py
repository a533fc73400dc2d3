"""The suite's outcomes as Markdown tables."""

import statistics
from collections.abc import Sequence
from importlib import metadata

from benchmarks.suite import OURS, Outcome
from graphc.cli.bench import table
from graphc.cli.bench.harness import Result

# How the names of a peer's engines start, what it is called, and its distribution.
PEERS = [("torch", "PyTorch", "torch"), ("jax", "JAX", "jax"), ("onnx", "ONNX Runtime", "onnxruntime")]


def _by_library(outcome: Outcome) -> dict[str, Result]:
    """Each library in its fastest form."""
    names = {OURS: OURS} | {title: outcome.fastest(prefix) or "" for prefix, title, _ in PEERS}
    return {title: outcome.results[name] for title, name in names.items() if name in outcome.results}


def speed_row(outcome: Outcome, titles: Sequence[str]) -> dict[str, str]:
    gflop, results = outcome.model.gflop(), _by_library(outcome)
    row = {"workload": outcome.workload, "GFLOP": table.number(gflop)}
    row |= {f"{t} ms": table.number(1e3 * results[t].seconds) if t in results else table.MISSING for t in titles}
    if speedup := outcome.speedup:
        row |= {"fastest peer": str(outcome.fastest()), "graphc's speed-up": table.ratio(speedup)}
    if outcome.ceiling and gflop:
        row["share of ceiling"] = f"{gflop / results[OURS].seconds / outcome.ceiling:.0%}"
    return row


def cost_row(outcome: Outcome) -> dict[str, str]:
    """Each library's least, over its forms. ONNX Runtime has none: its model is exported before the clock starts."""
    times, sizes = {}, {}
    for prefix, title in [(OURS, OURS), *((prefix, title) for prefix, title, _ in PEERS if prefix != "onnx")]:
        if forms := [result for name, result in outcome.results.items() if name.startswith(prefix)]:
            times[f"{title} cold s"] = table.seconds(min(form.cold for form in forms))
            peaks = [form.memory for form in forms if form.memory is not None]
            sizes[f"{title} MB"] = table.megabytes(min(peaks, default=None))
            if prefix == OURS:
                newcomer = forms[0].newcomer or forms[0]
                times |= {"new model s": table.seconds(newcomer.cold), "warm s": table.seconds(forms[0].warm)}
                sizes["new model MB"] = table.megabytes(newcomer.memory)
                sizes["warm MB"] = table.megabytes(forms[0].warm_memory)
    return {"workload": outcome.workload, **times, **sizes}


def progress(outcome: Outcome) -> str:
    """One line with every engine, the slower forms included."""
    times = ", ".join(f"{name} {table.number(1e3 * result.seconds)}" for name, result in outcome.results.items())
    speedup = outcome.speedup
    return f"{outcome.workload}: {times} ms" + (f"; {table.ratio(speedup)}" if speedup else "")


def document(outcomes: Sequence[Outcome], cores: int) -> str:
    titles = list(dict.fromkeys(title for outcome in outcomes for title in _by_library(outcome)))
    setting = [table.machine(cores), *(f"{t} {metadata.version(package)}" for _, t, package in PEERS if t in titles)]
    parts = [", ".join(setting) + ".", table.markdown([speed_row(outcome, titles) for outcome in outcomes])]
    training = [each.speedup.median for each in outcomes if each.speedup and each.model.trains]
    if len(training) > 1:
        mean = statistics.geometric_mean(training)
        parts.append(f"Geometric mean of the speed-ups on {len(training)} training workloads: {mean:.2f}x.")
    return "\n\n".join([*parts, table.markdown([cost_row(outcome) for outcome in outcomes])])
