"""Rewrites that move work out of loops: before them where it needs no carry, after them where it only sums."""

from collections import defaultdict
from collections.abc import Sequence

from graphc import ops
from graphc.compiler.batching import for_all_steps, own_step
from graphc.compiler.early_exit import is_capacity
from graphc.compiler.rewrite import Rule, rule
from graphc.graph import sizes, walk
from graphc.graph.context import deriving
from graphc.graph.dtypes import BOOL
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor
from graphc.primitives import views
from graphc.primitives.elementwise import ADD, NEGATIVE, SUBTRACT, WHERE
from graphc.primitives.leaves import IOTA
from graphc.primitives.lookups import SCATTER, TAKE, is_scatter_add
from graphc.primitives.loops import (
    ARGUMENT,
    AT,
    FINAL,
    LOOP,
    STACK,
    TOTAL,
    Loop,
    Mode,
    data_flow,
    lets_work_leave,
    level,
    new_argument,
    new_index,
    scope_of,
    trips,
)
from graphc.primitives.matmul import MATMUL
from graphc.primitives.reductions import MAX, MIN, SUM
from graphc.primitives.views import BROADCAST, CONCAT, RESHAPE, RESIZE, SLICE, TRANSPOSE

_CHUNK_DEPTH = 256  # rows in a product, from which adding its result to a total costs little beside it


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
    if step is not None and _picks_among_sums(value):
        return None
    whole = None if step is None else for_all_steps(value, step)
    return None if step is None or whole is None else views.broadcast(AT(whole, step), node.shape)


def _picks_among_sums(value: Tensor) -> bool:
    """A maximum is found again by equality, as in `argmax`. A second copy of the sums might round differently."""
    nodes = walk.nodes([value], lambda x: level(x) >= level(value))
    return any(x.op in (MAX, MIN) for x in nodes) and any(x.op is SUM and x.dtype.kind == "f" for x in nodes)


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
    return value * loop.length if level(value) < loop.scope and not loop.is_conditional else None


@rule(TOTAL)
def total_of_products(node: Tensor) -> Tensor | None:
    """A weight's gradient becomes one product over all steps."""
    loop, value = node.inputs
    if value.op is not MATMUL or not lets_work_leave(Loop.of(loop).step):
        return None
    a, b = (STACK(loop, x) for x in value.inputs)
    depth, last = a.shape[0] * a.shape[-1], a.ndim - 1
    a = views.reshape(views.move_axis(a, 0, last - 1), (*value.shape[:-1], depth))
    b = views.reshape(views.move_axis(b, 0, last - 2), (*value.shape[:-2], depth, value.shape[-1]))
    return MATMUL(a, b)


@rule(TOTAL)
def total_of_taken_products(node: Tensor) -> Tensor | None:
    """The same where only the call knows which steps count: in a `while_loop`, or a `cond` in a scan."""
    header, value = node.inputs
    loop, inner = Loop.of(header), value.inputs[0] if _is_conditional_total(value) else None
    product = value if inner is None else value.inputs[1]
    if product.op is not MATMUL or product.ndim != 2 or sizes.typical(product.inputs[1].shape[0]) >= _CHUNK_DEPTH:
        return None
    factors = [product.inputs[0].mT, product.inputs[1]]
    if inner is None and loop.is_conditional and is_capacity(loop.length):  # otherwise stacks would have no bound
        return _product_in_chunks([STACK(header, x) for x in factors], IOTA(size=loop.length), trips(header))
    if inner is None or not Loop.of(inner).is_branch or not lets_work_leave(loop.step):
        return None
    taken = STACK(header, Loop.of(inner).initials[0])
    places = ops.where(taken, ops.cumulative_sum(taken) - 1, loop.length)
    steps = SCATTER(IOTA(size=loop.length), places, rows=loop.length + 1, combine="set")
    return _product_in_chunks([STACK(header, _outside_branch(inner, x)) for x in factors], steps, ops.sum(taken))


def _outside_branch(branch: Tensor, x: Tensor) -> Tensor:
    is_entered = x.op is AT and x.inputs[1] is Loop.of(branch).step
    return views.reshape(x.inputs[0] if is_entered else STACK(branch, x), x.shape)


def _product_in_chunks(stacks: Sequence[Tensor], steps: Tensor, count: Tensor) -> Tensor:
    """The sum of `a[t].T @ b[t]` for the first `count` of `steps`, by a conditional loop that takes several at once."""
    length, depth = stacks[0].shape[:2]
    size = -(-_CHUNK_DEPTH // max(sizes.typical(depth), 1))
    size = min(size, length) if isinstance(length, int) else size
    chunk = new_index((length + size - 1) // size, Mode.CONDITIONAL)
    places = chunk * size + IOTA(size=size)
    counts = places < count
    rows = TAKE(steps, ops.where(counts, places, 0))
    a, b = (
        views.reshape(ops.where(views.reshape(counts, (size, 1, 1)), TAKE(x, rows), 0), (size * depth, x.shape[2]))
        for x in stacks
    )
    flag = new_argument(scope_of(chunk), (), BOOL)
    return TOTAL(Loop(chunk, [flag], [count > 0], [(chunk + 1) * size < count], False).node(), MATMUL(a.mT, b))


@rule(TOTAL)
def total_of_scatters(node: Tensor) -> Tensor | None:
    """A table's gradient becomes one scatter over all steps."""
    loop, value = node.inputs
    if not is_scatter_add(value) or not lets_work_leave(Loop.of(loop).step):
        return None
    return rebuild(value, *(STACK(loop, x) for x in value.inputs))


@rule(TOTAL)
def total_of_gated(node: Tensor) -> Tensor | None:
    """A step that `cond` or `while_loop` skips gets zeros as factors, so that the sum can still leave the loop."""
    header, value = node.inputs
    if value.op is not WHERE or value.inputs[0].op is not BROADCAST or views.literal_value(value.inputs[2]) != 0:
        return None
    (wanted,), term = value.inputs[0].inputs, value.inputs[1]
    if wanted.ndim or not (term.op is MATMUL or is_scatter_add(term) or _is_linear(term)):
        return None
    return TOTAL(header, rebuild(term, *(ops.where(wanted, x, 0) if x.dtype.kind == "f" else x for x in term.inputs)))


def _is_linear(x: Tensor) -> bool:
    return x.op in (ADD, SUBTRACT, NEGATIVE) or (x.op.kind == "view" and x.op is not SLICE)


def _is_conditional_total(x: Tensor) -> bool:
    """A sum of these needs no sum of its own: the inner loop adds to the outer one's total."""
    return x.op is TOTAL and Loop.of(x.inputs[0]).is_conditional


@rule(TOTAL)
def total_before_linear(node: Tensor) -> Tensor | None:
    """Linear ops follow the sum over steps. A sum over the batch would tie the rows of a step together."""
    header, value = node.inputs
    if Loop.of(header).is_conditional:  # nothing can leave it
        return None
    scope = Loop.of(header).scope
    totals: dict[Tensor, Tensor] = {}

    def moved(x: Tensor) -> Tensor:
        return rebuild(x, *(totals[y] if y in totals else TOTAL(header, y) for y in x.inputs))

    # A sum of terms is split only where that lets one of them leave the loop.
    for x in walk.nodes([value], lambda x: level(x) >= scope and _is_linear(x)):
        if any(y in totals or y.op in (MATMUL, SCATTER, SUM) or _is_conditional_total(y) for y in x.inputs):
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
    total_of_taken_products,
    total_of_scatters,
    total_of_gated,
    total_before_linear,
)
