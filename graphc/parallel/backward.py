"""Gradients of a graph that holds all-reduces. collectives.py has the rule that they follow.

Most losses end in a tail: a replicated function of a few sums over the rows, and perhaps of the params. Every rank
differentiates the tail by itself, so the backward pass starts from the sums without any exchange. If only one sum
has a gradient, the pass starts from 1 and its result is scaled afterwards, so it need not wait for a count either.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from graphc import ops
from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.parallel.collectives import ALL_REDUCE, is_outside_loops
from graphc.parallel.layout import Layout, refuse
from graphc.parallel.shard import Shard
from graphc.parallel.step import downstream
from graphc.primitives import views
from graphc.primitives.loops import LOOP
from graphc.primitives.markers import CUSTOM, GRADIENT, STOP_GRADIENT, VJP
from graphc.primitives.tuples import may_be_floating


class _Plan(NamedTuple):
    """A gradient is `scale` times the sum over the ranks of `seeds` pulled back from `outputs`, plus `direct`."""

    outputs: list[Tensor]
    seeds: list[Tensor]
    scale: Tensor | None = None
    direct: dict[Tensor, Tensor] = {}  # noqa: RUF012 (never changed)


def _pulled(outputs: Sequence[Tensor], seeds: Sequence[Tensor], wrt: Sequence[Tensor]) -> list[Tensor]:
    request = VJP(*outputs, *seeds, *wrt, count=len(outputs))
    return [GRADIENT(request, position=i) for i in range(len(wrt))]


def _arguments(request: Tensor) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The outputs, seeds and targets."""
    count, inputs = request.attrs["count"], list(request.inputs)
    return inputs[:count], inputs[count : 2 * count], inputs[2 * count :]


class Backward:
    """Rewrites the gradients of `graph`. Apart from `note`, its methods take nodes whose inputs are rewritten.

    scaled: for each gradient that is scaled after its backward pass, the gradient before that and the scalar.
    """

    def __init__(self, graph: Sequence[Tensor], layout: Layout, shard: Shard) -> None:
        self._layout, self._shard = layout, shard
        self.scaled: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._targets = {x for node in walk.nodes(graph) if node.op is VJP for x in _arguments(node)[2]}
        self._active: dict[Tensor, bool] = {}  # whether a gradient can flow from it to any target
        self._plans: dict[Hashable, _Plan] = {}
        self._gradients: dict[Tensor, list[Tensor]] = {}

    def note(self, declared: Tensor, rewritten: Tensor) -> None:
        if declared in self._targets:
            self._active[rewritten] = True

    def _is_active(self, x: Tensor) -> bool:
        for node in walk.nodes([x], lambda node: node not in self._active):
            passes = (may_be_floating(node) or node.op in (LOOP, VJP)) and node.op is not STOP_GRADIENT
            self._active[node] = passes and any(self._active[each] for each in node.inputs)
        return self._active[x]

    def custom(self, node: Tensor) -> Tensor:
        """The user's `backward` takes and gives whole cotangents."""
        if self._layout.is_per_row(node):
            return node
        middle = len(node.inputs) // 2 + 1
        new = CUSTOM(*node.inputs[:middle], *map(self._part, node.inputs[middle:]))
        return new if self._layout.is_sharded(node) else self._shard.with_whole_cotangent(new)

    def _part(self, cotangent: Tensor) -> Tensor:
        return cotangent if self._layout.is_sharded(cotangent) else self._shard.part_of(cotangent)

    def gradient(self, request: Tensor, position: int) -> Tensor:
        if request not in self._gradients:
            answer = self._within_row if self._layout.is_per_row(request) else self._over_ranks
            self._gradients[request] = answer(*_arguments(request))
        return self._gradients[request][position]

    def _within_row(self, outputs: list[Tensor], seeds: list[Tensor], wrt: list[Tensor]) -> list[Tensor]:
        reached = downstream(walk.nodes(outputs), wrt)
        for node in sorted(reached - set(wrt), key=lambda node: node.serial):
            if node.op is ALL_REDUCE or (node.op is CUSTOM and not self._layout.is_per_row(node)):
                refuse(node, "works on the whole batch, and each row's own gradient is taken through it")
        return _pulled(outputs, seeds, wrt)

    def _over_ranks(self, outputs: list[Tensor], seeds: list[Tensor], wrt: list[Tensor]) -> list[Tensor]:
        plan = self._plan(outputs, seeds, wrt)
        if not plan.outputs:  # no output depends on the rows, as with a weight penalty
            return _pulled(outputs, seeds, wrt)
        gradients = []
        for x, g in zip(wrt, _pulled(plan.outputs, plan.seeds, wrt)):
            g = g if self._layout.is_sharded(x) else self._shard.all_reduce(g)
            g = g if plan.scale is None else self._times(g, plan.scale)
            gradients.append(g + plan.direct[x] if x in plan.direct else g)
        return gradients

    def _times(self, g: Tensor, scale: Tensor) -> Tensor:
        product = g * scale.astype(g.dtype)
        self.scaled[product] = g, scale
        return product

    def _plan(self, outputs: list[Tensor], seeds: list[Tensor], wrt: list[Tensor]) -> _Plan:
        """A gradient request's plan. Equal requests share one, so `compile` still merges their backward passes."""
        is_plain = all(self._layout.is_sharded(x) or (x.op.kind == "leaf" and not x.free) for x in wrt)
        numbers = map(views.literal_value, seeds)
        key = is_plain, *map(id, outputs), *(id(x) if n is None else repr(n) for x, n in zip(seeds, numbers))
        if key not in self._plans:
            plan = self._from_tail(outputs, seeds) if is_plain else None
            self._plans[key] = plan or _Plan(outputs, [*map(self._part, seeds)])
        return self._plans[key]

    def _from_tail(self, outputs: list[Tensor], seeds: list[Tensor]) -> _Plan | None:
        if any(x.free for x in [*outputs, *seeds]):
            return None
        tail = walk.postorder(
            filter(self._is_active, outputs), lambda x: () if x.op is ALL_REDUCE else filter(self._is_active, x.inputs)
        )
        sums = [x for x in tail if is_outside_loops(x) and x.attrs["combine"] == "add"]
        others = set(tail).difference(sums)
        if any(self._layout.is_sharded(x) or x.op in (ALL_REDUCE, CUSTOM) for x in others):
            return None
        leaves = [x for x in tail if x.op.kind == "leaf" and not x.free]
        aliases = {x: views.RESHAPE(x, shape=x.shape) for x in [*sums, *leaves]}  # so that only the tail's uses count
        slopes = _pulled(walk.replace(outputs, aliases, others.__contains__), seeds, [*aliases.values()])
        parts, direct = [x.inputs[0] for x in sums], dict(zip(leaves, slopes[len(sums) :]))
        is_linear = all(x.op is not CUSTOM for x in walk.nodes(parts, self._is_active))  # a user's rule may clip
        if len(sums) == 1 and sums[0].size == 1 and is_linear:
            return _Plan(parts, [ops.ones_like(parts[0])], slopes[0].reshape(()), direct)
        return _Plan(parts, slopes[: len(sums)], None, direct)
