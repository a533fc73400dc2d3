"""Rewriting one process's graph for a rank that holds some of the rows.

Each tensor keeps its meaning: one with rows is this rank's slice of it, and any other has one process's value.
So reductions over the rows get an all-reduce, and sizes and positions are those of the whole batch.
"""

from collections.abc import Sequence

from graphc.compiler import stabilise
from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.ops.elementwise import checked
from graphc.parallel.backward import Backward
from graphc.parallel.batch import Batch
from graphc.parallel.layout import Layout, table_of
from graphc.parallel.shard import Shard
from graphc.primitives import views
from graphc.primitives.elementwise import DIVIDE, EXP, LOG, MAXIMUM
from graphc.primitives.leaves import IOTA, SIZE
from graphc.primitives.lookups import SCATTER
from graphc.primitives.loops import AT, LOOP
from graphc.primitives.markers import CUSTOM, GRADIENT, REQUIRE, STOP_GRADIENT
from graphc.primitives.reductions import COMBINE, LOG_SOFTMAX, LOGSUMEXP, SOFTMAX, SUM

_SOFTMAX_FORMS = {
    LOG: (stabilise.log_of_softmax, stabilise.log_of_sum_of_exp),
    DIVIDE: (stabilise.spelled_out_softmax,),
}


def with_reductions_exposed(graph: Sequence[Tensor], batch: Batch) -> list[Tensor]:
    """Any softmax over the rows as maxima and sums. Stable forms go first, as an all-reduce would hide them."""

    def is_softmax(node: Tensor) -> bool:
        return node.op in (SOFTMAX, LOG_SOFTMAX, LOGSUMEXP) and batch.is_in(node.inputs[0].shape[-1])

    def is_sum_of_exp(node: Tensor) -> bool:
        return node.op is SUM and node.inputs[0].op is EXP and batch.axes(node) != batch.axes(node.inputs[0])

    def stable(node: Tensor, inputs: list[Tensor]) -> Tensor:
        node = walk.with_inputs(node, inputs)
        forms = (rule.apply(node) for rule in _SOFTMAX_FORMS.get(node.op, ()))
        return next((form for form in forms if form is not None), node)

    def expanded(node: Tensor, inputs: list[Tensor]) -> Tensor:
        return node.op.expand(*inputs) if node.op.expand and is_softmax(node) else walk.with_inputs(node, inputs)

    if not any(is_softmax(node) or is_sum_of_exp(node) for node in walk.nodes(graph)):
        return list(graph)
    return walk.transform(walk.transform(graph, stable), expanded)


class Partition:
    """A graph rewritten to run on one rank's rows, with all-reduces where rows meet.

    graph: the rewritten tensors.
    checks: scalars that raise unless the whole batch is large enough, as for batch norm. A shard need not be.
    scaled: see `Backward`.
    """

    def __init__(self, graph: Sequence[Tensor], layout: Layout, shard: Shard) -> None:
        self._layout, self._batch, self._shard = layout, layout.batch, shard
        self._backward = Backward(graph, layout, shard)
        self.scaled = self._backward.scaled
        self.checks: list[Tensor] = []
        self.graph = walk.transform(graph, self._changed)

    def _changed(self, node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op not in (AT, LOOP):
            inputs = [AT(self._positions(x), x) if self._layout.is_row_step(x) else x for x in inputs]
        new = self._rewritten(node, inputs)
        self._backward.note(node, new)
        return new

    def _rewritten(self, node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is SIZE and self._batch.is_in(node.attrs["size"], smallest=0):
            return self._shard.whole(node.attrs["size"])
        if node.op is IOTA and self._layout.is_sharded(node):
            return views.reshape(self._positions(node), node.shape)
        if node.op is REQUIRE and self._check_whole_batch(node):
            return inputs[0]
        if node.op is GRADIENT:
            return self._backward.gradient(inputs[0], node.attrs["position"])
        if node.op is CUSTOM:
            return self._backward.custom(walk.with_inputs(node, inputs))
        if self._layout.indexes_rows(node):
            factors = self._layout.factors(table_of(node))
            inputs[1] = self._shard.local(inputs[1], *factors, strict=not _is_last_writer(node.inputs[1]))
        new = walk.with_inputs(node, inputs)
        return self._combined(new) if self._layout.reduces_rows(node) else new

    def _positions(self, x: Tensor) -> Tensor:
        return self._shard.positions(*self._layout.factors(x))

    def _check_whole_batch(self, node: Tensor) -> bool:
        left, right, equal, problem, error = node.attrs["check"]
        if equal or not self._batch.is_in(left, right):
            return False
        rows, ok = self._shard.whole(self._batch.size), self._shard.whole(left - right) >= 0
        text = problem.replace("{", "{{").replace("}", "}}") + f", with {self._batch.name} = {{value}}"
        self.checks.append(checked(rows, ok, 0, error, text))
        return True

    def _combined(self, part: Tensor) -> Tensor:
        combine = COMBINE.get(part.op, part.attrs.get("combine", "add"))
        if combine == "add" or part.dtype.kind != "f":
            return self._shard.all_reduce(part, combine)
        ties = SUM((part.inputs[0] == part).astype(part.dtype), axes=part.attrs["axes"])
        return self._shard.all_reduce(part, combine, STOP_GRADIENT(ties))


def _is_last_writer(indices: Tensor) -> bool:
    """Whether these are the indices of `.at[].set`. Where nothing is written they are 0, and the result is unused."""
    return indices.op is MAXIMUM and indices.inputs[0].op is SCATTER and indices.inputs[0].attrs["combine"] == "maximum"
