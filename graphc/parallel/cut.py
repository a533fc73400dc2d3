"""Cutting a training step in two at its gradients."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import graphc as gx
from graphc.errors import GraphcError
from graphc.graph import sizes, tree, walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives.leaves import CALL_COUNT, INPUT
from graphc.primitives.markers import ATTACH, GRADIENT, GUARD
from graphc.runtime import effects
from graphc.runtime.function import named

_CALLS_A_RANK = 2**48  # each rank draws from its own stretch of the call counter


class Cut:
    """The first half reads a rank's data and changes nothing. It gives:

    gradients: of the params. Ranks exchange them.
    means: scalars, such as the loss, and the next values of layers' statistics. Ranks average them.
    carried: the next values of `own`, the state that follows one rank's data, such as a recurrent net's carry.
    rows: the other outputs that depend on the data.

    The second half takes the first three, commits the updates and gives the outputs that are not rows.
    """

    def __init__(self, outputs: Sequence[Tensor], given: Mapping[Any, Any]) -> None:
        self.outputs, self.updates, self._conditions = _unmarked(outputs, given)
        roots = [*self.outputs, *self.updates.values(), *self._conditions.values()]
        self.nodes = walk.nodes([*roots, *self.updates])
        self.gradients = _first_met(self.updates.values(), _is_gradient)
        if not self.gradients:
            raise GraphcError("`updates` hold no gradient of a param, so there is nothing to train: use gx.compile")
        late = _downstream(self.nodes, self.gradients)
        self.own, fed = self._own_state([each for each in given if not each.trainable], late)
        drawn = _downstream(self.nodes, [node for node in self.nodes if node.op is CALL_COUNT])
        early, local = (fed | drawn) - late, fed - late
        self.shared = [each for each in self.updates if each not in self.own]
        self.statistics = {each: self.updates[each] for each in self.shared if self.updates[each] in local}
        self.is_row = [x in early and (x.ndim > 0 or x.dtype.kind != "f") for x in self.outputs]
        self.rows = [x for x, is_row in zip(self.outputs, self.is_row) if is_row]
        self._others = [x for x, is_row in zip(self.outputs, self.is_row) if not is_row]
        self.means = self._means({*early.intersection(self._others), *self.statistics.values()}, local)
        self.calls = Variable(np.zeros((), np.int64), "random.calls", trainable=False)
        self.variables = named([node for node in self.nodes if isinstance(node, Variable)] + [self.calls] * bool(drawn))

    def _own_state(self, states: Sequence[Variable], late: set[Tensor]) -> tuple[dict[Variable, Tensor], set[Tensor]]:
        """The states that follow the data and no gradient, and all the nodes that the data reaches."""
        data = [node for node in self.nodes if node.op is INPUT or sizes.dims_in(tuple(node.attrs.values()))]
        own: dict[Variable, Tensor] = {}
        while True:
            fed = _downstream(self.nodes, [*data, *own])
            found = {each: x for each in states if (x := self.updates[each]) in fed and x not in late}
            if len(found) == len(own):
                return own, fed
            own = found

    def _means(self, averaged: set[Tensor], local: set[Tensor]) -> list[Tensor]:
        """`averaged`, and any scalar of a rank's own that the second half reads, such as a rate that is fed."""
        gradients = set(self.gradients)
        results = [*self._others, *(self.updates[each] for each in self.shared), *self._conditions.values()]

        def crosses(x: Tensor) -> bool:
            may_be_from_scalars = x.ndim and x.op.kind in ("elementwise", "view")
            return x in gradients or x in averaged or (x in local and not x.free and not may_be_from_scalars)

        read = _first_met(results, crosses)
        means = [x for x in read if x not in gradients]
        for x in means:
            if x.ndim and x not in averaged:
                raise GraphcError(
                    f"{x!r} differs from rank to rank, but is combined with the averaged gradient of a param: "
                    "only scalars can be"
                )
        return means

    def first_half(self, weight: Tensor, rank: int) -> Any:
        """Five lists: the gradients, the weight, the means, what is carried and the rows."""
        offset = gx.state(rank * _CALLS_A_RANK, "random.rank", "int64")  # not a literal, so that ranks share code
        parts = [self.gradients, _detached([weight]), self.means, list(self.own.values()), self.rows]
        graph = tree.leaves(parts)
        return tree.refill(parts, walk.replace(graph, _counters(graph, self.calls + offset)))

    def fetched(self) -> list[Variable]:
        """The shared variables that the first half reads and the second changes."""
        read = set(walk.nodes([*self.gradients, *self.means, *self.own.values()]))
        return [each for each in self.shared if each in read]

    def second_half(self, targets: Iterable[Variable]) -> tuple[list[Tensor], list[Tensor], dict[Variable, Tensor]]:
        """Inputs, outputs and updates. It updates only `targets`, and takes what is carried if they hold `own`."""
        gradients = [gx.input(f"gradient {i}", x.shape, x.dtype) for i, x in enumerate(self.gradients)]
        means = [gx.input(f"mean {i}", x.shape, "float64") for i, x in enumerate(self.means)]
        updates = {each: self.updates[each] for each in targets}
        carried = {x: gx.input(f"carried {i}", x.shape, x.dtype) for i, x in enumerate(self.own) if x in updates}
        known = dict(zip(self.gradients, gradients))
        for x, mean in zip(self.means, means):
            known[x] = (mean if x.dtype.kind == "f" else gx.round(mean)).astype(x.dtype)
        updates |= carried | {self.calls: self.calls + 1}
        if self._conditions:
            ok = functools.reduce(operator.and_, self._conditions.values())
            updates |= {x: effects.guard(updates[x], ok) for x in [*self._conditions, self.calls] if x in updates}
        graph = iter(walk.replace([*self._others, *updates.values()], known | _counters(self.nodes, self.calls)))
        return [*gradients, *means, *carried.values()], [next(graph) for _ in self._others], dict(zip(updates, graph))


def _unmarked(
    outputs: Sequence[Tensor], given: Mapping[Any, Any]
) -> tuple[list[Tensor], dict[Variable, Tensor], dict[Variable, Tensor]]:
    """The outputs, all updates and the guards' conditions, without the markers that `compile` would act on again."""
    guards = {each: x for each, x in given.items() if isinstance(x, Tensor) and x.op is GUARD}
    conditions = [x.inputs[1] for x in guards.values()]
    updates, _ = effects.collect(
        [*outputs, *conditions], {**given, **{each: x.inputs[0] for each, x in guards.items()}}
    )
    # The order decides the buffers' layout, and that of `given` may be a set's, which differs by process.
    updates = dict(sorted(updates.items(), key=lambda item: item[0].serial))
    graph = iter(_detached([*outputs, *updates.values(), *conditions]))
    return [next(graph) for _ in outputs], dict(zip(updates, graph)), dict(zip(guards, graph))


def _detached(graph: Sequence[Tensor]) -> list[Tensor]:
    return walk.transform(graph, lambda x, inputs: inputs[0] if x.op is ATTACH else walk.with_inputs(x, inputs))


def _is_gradient(node: Tensor) -> bool:
    if node.op is not GRADIENT or node.free:
        return False
    request = node.inputs[0]
    return isinstance(request.inputs[2 * request.attrs["count"] + node.attrs["position"]], Variable)


def _first_met(roots: Iterable[Tensor], wanted: Callable[[Tensor], bool]) -> list[Tensor]:
    """The wanted nodes that `roots` reach without passing through another."""
    return list(filter(wanted, walk.postorder(roots, lambda node: () if wanted(node) else node.inputs)))


def _downstream(nodes: Sequence[Tensor], sources: Iterable[Tensor]) -> set[Tensor]:
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return reached


def _counters(graph: Sequence[Tensor], count: Tensor) -> dict[Tensor, Tensor]:
    return {node: count for node in walk.nodes(graph) if node.op is CALL_COUNT}
