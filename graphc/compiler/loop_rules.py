"""Rewrites that move work out of loops: before them where it needs no carry, after them where it only sums."""

from collections import defaultdict
from collections.abc import Sequence

from graphc import ops
from graphc.compiler.batching import for_all_steps, own_step
from graphc.compiler.rewrite import Rule, rule
from graphc.graph import walk
from graphc.graph.context import deriving
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor
from graphc.primitives import views
from graphc.primitives.elementwise import ADD, NEGATIVE, SUBTRACT, WHERE
from graphc.primitives.lookups import SCATTER, TAKE
from graphc.primitives.loops import ARGUMENT, AT, FINAL, LOOP, STACK, TOTAL, Loop, data_flow, level
from graphc.primitives.matmul import MATMUL
from graphc.primitives.reductions import SUM
from graphc.primitives.views import BROADCAST, CONCAT, RESHAPE, RESIZE, SLICE, TRANSPOSE


def batching() -> tuple[Rule, ...]:
    """Rules for one pass. They remember what they have batched, or a deep body would take quadratic time."""
    known: dict[Tensor, dict[Tensor, Tensor]] = defaultdict(dict)

    @rule(MATMUL, TAKE)
    def hoist(node: Tensor) -> Tensor | None:
        """A product or lookup that needs no carry is done for all steps at once. Cheap work stays inside."""
        step = own_step(node)
        whole = None if step is None else for_all_steps(node, step, known[step])
        return None if step is None or whole is None else AT(whole, step)

    @rule(STACK)
    def stack_without_loop(node: Tensor) -> Tensor | None:
        """An output that needs no carry needs no loop. This is what vectorises `vmap`."""
        loop, value = Loop.of(node.inputs[0]), node.inputs[1]
        if level(value) < loop.scope:
            return views.broadcast(value, node.shape)
        return None if own_step(value) is None else for_all_steps(value, loop.step, known[loop.step])

    return hoist, stack_without_loop


@rule(BROADCAST)
def hoist_before_broadcast(node: Tensor) -> Tensor | None:
    """Work that a step shares among its rows, such as a random key, would stop threads from splitting those rows.

    It is only safe once gradients are taken, as the mask of a `where` does not leave a loop.
    """
    source = value = node.inputs[0]
    while source.op.kind == "view" and source.op is not CONCAT:
        source = source.inputs[0]
    step = None if source.op in (AT, ARGUMENT) else own_step(value)
    whole = None if step is None else for_all_steps(value, step)
    return None if step is None or whole is None else views.broadcast(AT(whole, step), node.shape)


@rule(STACK)
def view_after_stacking(node: Tensor) -> Tensor | None:
    loop, value = node.inputs
    if value.op not in (RESHAPE, RESIZE, TRANSPOSE, BROADCAST):
        return None
    assert value.op.batch is not None
    return value.op.batch(value, STACK(loop, value.inputs[0]))


@rule(FINAL)
def accumulator_is_total(node: Tensor) -> Tensor | None:
    """A carry that only adds up, such as a loss, becomes a sum over the steps."""
    header, carry = node.inputs
    loop = Loop.of(header)
    following = loop.nexts[loop.position(carry)]
    if following.op is not ADD or node.dtype.kind != "f":
        return None
    for kept, term in (following.inputs, following.inputs[::-1]):
        if kept is carry and carry not in term.free:
            return loop.initials[loop.position(carry)] + TOTAL(header, term)
    return None


@rule(TOTAL)
def total_of_invariant(node: Tensor) -> Tensor | None:
    loop, value = Loop.of(node.inputs[0]), node.inputs[1]
    return value * loop.length if level(value) < loop.scope else None


@rule(TOTAL)
def total_of_products(node: Tensor) -> Tensor | None:
    """A weight's gradient becomes one product over all steps."""
    loop, value = node.inputs
    if value.op is not MATMUL or Loop.of(loop).recomputes:
        return None
    a, b = (STACK(loop, x) for x in value.inputs)
    depth, last = a.shape[0] * a.shape[-1], a.ndim - 1
    a = views.reshape(views.move_axis(a, 0, last - 1), (*value.shape[:-1], depth))
    b = views.reshape(views.move_axis(b, 0, last - 2), (*value.shape[:-2], depth, value.shape[-1]))
    return MATMUL(a, b)


@rule(TOTAL)
def total_of_scatters(node: Tensor) -> Tensor | None:
    """A table's gradient becomes one scatter over all steps."""
    loop, value = node.inputs
    if value.op is not SCATTER or Loop.of(loop).recomputes:
        return None
    return rebuild(value, *(STACK(loop, x) for x in value.inputs))


@rule(TOTAL)
def total_of_gated(node: Tensor) -> Tensor | None:
    """A step that `cond` or `while_loop` skips gets zeros as factors, so that the sum can still leave the loop."""
    header, value = node.inputs
    if value.op is not WHERE or value.inputs[0].op is not BROADCAST or views.literal_value(value.inputs[2]) != 0:
        return None
    (wanted,), term = value.inputs[0].inputs, value.inputs[1]
    if wanted.ndim or not (term.op in (MATMUL, SCATTER) or _is_linear(term)):
        return None
    return TOTAL(header, rebuild(term, *(ops.where(wanted, x, 0) if x.dtype.kind == "f" else x for x in term.inputs)))


def _is_linear(x: Tensor) -> bool:
    return x.op in (ADD, SUBTRACT, NEGATIVE) or (x.op.kind == "view" and x.op is not SLICE)


@rule(TOTAL)
def total_before_linear(node: Tensor) -> Tensor | None:
    """Linear ops follow the sum over steps. A sum over the batch would tie the rows of a step together."""
    header, value = node.inputs
    scope = Loop.of(header).scope
    totals: dict[Tensor, Tensor] = {}

    def moved(x: Tensor) -> Tensor:
        return rebuild(x, *(totals[y] if y in totals else TOTAL(header, y) for y in x.inputs))

    # A sum of terms is split only where that lets one of them leave the loop.
    for x in walk.nodes([value], lambda x: level(x) >= scope and _is_linear(x)):
        if any(y in totals or y.op in (MATMUL, SCATTER, SUM) for y in x.inputs):
            totals[x] = moved(x)
    if value in totals:
        return totals[value]
    return moved(value) if value.op is SUM or (_is_linear(value) and value.op not in (ADD, SUBTRACT)) else None


def drop_dead_carries(outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    headers = [node for node in walk.nodes(outputs) if node.op is LOOP]
    live = set(walk.postorder(outputs, data_flow(headers)))
    smaller = {}
    for header in headers:
        loop = Loop.of(header)
        kept = [i for i, carry in enumerate(loop.carries) if carry in live]
        if len(kept) < len(loop.carries):
            carries, initials, nexts = ([part[i] for i in kept] for part in loop[1:4])
            with deriving(header.source):
                smaller[header] = Loop(loop.step, carries, initials, nexts, loop.reverse).node()
    return smaller


RULES: tuple[Rule, ...] = (
    view_after_stacking,
    accumulator_is_total,
    total_of_invariant,
    total_of_products,
    total_of_scatters,
    total_of_gated,
    total_before_linear,
)
