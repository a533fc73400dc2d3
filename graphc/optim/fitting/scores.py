"""The scores of an epoch: what one batch of all its samples would give."""

import math
from collections.abc import Mapping

from graphc import ops
from graphc.graph.dtypes import Array
from graphc.graph.tensor import Tensor
from graphc.optim.pooling import pool
from graphc.runtime.function import compile

Tally = dict[str, list[list[float]]]  # for each term of each score: its total so far, and its count


class Scores:
    """`measured` is what each call must output for `add`: the value and the count of every term."""

    def __init__(self, scores: Mapping[str, Tensor]) -> None:
        self._pooled = {name: pool(score) for name, score in scores.items()}
        terms = [term for pooled in self._pooled.values() for term in pooled.terms]
        self.measured = ops.stack([x.astype("float64") for term in terms for x in (term.value, term.count)])
        self._formulas = {}
        for name, pooled in self._pooled.items():
            if not pooled.is_one_term:
                values = ops.input("values", (len(pooled.terms),), "float64")
                self._formulas[name] = compile([values], pooled.combined(list(values)), backend="numpy")

    def continued(self, tally: Tally) -> Tally:
        """`tally`, with a fresh start for each score that it lacks."""
        fresh = {name: [[0.0, 0.0] for _ in pooled.terms] for name, pooled in self._pooled.items()}
        return {name: tally[name] if len(tally.get(name, ())) == len(new) else new for name, new in fresh.items()}

    def add(self, tally: Tally, measured: Array, is_first: bool, share: float) -> None:
        """Count one call, whose window is `share` of the sequences' time and may be their first."""
        numbers = iter(measured.tolist())
        for name, pooled in self._pooled.items():
            for term, entry, value, count in zip(pooled.terms, tally[name], numbers, numbers):
                along_time = "time" in term.summed
                if term.kind == "sum":
                    entry[:] = entry[0] + value * (1 if along_time else share), 1
                elif term.kind != "mean":
                    beats = value > entry[0] if term.kind == "max" else value < entry[0]
                    entry[:] = value if beats or math.isnan(value) or not entry[1] else entry[0], 1
                elif count:  # a sum along time has the same samples in every window
                    entry[:] = entry[0] + value * count, entry[1] + count * (is_first or not along_time)

    def values(self, tally: Tally) -> dict[str, float]:
        """A mean of nothing is 0, as for a loss."""
        means = {name: [total / (count or 1) for total, count in entries] for name, entries in tally.items()}
        return {name: float(self._formulas[name](x)) if name in self._formulas else x[0] for name, x in means.items()}
