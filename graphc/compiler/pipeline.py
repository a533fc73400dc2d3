"""The passes, in order."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from graphc.compiler import differentiate, layout_rules, loop_rules, product_rules, simplify, sinking, stabilise
from graphc.compiler.rewrite import Rule, rewrite
from graphc.graph import sizes, walk
from graphc.graph.primitive import Primitive, rebuild
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.graph.variable import VARIABLE
from graphc.primitives.leaves import INPUT
from graphc.primitives.loops import ARGUMENT
from graphc.primitives.markers import ATTACH, GUARD, MARK, REQUIRE, VJP

_SIMPLIFY = (*simplify.REQUIRED, *simplify.RULES)
_SPLIT = (*_SIMPLIFY, product_rules.put_weights_on_the_right, product_rules.split_concatenated_operand)


def _moves() -> tuple[Rule, ...]:
    return *_SIMPLIFY, product_rules.one_hot_product_is_lookup, *loop_rules.batching(), *loop_rules.RULES


def run_passes(
    graph: Sequence[Tensor], optimize: bool, fired: Counter[str], keep: Collection[Primitive] = ()
) -> list[Tensor]:
    """From a prepared graph to one that holds only what backends compute, and the composite ops in `keep`."""
    expand = simplify.expansion(keep)
    graph = rewrite(graph, (*simplify.REQUIRED, *stabilise.RULES), fired)
    if not optimize:
        graph = rewrite(graph, (*simplify.REQUIRED, differentiate.expansion()), fired)
        return rewrite(graph, (*simplify.REQUIRED, expand), fired)
    if not _differentiates_inside_loop(graph):
        graph = _optimise_loops(graph, product_rules.multiply_table_first, fired)
    graph = rewrite(graph, (*_SIMPLIFY, differentiate.expansion()), fired, differentiate.merge_gradient_requests)
    graph = _optimise_loops(graph, product_rules.multiply_table_before_loop, fired, late=True)
    return rewrite(graph, (*_moves(), loop_rules.hoist_before_broadcast, expand, *layout_rules.RULES), fired)


def _optimise_loops(graph: Sequence[Tensor], table_rule: Rule, fired: Counter[str], late: bool = False) -> list[Tensor]:
    graph = rewrite(graph, (*_SPLIT, simplify.drop_marker) if late else _SPLIT, fired)
    graph = rewrite(graph, (*_moves(), table_rule), fired, product_rules.merge_sibling_products)
    graph = rewrite(graph, _moves(), fired, loop_rules.drop_dead_carries)
    return rewrite(graph, _moves(), fired, sinking.sink_output_products)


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
