"""Room for the steps of a `while_loop`, which grows when a call needs more."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphc.compiler.early_exit import FIRST_CAPACITY, OutOfCapacity, capacities
from graphc.graph.tensor import Tensor

Sizes = Mapping[str, int]
Run = Callable[[Sequence[Any]], list[Any]]

_CALLS_BETWEEN_RESTARTS = 100  # then a call starts small again, so one long loop does not keep its memory for good


class Capacities:
    """Those of one compiled graph, for all its bindings."""

    def __init__(self, graph: Sequence[Tensor]) -> None:
        self.first = self.sizes = dict.fromkeys(capacities(graph), FIRST_CAPACITY)
        self.calls = 0

    def bind(self, bind: Callable[[Sizes], Run], bound: Sizes) -> Run:
        """`bind(bound)`, with the capacities among the sizes. A call that runs out is made again with twice as much."""
        if not self.sizes:
            return bind(bound)
        bound_with = functools.cache(lambda *amounts: bind({**bound, **dict(zip(self.first, amounts))}))

        def run(arrays: Sequence[Any]) -> list[Any]:
            self.calls += 1
            used = self.sizes if self.calls % _CALLS_BETWEEN_RESTARTS else self.first
            while True:
                try:
                    self.sizes = used
                    return bound_with(*used.values())(arrays)
                except OutOfCapacity as error:
                    name, max_steps = str(error).split()[:2]
                    used = {**used, name: min(2 * used[name], int(max_steps))}

        return run
