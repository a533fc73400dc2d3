"""Putting the nodes of one level of a graph in order, with each loop as a single item."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.primitives.loops import Loop, level


@dataclass(eq=False)
class Region:
    """One run of a loop."""

    loop: Loop
    results: list[Tensor]  # the STACK, TOTAL and FINAL nodes that it gives
    body: "Schedule"

    @property
    def inputs(self) -> list[Tensor]:
        return [*self.loop.initials, *self.body.captured]

    @property
    def values(self) -> list[Tensor]:
        """The body's value behind each result."""
        return [result.inputs[1] for result in self.results]


@dataclass(eq=False)
class Schedule:
    items: list[Tensor | Region]
    captured: list[Tensor]  # what the items read from further out


def schedule(outputs: Sequence[Tensor], scope: int = 0, done: Callable[[Tensor], bool] = lambda _: False) -> Schedule:
    """The work for `outputs` that belongs in `scope` and is not `done`, inputs first."""

    def inside(node: Tensor) -> bool:
        return level(node) >= scope and not done(node)

    results: dict[tuple[Tensor, int], list[Tensor]] = defaultdict(list)
    for node in walk.nodes(outputs, inside):
        if node.op.kind == "loop":
            results[node.inputs[0], level(node)].append(node)
    regions: dict[tuple[Tensor, int], Region] = {}
    captured: dict[Tensor, None] = {}

    def item_for(node: Tensor) -> Tensor | Region:
        if node.op.kind != "loop":
            return node
        key = node.inputs[0], level(node)
        if key not in regions:
            loop = Loop.of(key[0])
            values = [result.inputs[1] for result in results[key]]
            regions[key] = Region(loop, results[key], schedule([*loop.nexts, *values], loop.scope))
        return regions[key]

    def items_for(nodes: Sequence[Tensor]) -> list[Tensor | Region]:
        captured.update((node, None) for node in nodes if not inside(node))
        return [item_for(node) for node in nodes if inside(node)]

    return Schedule(walk.postorder(items_for(outputs), lambda item: items_for(item.inputs)), list(captured))
