"""Rewrites that leave a recurrent step with as few matrix products as it can have, however it was spelled."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

from graphc import ops
from graphc.compiler.rewrite import rule
from graphc.graph import sizes, walk
from graphc.graph.context import deriving
from graphc.graph.tensor import Tensor
from graphc.primitives import views
from graphc.primitives.elementwise import ADD
from graphc.primitives.leaves import IOTA
from graphc.primitives.lookups import ONE_HOT, TAKE, last_writer
from graphc.primitives.loops import data_flow, level, scope_of
from graphc.primitives.markers import STOP_GRADIENT, VJP
from graphc.primitives.matmul import MATMUL
from graphc.primitives.tuples import may_be_floating
from graphc.primitives.views import CONCAT, RESHAPE, TRANSPOSE


def applies_weights(node: Tensor) -> bool:
    """Whether a product in a loop multiplies rows by a matrix that stays the same from step to step."""
    return node.op is MATMUL and node.ndim == 2 and level(node.inputs[1]) < level(node.inputs[0])


@rule(MATMUL)
def put_weights_on_the_right(node: Tensor) -> Tensor | None:
    """`W @ h` becomes `(h.T @ W.T).T`, so that the other rules know one form."""
    a, b = node.inputs
    return MATMUL(b.T, a.T).T if node.ndim == 2 and level(a) < level(b) else None


def _parts(x: Tensor, axis: int) -> list[Tensor]:
    """What `x` was concatenated from along `axis`, seen through transposes and reshapes."""
    if x.op is CONCAT and x.attrs["axis"] == axis:
        return list(x.inputs)
    if x.op is TRANSPOSE:
        return [views.transpose(part, x.attrs["axes"]) for part in _parts(x.inputs[0], x.attrs["axes"][axis])]
    if x.op is RESHAPE:
        (source,), after = x.inputs, sizes.product(x.shape[axis + 1 :])
        for old, size in enumerate(source.shape):
            if size == x.shape[axis] and sizes.product(source.shape[old + 1 :]) == after:
                found = _parts(source, old)
                return [views.reshape(part, views.with_size(x.shape, axis, part.shape[old])) for part in found]
    return [x]


def _looked_up(x: Tensor) -> Tensor | None:
    """The lookup or one-hot that the rows of the matrix `x` are."""
    source = x
    while source.op is RESHAPE:
        source = source.inputs[0]
    rows = source.op is ONE_HOT or (source.op is TAKE and source.inputs[0].ndim == 2)
    return source if rows and source.shape[-1] == x.shape[-1] else None


@rule(MATMUL)
def split_concatenated_operand(node: Tensor) -> Tensor | None:
    """`concat([h, x]) @ W` becomes `h @ W[:H] + x @ W[H:]`, so that the second product can leave the loop."""
    if not applies_weights(node):
        return None
    rows, weights = node.inputs

    def fate(part: Tensor) -> object:
        if _looked_up(part) is not None:
            return id(part)
        own = [argument for argument in part.free if scope_of(argument) == level(rows)]
        return "stays" if any("length" not in argument.attrs for argument in own) else len(own)

    groups = [views.concat(list(group), 1) for _, group in itertools.groupby(_parts(rows, 1), fate)]
    if len(groups) == 1:
        return None
    starts = itertools.accumulate((group.shape[1] for group in groups), initial=0)
    products = [MATMUL(x, views.narrow(weights, 0, start, x.shape[1])) for x, start in zip(groups, starts)]
    return functools.reduce(ADD, products)


def merge_sibling_products(outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """`h @ Wi`, `h @ Wf` and so on become slices of one product."""
    nodes = walk.nodes(outputs)
    products = list(filter(applies_weights, nodes))
    # Merged with one that gets a gradient, a product that gets none would be given zeros, and 0 * inf is NaN.
    reached = reached_by_gradients(nodes) if products else []
    families: dict[tuple[Tensor, tuple[bool, ...]], list[Tensor]] = defaultdict(list)
    for node in products:
        families[node.inputs[0], tuple(node in each for each in reached)].append(node)
    merged: dict[Tensor, Tensor] = {}
    for (rows, _), siblings in families.items():
        if len(siblings) > 1:
            with deriving(siblings[0].source):
                whole = MATMUL(rows, views.concat([node.inputs[1] for node in siblings], 1))
                starts = itertools.accumulate((node.shape[1] for node in siblings), initial=0)
                merged |= {x: views.narrow(whole, 1, start, x.shape[1]) for x, start in zip(siblings, starts)}
    return merged


def reached_by_gradients(nodes: Sequence[Tensor]) -> list[set[Tensor]]:
    """For each gradient that is still to be taken, the nodes that it can flow to."""
    sources = data_flow(nodes)

    def floating_sources(node: Tensor) -> list[Tensor]:
        return [] if node.op is STOP_GRADIENT else [x for x in sources(node) if may_be_floating(x)]

    requests = {node.inputs[: node.attrs["count"]] for node in nodes if node.op is VJP}
    return [set(walk.postorder(outputs, floating_sources)) for outputs in requests]


@rule(MATMUL)
def one_hot_product_is_lookup(node: Tensor) -> Tensor | None:
    source = _looked_up(node.inputs[0]) if node.ndim == 2 else None
    if source is None or source.op is not ONE_HOT:
        return None
    return views.reshape(TAKE(node.inputs[1], source.inputs[0]), node.shape)


def _small_table(node: Tensor) -> tuple[Tensor, Tensor] | None:
    """The table and indices of `table[i] @ W`, if the table has fewer rows than are looked up."""
    source = _looked_up(node.inputs[0]) if node.ndim == 2 else None
    if source is None or source.op is not TAKE:
        return None
    table, indices = source.inputs
    outer = max(level(table), level(node.inputs[1]))
    loops = {scope_of(argument) for argument in indices.free if scope_of(argument) > outer}
    lookups = sizes.typical(indices.size) * _TYPICAL_STEPS ** len(loops)
    return (table, indices) if sizes.typical(table.shape[0]) < lookups else None


_TYPICAL_STEPS = 200


@rule(MATMUL)
def multiply_table_first(node: Tensor) -> Tensor | None:
    """`table[i] @ W` becomes `(table @ W)[i]`. Unread rows are zeroed, or a NaN in one would reach W's gradient."""
    found = _small_table(node)
    if found is None or found[1].free:
        return None
    table, indices = found if isinstance(found[1].size, int) else _no_larger_than_needed(*found)
    read = ops.where(last_writer(indices, table.shape[0])[:, None] >= 0, table, 0)
    return views.reshape(TAKE(MATMUL(read, node.inputs[1]), indices), node.shape)


def _no_larger_than_needed(table: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The same lookup. In a call with fewer indices than rows, the table is just the rows that they name."""
    count, flat = indices.size, indices.flatten()
    kept, few = sizes.smaller(table.shape[0], count), ops.less(count, ops.asarray(table.shape[0]))
    rows = ops.where(few, views.narrow(flat, 0, 0, kept), IOTA(size=kept))
    return TAKE(table, rows), ops.where(few, IOTA(size=count), flat)


@rule(MATMUL)
def multiply_table_before_loop(node: Tensor) -> Tensor | None:
    """The same for indices that a loop computes, as in sampling. It is only safe once gradients are taken."""
    found = _small_table(node)
    return None if found is None else views.reshape(TAKE(MATMUL(found[0], node.inputs[1]), found[1]), node.shape)
