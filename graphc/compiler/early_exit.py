"""Loops that cost only the steps that they take.

`while_loop` is declared as a scan whose steps do nothing once its flag is false. Here it becomes a conditional loop.
What it saves for a gradient needs room for each step, so its length becomes a named size, a *capacity*. A call that
runs out fails like any check, with nothing committed, and the runtime tries again with more.
"""

from collections.abc import Sequence

from graphc.errors import GraphcError
from graphc.graph import sizes, walk
from graphc.graph.context import deriving
from graphc.graph.primitive import rebuild
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.ops.elementwise import checked
from graphc.primitives.elementwise import WHERE
from graphc.primitives.host import HOST_CALL
from graphc.primitives.loops import LOOP, Loop, Mode, level
from graphc.primitives.markers import GATE, VJP
from graphc.primitives.views import BROADCAST

FIRST_CAPACITY = 4
_CAPACITY = "#capacity"


class OutOfCapacity(GraphcError):
    """Its text starts with the capacity's name and the loop's `max_steps`."""


def is_capacity(length: Dim) -> bool:
    return str(length).startswith(_CAPACITY) and str(length).removeprefix(_CAPACITY).isdigit()


def capacities(graph: Sequence[Tensor]) -> set[str]:
    return {str(Loop.of(x).length) for x in walk.nodes(graph) if x.op is LOOP and is_capacity(Loop.of(x).length)}


def end_loops_early(graph: Sequence[Tensor]) -> list[Tensor]:
    nodes = walk.nodes(graph)
    loops = [
        loop for loop in (Loop.of(node) for node in nodes if node.op is LOOP) if loop.is_latched and loop.length != 0
    ]
    if not loops:
        return list(graph)
    ops = {node.op for node in nodes}
    steps = {loop.step: _new_step(loop, i, VJP in ops, HOST_CALL not in ops) for i, loop in enumerate(loops)}
    # Inside a conditional loop the flag is true. Work that leaves the loop must still know whether it was entered.
    entered = {loop.carries[0]: loop.initials[0] for loop in loops if loop.mode is Mode.LATCHED}
    new: dict[Tensor, Tensor] = dict(steps)
    for node in walk.postorder(graph, lambda node: [entered[node]] if node in entered else node.inputs):
        inputs = [new[x] for x in node.inputs]
        if node in entered:
            new[node] = new[entered[node]]
        elif node.op is WHERE and _unbroadcast(node.inputs[0]) in entered:
            new[node] = inputs[1]
        elif node.op is GATE and node.inputs[1] in entered and level(node.inputs[0]) == level(node.inputs[1]):
            new[node] = inputs[0]
        elif node.op is LOOP and node.inputs[0] in steps:
            with deriving(node.source):
                new[node] = _bounded(Loop.of(node), Loop.of(rebuild(node, inputs[0], node.inputs[1], *inputs[2:])))
        elif node not in new:
            new[node] = walk.with_inputs(node, inputs)
    return [new[x] for x in graph]


def _new_step(loop: Loop, number: int, saves_values: bool, can_retry: bool) -> Tensor:
    """Under `vmap` each lane has its own flag, so the loop stays a plain one, and its capacity bounds its time too."""
    is_mapped = loop.mode is Mode.MAPPED
    is_short = isinstance(loop.length, int) and loop.length <= FIRST_CAPACITY
    grows = (saves_values or is_mapped) and can_retry and not is_short
    length: Dim = sizes.named(f"{_CAPACITY}{number}") if grows else loop.length
    with deriving(loop.step.source):
        return rebuild(loop.step, length=length, mode=Mode.PLAIN if is_mapped else Mode.CONDITIONAL)


def _bounded(declared: Loop, loop: Loop) -> Tensor:
    """`loop`, such that it fails if it wants a step beyond its capacity."""
    if loop.length == declared.length:
        return loop.node()
    going, *others = loop.nexts
    fits = ~going | (loop.step + 1 < loop.length)
    going = checked(going, fits, declared.length, OutOfCapacity, f"{loop.length} {{limit}}") != 0
    return loop._replace(nexts=[going, *others]).node()


def _unbroadcast(x: Tensor) -> Tensor:
    return x.inputs[0] if x.op is BROADCAST else x
