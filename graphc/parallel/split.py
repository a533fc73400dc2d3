"""Splitting a step in two at its gradients, so that each rank computes it on its shard and the results are averaged."""

from collections.abc import Iterable, Sequence
from typing import Any

from graphc import ops
from graphc.compiler import effects
from graphc.errors import GraphcError
from graphc.graph import sizes, tree, walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.parallel.step import DeclaredStep, downstream, first_met, with_call_count
from graphc.primitives.leaves import INPUT

_CALLS_A_RANK = 2**48  # each rank draws from its own stretch of the call counter


class Split:
    """The first half reads a rank's data and changes nothing. It gives:

    gradients: of the params. Ranks exchange them.
    means: scalars, such as the loss, and the next values of layers' statistics. Ranks average them, but add up
        the `counts` among them, by which an optimizer weights the calls that it accumulates.
    carried: the next values of `own`, the state that follows one rank's data, such as a recurrent net's carry.
    rows: the other outputs that depend on the data.

    The second half takes the first three, commits the updates and gives the outputs that are not rows.
    """

    def __init__(self, step: DeclaredStep, weight: Tensor, counts: Sequence[Tensor]) -> None:
        self.step, self._weight, self.counts = step, weight, set(counts)
        self.outputs, self.updates, self.nodes, self.gradients = step.outputs, step.updates, step.nodes, step.gradients
        late = downstream(self.nodes, [*self.gradients, *counts])
        self.own, fed = self._own_state([each for each in step.given if not each.trainable], late)
        drawn = downstream(self.nodes, step.draws)
        early, local = (fed | drawn) - late, fed - late
        self.shared = [each for each in self.updates if each not in self.own]
        self.statistics = {each: self.updates[each] for each in self.shared if self.updates[each] in local}
        self.is_row = [x in early and (x.ndim > 0 or x.dtype.kind != "f") for x in self.outputs]
        self.rows = [x for x, is_row in zip(self.outputs, self.is_row) if is_row]
        self._others = [x for x, is_row in zip(self.outputs, self.is_row) if not is_row]
        self.means = self._means({*early.intersection(self._others), *self.statistics.values(), *counts}, local)

    def _own_state(self, states: Sequence[Variable], late: set[Tensor]) -> tuple[dict[Variable, Tensor], set[Tensor]]:
        """The states that follow the data and no gradient, and all the nodes that the data reaches."""
        data = [node for node in self.nodes if node.op is INPUT or sizes.dims_in(tuple(node.attrs.values()))]
        own: dict[Variable, Tensor] = {}
        while True:
            fed = downstream(self.nodes, [*data, *own])
            found = {each: x for each in states if (x := self.updates[each]) in fed and x not in late}
            if len(found) == len(own):
                return own, fed
            own = found

    def _means(self, averaged: set[Tensor], local: set[Tensor]) -> list[Tensor]:
        """`averaged`, and any scalar of a rank's own that the second half reads, such as a rate that is fed."""
        gradients = set(self.gradients)
        results = [*self._others, *(self.updates[each] for each in self.shared), *self.step.conditions.values()]

        def crosses(x: Tensor) -> bool:
            may_be_from_scalars = x.ndim and x.op.kind in ("elementwise", "view")
            return x in gradients or x in averaged or (x in local and not x.free and not may_be_from_scalars)

        read = first_met(results, crosses)
        means = [x for x in read if x not in gradients]
        for x in means:
            if x.ndim and x not in averaged:
                raise GraphcError(
                    f"{x!r} differs from rank to rank, but is combined with the averaged gradient of a param: "
                    "only scalars can be"
                )
        return means

    def first_half(self, rank: int) -> Any:
        """Five lists: the gradients, the weight, the means, what is carried and the rows."""
        offset = ops.state(rank * _CALLS_A_RANK, "random.rank", "int64")  # not a literal, so that ranks share code
        parts = [self.gradients, effects.detached([self._weight]), self.means, list(self.own.values()), self.rows]
        return tree.refill(parts, with_call_count(tree.leaves(parts), self.step.calls + offset))

    def fetched(self) -> list[Variable]:
        """The shared variables that the first half reads and the second changes."""
        read = set(walk.nodes([*self.gradients, *self.means, *self.own.values()]))
        return [each for each in self.shared if each in read]

    def second_half(self, targets: Iterable[Variable]) -> tuple[list[Tensor], list[Tensor], dict[Variable, Tensor]]:
        """Inputs, outputs and updates. It updates only `targets`, and takes what is carried if they hold `own`."""
        gradients = [ops.input(f"gradient {i}", x.shape, x.dtype) for i, x in enumerate(self.gradients)]
        means = [ops.input(f"mean {i}", x.shape, "float64") for i, x in enumerate(self.means)]
        updates = {each: self.updates[each] for each in targets}
        carried = {x: ops.input(f"carried {i}", x.shape, x.dtype) for i, x in enumerate(self.own) if x in updates}
        known = dict(zip(self.gradients, gradients))
        for x, mean in zip(self.means, means):
            known[x] = (mean if x.dtype.kind == "f" else ops.round(mean)).astype(x.dtype)
        updates = self.step.guarded(updates | carried, self.step.conditions.values())
        graph = iter(with_call_count(walk.replace([*self._others, *updates.values()], known), self.step.calls))
        return [*gradients, *means, *carried.values()], [next(graph) for _ in self._others], dict(zip(updates, graph))
