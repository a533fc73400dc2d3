"""Averaging the shards' results: how much each counts, and when that is the only meaning that a graph has."""

from typing import NoReturn

from graphc.errors import GraphcError
from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_tensor
from graphc.optim.accumulation import LEAST_COUNT
from graphc.optim.pooling import Term, pool
from graphc.parallel.batch import Batch
from graphc.parallel.layout import PER_SHARD_HINT, Layout
from graphc.parallel.split import Split
from graphc.parallel.step import DeclaredStep, downstream
from graphc.primitives.elementwise import MAXIMUM
from graphc.primitives.leaves import INPUT, SIZE
from graphc.primitives.views import literal_value


def default_weight(step: DeclaredStep, batch: Batch) -> Tensor:
    """What the loss is the mean of, such as the labels that are not ignored. Failing that, the number of rows."""
    counts = (term.count for term in _loss_terms(step) if term.kind == "mean" and _reads_data(term.count))
    return next(counts, as_tensor(batch.size))


def accumulated_counts(step: DeclaredStep) -> list[Tensor]:
    """The counts by which an optimizer weights the calls that it accumulates. Their floor tells them apart."""
    return [x for x in step.nodes if x.op is MAXIMUM and literal_value(x.inputs[1]) == LEAST_COUNT]


def is_built_in(batch: Batch, split: bool, weight: Tensor | None) -> bool:
    """Whether the graph has a shard's size or count built in, so that one process could not run it on the batch."""
    counted_from = [] if weight is None or split else walk.nodes([weight])
    is_fed_a_count = any(x.op is INPUT and not batch.axes(x) for x in counted_from)
    return bool(batch.tie) or not batch.is_fed or is_fed_a_count


def require_harmless(split: Split, batch: Batch, weight: Tensor | None) -> None:
    """Refuse a graph in which averaging over shards visibly differs from one process's result."""
    layout = Layout(batch, split.nodes)
    reductions = [*filter(layout.reduces_rows, split.nodes)]
    fed_back = set(walk.nodes(filter(layout.is_sharded, downstream(split.nodes, reductions))))
    for x in [*filter(fed_back.__contains__, reductions), *split.statistics.values()]:
        _refuse(x, "takes a statistic of the batch")
    terms = _loss_terms(split.step) if weight is None else []
    for term in terms:
        if term.kind != "mean" or len(terms) > 1:
            _refuse(term.value, "makes a loss that is not a single mean")


def _refuse(x: Tensor, what: str) -> NoReturn:
    raise GraphcError(
        f"the line {x.source} {what}, but the graph has a shard's size or count built in, so the ranks cannot give "
        f"one process's result: give the batch a named size, and leave it free. {PER_SHARD_HINT}"
    )


def _loss_terms(step: DeclaredStep) -> list[Term]:
    """The terms that read the data, of all the scalars that the params' gradients are taken of."""
    requests = dict.fromkeys(gradient.inputs[0] for gradient in step.gradients)
    losses = dict.fromkeys(x for each in requests for x in each.inputs[: each.attrs["count"]] if x.size == 1)
    return [term for loss in losses for term in pool(loss).terms if _reads_data(term.value)]


def _reads_data(x: Tensor) -> bool:
    return any(node.op in (INPUT, SIZE) for node in walk.nodes([x]))
