"""Where a step's time goes."""

import functools
import linecache
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphc.errors import GraphcError
from graphc.graph import sizes
from graphc.graph.context import Source
from graphc.program.explain import lines_of
from graphc.program.program import Item, kernels
from graphc.runtime.backend import Compilation

_SECONDS = 0.3
_LINES_SHOWN, _KERNELS_SHOWN = 10, 25


@dataclass(frozen=True)
class Entry:
    """One kernel, over all the loop steps of one call."""

    work: str
    lines: str
    seconds: float
    share: float
    gflops: float | None  # None unless the kernel is a product


@dataclass(frozen=True)
class Profile:
    """The time of one call. It prints as two tables, by source line and by kernel, the slowest first.

    `by_line` has the seconds of each line. A fused kernel's time is divided equally among the lines that it came from.
    """

    seconds: float
    entries: list[Entry]
    by_line: dict[Source, float]

    def __repr__(self) -> str:
        rows = [f"{self.seconds * 1e3:.3f} ms a call", f"{'ms':>9} {'share':>6}  line"]
        for source, seconds in list(self.by_line.items())[:_LINES_SHOWN]:
            code = linecache.getline(*source).strip()
            rows.append(f"{seconds * 1e3:9.3f} {seconds / self.seconds:6.1%}  {source}  {code:.80}".rstrip())
        rows += ["", f"{'ms':>9} {'share':>6} {'GFLOP/s':>8}  work"]
        for entry in self.entries[:_KERNELS_SHOWN]:
            rate = "" if entry.gflops is None else f"{entry.gflops:.0f}"
            rows.append(f"{entry.seconds * 1e3:9.3f} {entry.share:6.1%} {rate:>8}  {entry.work}    # {entry.lines}")
        if rest := self.entries[_KERNELS_SHOWN:]:
            seconds, share = sum(entry.seconds for entry in rest), sum(entry.share for entry in rest)
            rows.append(f"{seconds * 1e3:9.3f} {share:6.1%} {'':>8}  {len(rest)} more")
        return "\n".join(rows)


def measure(step: Compilation, executor: Any, bound: Mapping[str, int], arrays: Sequence[Any]) -> Profile:
    """Time some calls, and put the variables back. A call's time is shared out by the kernels' own clocks."""
    if not hasattr(executor, "timed"):
        raise GraphcError("this backend cannot time its kernels: profile with backend='numba'")
    timed = functools.cache(lambda sizes: executor.timed(dict(sizes)))
    run = step.capacities.bind(lambda sizes: timed(tuple(sizes.items()))[0], bound)
    before = {target: target.value for target in step.updates}
    try:
        run(arrays)
        bound = {**bound, **step.capacities.sizes}
        read_ticks = timed(tuple(bound.items()))[1]
        warm_up, start, calls = read_ticks(), time.perf_counter(), 0
        while not calls or time.perf_counter() - start < _SECONDS:
            run(arrays)
            calls += 1
        seconds = (time.perf_counter() - start) / calls
    finally:
        for target, value in before.items():
            target.value = value
    ticks = {kernel: count - warm_up[kernel] for kernel, count in read_ticks().items()}
    total, entries = max(sum(ticks.values()), 1), []
    runs = dict(_repeats(step.program.items, bound, 1))
    by_line: dict[Source, float] = defaultdict(float)
    for kernel in kernels(step.program.items):
        repeats = runs[kernel]
        share, flops = ticks[kernel] / total, repeats * sizes.evaluate(kernel.flops(), bound)
        rate = flops / (share * seconds) / 1e9 if flops and share else None
        work = kernel.title() + (f", {repeats} times" if repeats > 1 else "")
        entries.append(Entry(work, lines_of(kernel), share * seconds, share, rate))
        for source in kernel.sources:
            by_line[source] += share * seconds / len(kernel.sources)
    slowest_lines = dict(sorted(by_line.items(), key=lambda line: -line[1]))
    return Profile(seconds, sorted(entries, key=lambda entry: -entry.share), slowest_lines)


def _repeats(items: Sequence[Item], bound: Mapping[str, int], times: int) -> Iterator[tuple[Item, int]]:
    for item in items:
        yield item, times
        yield from _repeats(item.body, bound, times * sizes.evaluate(item.length, bound))
