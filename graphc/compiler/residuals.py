"""Which forward values a backward loop saves, and which it computes again."""

from collections.abc import Callable, Sequence

from graphc.compiler.schedule import Region
from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.primitives.lookups import TAKE
from graphc.primitives.loops import AT, STACK, instantiate, scope_of
from graphc.primitives.markers import BRANCH, GATE, MARK, STOP_GRADIENT
from graphc.primitives.tuples import RESULT


def read_from_backward(
    values: Sequence[Tensor], region: Region, step: Tensor, element: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """`values`, with each forward value in them replaced by something that the backward loop can read.

    `step` is the forward step that it is at, and `element` gives that step's part of a stack.
    A value is saved, as one more output of the forward loop, unless it follows cheaply from those that
    are saved already. So no product or reduction runs twice, and little goes through memory.
    """
    loop = region.loop
    header = region.results[0].inputs[0]
    forward = [item for item in region.body.items if isinstance(item, Tensor)]
    declared = set(forward)

    def in_body(node: Tensor) -> bool:
        return any(scope_of(argument) == loop.scope for argument in node.free)

    def is_forward(node: Tensor) -> bool:
        if node.op is RESULT:  # a gradient rule may take results that the forward pass did not
            return node.inputs[0] in declared
        return node in declared or (node.op.kind == "loop" and node.inputs[0] in inner_loops)

    inner_loops = {item.results[0].inputs[0] for item in region.body.items if isinstance(item, Region)}
    reached = walk.postorder(values, lambda node: node.inputs if in_body(node) and not is_forward(node) else ())
    needed = dict.fromkeys(_under_views(node) for node in reached if in_body(node) and is_forward(node))
    if loop.recomputes:
        state = {carry: element(STACK(header, carry)) for carry in loop.carries}
        again = instantiate(list(needed), state | {loop.step: step})
        return walk.replace(values, dict(zip(needed, again)), in_body)
    saved = [node for node in needed if node not in declared and in_body(node)]  # results of inner loops and tuples
    available = {loop.step, *saved}
    for node in sorted(forward, key=lambda node: bool(node.inputs)):  # the carries first
        if node in available:
            continue
        if _is_cheap(node) and all(x in available or not in_body(x) for x in node.inputs):
            available.add(node)
        elif node in needed:
            available.add(node)
            saved.append(node)
    replacements = {node: element(STACK(header, node)) for node in saved}
    return walk.replace(values, replacements | {loop.step: step}, in_body)


def _under_views(node: Tensor) -> Tensor:
    """Save what a view looks at, unless the view is the smaller."""
    while node.op.kind == "view" and node.op.name not in ("slice", "concat"):
        node = node.inputs[0]
    return node


def _is_cheap(node: Tensor) -> bool:
    return node.op.kind in ("elementwise", "view") or node.op in (AT, TAKE, MARK, GATE, BRANCH, STOP_GRADIENT)
