"""The order of work. Whatever only condenses large values runs as soon as it can, so that they die early."""

from collections.abc import Container

from graphc.compiler.schedule import Region, Schedule
from graphc.graph import sizes
from graphc.graph.tensor import Tensor
from graphc.primitives.host import HOST_CALL
from graphc.primitives.views import CONCAT


def in_order(schedule: Schedule, stored: Container[Tensor]) -> list[Tensor | Region]:
    """Left alone, the gradients of all weights would wait for the end, and keep the whole backward pass alive."""
    place: dict[Tensor | Region, int] = {}
    for position, item in enumerate(schedule.items):
        if isinstance(item, Tensor) and _may_run_early(item, stored):
            place[item] = max((place.get(x, -1) for x in item.inputs), default=-1)
        else:
            place |= dict.fromkeys([item, *(item.results if isinstance(item, Region) else ())], position)
    return sorted(schedule.items, key=place.__getitem__)


def _may_run_early(node: Tensor, stored: Container[Tensor]) -> bool:
    if node.op is CONCAT or node.op is HOST_CALL:
        return False
    if node.op.kind == "elementwise":
        return node not in stored or node.size == 1
    if node.op.kind in ("leaf", "view"):
        return True
    return 2 * sizes.typical(node.size) <= max(sizes.typical(x.size) for x in node.inputs)
