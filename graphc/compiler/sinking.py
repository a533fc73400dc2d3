"""Moving what only a loop's outputs need to after the loop."""

from collections import defaultdict
from collections.abc import Sequence

from graphc import ops
from graphc.compiler.batching import for_all_steps
from graphc.compiler.product_rules import applies_weights, reached_by_gradients
from graphc.graph import sizes, walk
from graphc.graph.context import deriving
from graphc.graph.tensor import Tensor
from graphc.primitives.elementwise import WHERE
from graphc.primitives.loops import AT, LOOP, STACK, TOTAL, Loop, instantiate, lets_work_leave, level


def sink_output_products(outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """A product that no carry needs, such as `h @ Wy`, is done after its loop for all steps at once."""
    nodes = walk.nodes(outputs)
    results: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in nodes:
        if node.op in (STACK, TOTAL) and lets_work_leave(Loop.of(node.inputs[0]).step):
            results[node.inputs[0]].append(node)
    differentiated = set[Tensor]().union(*reached_by_gradients(nodes)) if results else set()
    sunk: dict[Tensor, Tensor] = {}
    for header, group in results.items():
        with deriving(header.source):
            sunk |= _after_loop(header, group, differentiated)
    return sunk


def _after_loop(header: Tensor, results: Sequence[Tensor], differentiated: set[Tensor]) -> dict[Tensor, Tensor]:
    """All the results that follow such a product, or none: a product that some still need would be done twice."""
    loop = Loop.of(header)
    tail = _tail(loop, [result.inputs[1] for result in results])
    results = [result for result in results if result.inputs[1] in tail]
    stacked = {x for node in tail for x in node.inputs if x not in tail and _needs_carry(x, loop)}
    # Sinking stores a product for every step. That is free if a gradient would too, or if an output is as large.
    room = max((sizes.typical(result.inputs[1].size) for result in results if result.op is STACK), default=0)
    if any(applies_weights(x) and x not in differentiated and sizes.typical(x.size) > room for x in tail):
        return {}
    cuts_inner_loop = any(level(x) > loop.scope or x.op is LOOP for x in stacked)
    if cuts_inner_loop or not stacked.isdisjoint(_masked(tail & differentiated)):
        return {}
    stacks = {x: AT(STACK(header, x), loop.step) for x in stacked}
    values = walk.replace([result.inputs[1] for result in results], stacks, tail.__contains__)
    sunk: dict[Tensor, Tensor] = {}
    known: dict[Tensor, Tensor] = {}
    # Inner loops are copied: the originals may have to run before this loop, and the copies run after it.
    for result, value in zip(results, instantiate(values, {loop.step: loop.step})):
        if (whole := for_all_steps(value, loop.step, known)) is None:
            return {}
        sunk[result] = whole if result.op is STACK else ops.sum(whole, 0, whole.dtype)
    return sunk


def _needs_carry(node: Tensor, loop: Loop) -> bool:
    return any(carry in node.free for carry in loop.carries)


def _tail(loop: Loop, values: Sequence[Tensor]) -> set[Tensor]:
    """The products that `values` need and the carries do not, and all that follows from them."""
    recurrent = set(walk.nodes(loop.nexts, lambda x: level(x) >= loop.scope))
    tail: set[Tensor] = set()
    for x in walk.nodes(values, lambda x: level(x) >= loop.scope and x not in recurrent):
        if not tail.isdisjoint(x.inputs) or (applies_weights(x) and level(x) == loop.scope and _needs_carry(x, loop)):
            tail.add(x)
    return tail


def _masked(nodes: set[Tensor]) -> list[Tensor]:
    """What the gradient of a `where` among `nodes` reaches with its mask. It would lose that on the way into a loop."""

    def passes_to(x: Tensor) -> list[Tensor]:
        carries_mask = x in nodes and x.op.kind in ("elementwise", "view")
        return [y for y in x.inputs if y.dtype.kind == "f"] if carries_mask else []

    return walk.postorder([x for x in nodes if x.op is WHERE], passes_to)
