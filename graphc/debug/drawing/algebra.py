"""A graph as one would write it on paper: gradients worked out, and nothing that goes without saying."""

from collections import Counter
from collections.abc import Sequence

from graphc.compiler import differentiate, loop_rules, pipeline, simplify
from graphc.compiler.rewrite import rewrite, rule
from graphc.debug.drawing.labels import index_behind, shown_with
from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.ops.operands import common_shape
from graphc.primitives import elementwise as ew
from graphc.primitives import leaves, reductions, views
from graphc.primitives.lookups import ONE_HOT

_KEPT = (reductions.SOFTMAX, reductions.LOG_SOFTMAX, reductions.LOGSUMEXP, ONE_HOT)


@rule(ew.ADD)
def twice(node: Tensor) -> Tensor | None:
    a, b = node.inputs
    if a is b:
        return 2 * a
    return a.inputs[0] + 2 * b if a.op is ew.ADD and a.inputs[1] is b else None


@rule(ew.MULTIPLY)
def multiply_numbers(node: Tensor) -> Tensor | None:
    a, b = node.inputs
    nested = b.op is ew.MULTIPLY and None not in (views.literal_value(a), views.literal_value(b.inputs[0]))
    return a * b.inputs[0] * b.inputs[1] if nested else None


@rule(ew.MULTIPLY)
def divide_instead(node: Tensor) -> Tensor | None:
    for factor, other in (node.inputs, node.inputs[::-1]):
        inverse = factor.inputs[0] if factor.op is views.BROADCAST else factor
        if inverse.op is ew.DIVIDE and views.literal_value(inverse.inputs[0]) == 1:
            return other / inverse.inputs[1]
    return None


@rule(views.BROADCAST)
def broadcast_scalar(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    scalar = x.op is views.RESHAPE and not x.inputs[0].shape
    return views.broadcast(x.inputs[0], node.shape) if scalar else None


def on_paper(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The stable forms and the loop rules are left out: they would hide the formula that was written."""
    rules, fired = (*simplify.REQUIRED, *simplify.RULES), Counter[str]()
    graph = rewrite(pipeline.prepare(outputs, {}), (*rules, differentiate.expansion()), fired)
    graph = rewrite(graph, (*rules, simplify.drop_marker), fired)
    rules += (simplify.expansion(_KEPT), twice, multiply_numbers, divide_instead, broadcast_scalar)
    return walk.transform(rewrite(graph, rules, fired, loop_rules.drop_dead_carries), _unspoken)


def _unspoken(node: Tensor, inputs: list[Tensor]) -> Tensor:
    if (index := index_behind(node, inputs)) is not None:
        return index
    if node.op is ew.CAST and inputs[0].op is leaves.SIZE:
        return inputs[0]
    if node.op.kind == "elementwise":
        small = [x.inputs[0] if x.op is views.BROADCAST else x for x in inputs]
        inputs = small if common_shape([x.shape for x in small]) == node.shape else inputs
    return shown_with(node, inputs)
