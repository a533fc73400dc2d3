"""The pipeline: from a declared graph to one that holds only what backends compute, in named stages."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from graphc.compiler import (
    branches,
    differentiate,
    early_exit,
    layout_rules,
    loop_rules,
    product_rules,
    simplify,
    sinking,
    sparse_rules,
    stabilise,
)
from graphc.compiler.rewrite import Rule, rewrite
from graphc.graph import sizes, walk
from graphc.graph.primitive import Primitive, rebuild
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.graph.variable import VARIABLE
from graphc.primitives.leaves import INPUT
from graphc.primitives.lookups import LAST_OCCURRENCE, PUT, SCATTER
from graphc.primitives.loops import ARGUMENT, LOOP
from graphc.primitives.markers import ATTACH, GUARD, MARK, REQUIRE, ROWWISE, VJP

Graph = Sequence[Tensor]
Stage = Callable[[Graph, Counter[str]], Graph]  # it counts the rules that it applies
Stages = Mapping[str, Stage]

_SIMPLIFY = (*simplify.REQUIRED, *simplify.RULES)
_SPLIT = (*_SIMPLIFY, product_rules.put_weights_on_the_right, product_rules.split_concatenated_operand)


def run_passes(graph: Graph, stages: Stages, fired: Counter[str], until: str | None = None) -> list[Tensor]:
    """A prepared graph after all the stages, or after the one named `until`."""
    for name, stage in stages.items():
        graph = stage(graph, fired)
        if name == until:
            break
    return list(graph)


def _stabilise(graph: Graph, fired: Counter[str]) -> Graph:
    return rewrite(graph, (*simplify.REQUIRED, *stabilise.RULES), fired)


def _control_flow(graph: Graph, fired: Counter[str]) -> Graph:
    graph = early_exit.end_loops_early(graph)
    if _holds(graph, PUT, SCATTER):  # before a branch copies the whole table, or a gradient selects from all of it
        graph = rewrite(graph, (*simplify.REQUIRED, sparse_rules.select_written_rows), fired)
    return branches.make_branches(graph)


def _optimize_forward(graph: Graph, fired: Counter[str]) -> Graph:
    if _differentiates_inside_loop(graph):
        return graph
    return _optimize_loops(rewrite(graph, _SPLIT, fired), product_rules.multiply_table_first, fired)


def _differentiate(graph: Graph, fired: Counter[str]) -> Graph:
    return rewrite(graph, (*_SIMPLIFY, differentiate.expansion()), fired, differentiate.merge_gradient_requests)


def _optimize_backward(graph: Graph, fired: Counter[str]) -> Graph:
    graph = rewrite(graph, (*_SPLIT, simplify.drop_marker), fired)
    return _optimize_loops(graph, product_rules.multiply_table_before_loop, fired)


def _sparse_updates(graph: Graph, fired: Counter[str]) -> Graph:
    rules = (*_SIMPLIFY, sparse_rules.update_only_touched_rows)
    return rewrite(graph, rules, fired) if _holds(graph, ROWWISE) else graph


def _expand(graph: Graph, fired: Counter[str], keep: Collection[Primitive] = ()) -> Graph:
    """The last rules that move work, while composite ops are spelled out."""
    rules = (*_moves(), loop_rules.hoist_before_broadcast, simplify.expansion({LAST_OCCURRENCE, *keep}))
    return rewrite(graph, (*rules, *layout_rules.RULES), fired)


def _writes_in_place(graph: Graph, fired: Counter[str]) -> Graph:
    """It comes last, since hoisting its lookups would give each step a table of its own."""
    rules = (*_SIMPLIFY, *sparse_rules.RULES, simplify.expansion(()))
    return rewrite(graph, rules, fired) if _holds(graph, PUT, SCATTER, LAST_OCCURRENCE) else graph


OPTIMIZED: Stages = {
    "stabilise": _stabilise,
    "control flow": _control_flow,
    "optimize forward": _optimize_forward,
    "differentiate": _differentiate,
    "optimize backward": _optimize_backward,
    "sparse updates": _sparse_updates,
    "expand": _expand,
    "writes in place": _writes_in_place,
}
UNOPTIMIZED: Stages = {
    "stabilise": _stabilise,
    "differentiate": lambda graph, fired: rewrite(graph, (*simplify.REQUIRED, differentiate.expansion()), fired),
    "expand": lambda graph, fired: rewrite(graph, (*simplify.REQUIRED, simplify.expansion(())), fired),
}


def portable(keep: Collection[Primitive]) -> Stages:
    """The stages for another runtime: no conditional loops and no writes in place, and the composite ops in `keep`."""
    own = (_control_flow, _sparse_updates, _writes_in_place)
    stages = {name: stage for name, stage in OPTIMIZED.items() if stage not in own}
    return stages | {"expand": functools.partial(_expand, keep=keep)}


def _moves() -> tuple[Rule, ...]:
    return *_SIMPLIFY, product_rules.one_hot_product_is_lookup, *loop_rules.batching(), *loop_rules.RULES


def _optimize_loops(graph: Graph, table_rule: Rule, fired: Counter[str]) -> Graph:
    graph = rewrite(graph, (*_moves(), table_rule), fired, product_rules.merge_sibling_products)
    if not _holds(graph, LOOP):
        return graph
    graph = rewrite(graph, _moves(), fired, loop_rules.drop_dead_carries)
    return rewrite(graph, _moves(), fired, sinking.sink_output_products)


def _holds(graph: Graph, *ops: Primitive) -> bool:
    return any(node.op in ops for node in walk.nodes(graph))


def _differentiates_inside_loop(graph: Sequence[Tensor]) -> bool:
    """Such a gradient needs the body as it was declared, so the loops are optimised only afterwards."""
    return any(node.op is VJP and node.free for node in walk.nodes(graph))


def prepare(graph: Sequence[Tensor], known: Mapping[str, Dim], smallest: int = 1) -> list[Tensor]:
    """Put in the `known` sizes, drop the requests that `compile` has read, and mark what gradients are for.

    Every size that is still named may be taken to be at least `smallest`.
    """
    requests = [node for node in walk.nodes(graph) if node.op is VJP]
    sources = {x for request in requests for x in request.inputs[2 * request.attrs["count"] :]}
    marked = {x for x in sources if x.op not in (INPUT, VARIABLE, ARGUMENT)}

    def change(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op in (REQUIRE, ATTACH, GUARD):
            new = inputs[0]
        else:
            attrs = {key: sizes.map_dims(bind, value) for key, value in node.attrs.items()}
            new = walk.with_inputs(node, inputs) if attrs == node.attrs else rebuild(node, *inputs, **attrs)
        return MARK(new, identity=id(node)) if node in marked else new

    def bind(size: sizes.Size) -> Dim:
        return sizes.substitute(size, known, smallest)

    return walk.transform(graph, change)
