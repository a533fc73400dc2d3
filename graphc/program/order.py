"""The order of work. Whatever only condenses large values runs as soon as it can, so that they die early."""

import graphlib
import heapq
from collections.abc import Container

from graphc.compiler.schedule import Region, Schedule
from graphc.graph import sizes
from graphc.graph.tensor import Tensor
from graphc.primitives.lookups import PUT
from graphc.primitives.tuples import RESULT
from graphc.primitives.views import BROADCAST, CONCAT, RESHAPE


def in_order(schedule: Schedule, stored: Container[Tensor]) -> list[Tensor | Region]:
    """Left alone, the gradients of all weights would wait for the end, and keep the whole backward pass alive."""
    place: dict[Tensor | Region, int] = {}
    small = {_broadcast_source(item) for item in schedule.items if isinstance(item, Tensor) and item.op is BROADCAST}
    for position, item in enumerate(schedule.items):
        if isinstance(item, Tensor) and _may_run_early(item, item in stored and item not in small):
            place[item] = max((place.get(x, -1) for x in item.inputs), default=-1)
        else:
            place |= dict.fromkeys([item, *(item.results if isinstance(item, Region) else ())], position)
    items = sorted(schedule.items, key=place.__getitem__)
    return _writes_last(items) if any(map(_is_write, items)) else items


def _is_write(item: Tensor | Region) -> bool:
    return isinstance(item, Tensor) and item.op is PUT


def _writes_last(items: list[Tensor | Region]) -> list[Tensor | Region]:
    """A write waits while anything else can run, so that the old table has been read and need not be copied."""
    maker = {x: i for i, item in enumerate(items) for x in (item.results if isinstance(item, Region) else [item])}
    sorter = graphlib.TopologicalSorter(
        {i: {maker[x] for x in item.inputs if x in maker} for i, item in enumerate(items)}
    )
    sorter.prepare()
    ready: list[tuple[bool, int]] = []
    order = []
    while sorter.is_active():
        for i in sorter.get_ready():
            heapq.heappush(ready, (_is_write(items[i]), i))
        order.append(heapq.heappop(ready)[1])
        sorter.done(order[-1])
    return [items[i] for i in order]


def _broadcast_source(node: Tensor) -> Tensor | None:
    """A value for each row, say. It is cheap to keep, and if it is ready early, its users can fuse with others."""
    (source,) = node.inputs
    while source.op is RESHAPE:
        (source,) = source.inputs
    return source if sizes.typical(source.size) < sizes.typical(node.size) else None


def _may_run_early(node: Tensor, takes_room: bool) -> bool:
    if node.op is CONCAT or node.op.kind == "tuple":
        return False
    if node.op.kind == "elementwise":
        return not takes_room or node.size == 1
    if node.op.kind in ("leaf", "view") or node.op is RESULT:
        return True
    return 2 * sizes.typical(node.size) <= max(sizes.typical(x.size) for x in node.inputs)
