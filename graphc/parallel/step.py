"""A training step as it was declared, which both ways of splitting it start from."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphc.compiler import effects
from graphc.errors import GraphcError
from graphc.graph import walk
from graphc.graph.streams import call_counter
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives.leaves import CALL_COUNT
from graphc.primitives.lookups import without_puts
from graphc.primitives.markers import GRADIENT, GUARD
from graphc.runtime.roles import named


class DeclaredStep:
    """The graph without the markers that `compile` would act on again.

    updates: those that were `given`, and those that layers attach.
    conditions: for each guarded update, the condition that it puts on the others.
    gradients: those of the params, as the updates read them.
    """

    def __init__(self, outputs: Sequence[Tensor], given: Mapping[Any, Any]) -> None:
        guards = {each: x for each, x in given.items() if isinstance(x, Tensor) and x.op is GUARD}
        unguarded = {**given, **{each: x.inputs[0] for each, x in guards.items()}}
        updates, _ = effects.collect([*outputs, *(x.inputs[1] for x in guards.values())], unguarded)
        # The order decides the buffers' layout, and that of `given` may be a set's, which differs by process.
        updates = dict(sorted(updates.items(), key=lambda item: item[0].serial))
        conditions = {each: guards[each].inputs[1] for each in updates if each in guards}
        self.given = list(given)
        self.graph = without_puts(effects.detached([*outputs, *updates.values(), *conditions.values()]))
        parts = iter(self.graph)
        self.outputs = [next(parts) for _ in outputs]
        self.updates, self.conditions = dict(zip(updates, parts)), dict(zip(conditions, parts))
        self.nodes = walk.nodes([*self.graph, *updates])
        self.gradients = first_met(self.updates.values(), is_param_gradient)
        if not self.gradients:
            raise GraphcError("`updates` hold no gradient of a param, so there is nothing to train: use gx.compile")
        self.draws = [node for node in self.nodes if node.op is CALL_COUNT]
        self.calls = call_counter(self.draws)
        variables = [node for node in self.nodes if isinstance(node, Variable)] + [self.calls] * bool(self.draws)
        self.variables = named(variables, [*self.outputs, *self.updates.values()])

    def guarded(self, updates: Mapping[Variable, Tensor], conditions: Iterable[Tensor]) -> dict[Variable, Tensor]:
        """`updates` and that of the call counter, with the guards put back."""
        result = {**updates, self.calls: self.calls + 1}
        if self.conditions:
            ok = functools.reduce(operator.and_, conditions)
            result |= {x: effects.guard(result[x], ok) for x in [*self.conditions, self.calls] if x in result}
        return result


def target_of(gradient: Tensor) -> Tensor:
    """The tensor that a gradient is taken with respect to."""
    (request,) = gradient.inputs
    target: Tensor = request.inputs[2 * request.attrs["count"] + gradient.attrs["position"]]
    return target


def is_param_gradient(node: Tensor) -> bool:
    return node.op is GRADIENT and not node.free and isinstance(target_of(node), Variable)


def first_met(roots: Iterable[Tensor], wanted: Callable[[Tensor], bool]) -> list[Tensor]:
    """The wanted nodes that `roots` reach without passing through another."""
    return list(filter(wanted, walk.postorder(roots, lambda node: () if wanted(node) else node.inputs)))


def downstream(nodes: Sequence[Tensor], sources: Iterable[Tensor]) -> set[Tensor]:
    """`sources`, and those of `nodes` that depend on them. `nodes` lists inputs first."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return reached


def with_call_count(graph: Sequence[Tensor], count: Tensor) -> list[Tensor]:
    """The graph with `count` as the counter that its random nodes read."""
    return walk.replace(graph, {node: count for node in walk.nodes(graph) if node.op is CALL_COUNT})
