"""Room for the steps of a `while_loop`, which grows when a call needs more."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphc.compiler.early_exit import FIRST_CAPACITY, OutOfCapacity, capacities
from graphc.graph.tensor import Tensor

Sizes = Mapping[str, int]
Run = Callable[[Sequence[Any]], list[Any]]


class Capacities:
    """Those of one compiled graph, for all its bindings."""

    def __init__(self, graph: Sequence[Tensor]) -> None:
        self.sizes: Sizes = dict.fromkeys(capacities(graph), FIRST_CAPACITY)

    def bind(self, bind: Callable[[Sizes], Run], bound: Sizes) -> Run:
        """`bind(bound)`, with the capacities among the sizes. A call that runs out is made again with twice as much."""
        if not self.sizes:
            return bind(bound)
        latest = self.sizes, bind({**bound, **self.sizes})

        def run(arrays: Sequence[Any]) -> list[Any]:
            nonlocal latest
            while True:
                (used, attempt), wanted = latest, self.sizes
                if used is not wanted:
                    used, attempt = latest = wanted, bind({**bound, **wanted})
                try:
                    return attempt(arrays)
                except OutOfCapacity as error:
                    name, max_steps = str(error).split()[:2]
                    self.sizes = {**used, name: min(2 * used[name], int(max_steps))}

        return run
