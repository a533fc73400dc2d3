"""Walks over a graph. None recurses, so depth has no limit."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from graphc.graph.context import deriving
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor

Item = TypeVar("Item", bound=Hashable)


def postorder(roots: Iterable[Item], children: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Everything that `roots` reach, each after its children."""
    order: list[Item] = []
    seen: set[Item] = set()
    path: list[Item] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(children(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def nodes(outputs: Iterable[Tensor], within: Callable[[Tensor], bool] | None = None) -> list[Tensor]:
    """The nodes that `outputs` need, inputs first, loop bodies included. The walk ends where `within` fails."""
    if within is None:
        return postorder(outputs, lambda node: node.inputs)
    return postorder(filter(within, outputs), lambda node: filter(within, node.inputs))


def with_inputs(node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    if all(map(operator.is_, inputs, node.inputs)):
        return node
    with deriving(node.source):
        return rebuild(node, *inputs)


def transform(
    outputs: Sequence[Tensor],
    change: Callable[[Tensor, list[Tensor]], Tensor],
    within: Callable[[Tensor], bool] | None = None,
) -> list[Tensor]:
    """Rebuild a graph from the leaves up. `change` gets each old node with its new inputs."""
    new: dict[Tensor, Tensor] = {}
    for node in nodes(outputs, within):
        with deriving(node.source):
            new[node] = change(node, [new.get(x, x) for x in node.inputs])
    return [new.get(output, output) for output in outputs]


def replace(
    outputs: Sequence[Tensor],
    replacements: Mapping[Tensor, Tensor],
    within: Callable[[Tensor], bool] = lambda node: True,
) -> list[Tensor]:
    """The graph with each key of `replacements` changed to its value."""
    new = dict(replacements)
    for node in nodes(outputs, lambda node: node not in replacements and within(node)):
        new[node] = with_inputs(node, [new.get(x, x) for x in node.inputs])
    return [new.get(output, output) for output in outputs]
