"""Rewrites that make work on a large table cost only the rows that it touches. They all end in `put`."""

import math
from collections.abc import Sequence

from graphc import ops
from graphc.compiler.early_exit import is_capacity
from graphc.compiler.rewrite import Rule, rule
from graphc.graph import sizes, walk
from graphc.graph.primitive import rebuild
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives import views
from graphc.primitives.elementwise import ADD, MULTIPLY, NEGATIVE, SUBTRACT, WHERE
from graphc.primitives.leaves import IOTA
from graphc.primitives.lookups import (
    PUT,
    SCATTER,
    TAKE,
    few_rows,
    is_scatter_add,
    last_occurrence,
    scatter_add,
    writes_behind,
)
from graphc.primitives.loops import STACK, TOTAL, Loop, trips
from graphc.primitives.markers import BRANCH, GATE, ROWWISE
from graphc.primitives.reductions import COMBINE
from graphc.primitives.views import BROADCAST, CONCAT, RESHAPE, TRANSPOSE

Rows = tuple[Tensor, Tensor]  # values (k, ...), and the index (k,) of the row that each belongs to


_MOST_TERMS = 64  # keeps the search short in a long chain of sums


def _as_rows(x: Tensor) -> Rows | None:
    """The few rows that the table `x` is the sum of, if it is zero elsewhere."""
    if not _is_sparse(x):
        return None
    values, indices = _rows_of(x, x.shape)
    return (values, indices) if few_rows(indices.size, x.shape) else None


def _tables_under(x: Tensor) -> Sequence[Tensor]:
    """The operands of `x`, if it is zero in any row where they all are."""
    if x.op in (ADD, NEGATIVE, RESHAPE):
        return x.inputs
    if x.op is MULTIPLY and x.dtype.kind == "f":
        return [a for a, b in (x.inputs, x.inputs[::-1]) if abs(views.literal_value(b) or math.inf) < 1e30][:1]
    is_gate = x.op is WHERE and _flag(x) is not None and views.literal_value(x.inputs[2]) == 0
    return x.inputs[1:2] if is_gate or (x.op is TOTAL and _can_stack(Loop.of(x.inputs[0]))) else ()


def _can_stack(loop: Loop) -> bool:
    """A stack as long as a `while_loop`'s `max_steps` would cost the steps that are not taken."""
    return not loop.is_conditional or loop.is_branch or is_capacity(loop.length)


def _is_sparse(table: Tensor) -> bool:
    pending = [table]
    for x in pending:
        is_rows = x.shape == table.shape and (is_scatter_add(x) or _padded_row(x))
        if len(pending) > _MOST_TERMS or not (is_rows or _tables_under(x)):
            return False
        pending += _tables_under(x)
    return any(x.op is SCATTER for x in pending)


def _padded_row(x: Tensor) -> tuple[Tensor, Dim] | None:
    """The row and its place, if `x` is the gradient of a literal index, such as `table[START]`."""
    parts = x.inputs if x.op is CONCAT and x.attrs["axis"] == 0 else ()
    others = [i for i, part in enumerate(parts) if views.literal_value(part) != 0]
    if len(others) != 1 or parts[others[0]].shape[0] != 1:
        return None
    return parts[others[0]], sizes.total(part.shape[0] for part in parts[: others[0]])


def _rows_of(x: Tensor, shape: Shape) -> Rows:
    if x.op is SCATTER:
        return views.reshape(x.inputs[0], (x.inputs[1].size, *shape[1:])), x.inputs[1].flatten()
    if padded := _padded_row(x):
        return padded[0], IOTA(size=1) + padded[1]
    values, indices = (views.concat(parts, 0) for parts in zip(*(_rows_of(y, shape) for y in _tables_under(x))))
    if x.op is TOTAL:
        values, indices = (_of_all_steps(x.inputs[0], each) for each in (values, indices))
    elif x.op is WHERE:
        values = ops.where(_flag(x), values, 0)
    elif x.op is MULTIPLY:
        scale = x.inputs[x.inputs[0] is _tables_under(x)[0]]
        values = values * ops.asarray(views.literal_value(scale), x.dtype)
    return -values if x.op is NEGATIVE else values, indices


def _of_all_steps(header: Tensor, x: Tensor) -> Tensor:
    """Each step's `x`, end to end, with zeros for the steps that are not taken."""
    stack, loop = STACK(header, x), Loop.of(header)
    if loop.is_conditional:
        taken = IOTA(size=loop.length) < trips(header)
        stack = ops.where(views.reshape(taken, (loop.length,) + (1,) * x.ndim), stack, 0)
    return views.reshape(stack, (loop.length * x.shape[0], *x.shape[1:]))


def _flag(select: Tensor) -> Tensor | None:
    """The condition of a `where`, if it is the same for all elements."""
    condition = select.inputs[0]
    is_scalar = condition.op is BROADCAST and condition.inputs[0].size == 1
    return views.reshape(condition.inputs[0], ()) if is_scalar else None


def _merged(values: Tensor, indices: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Repeated rows summed. The first result has each sum once, and zeros; the second has it for every repeat."""
    if indices.size == 1:
        return values, values
    last = last_occurrence(indices, table.shape[0])
    sums = scatter_add(values, last, indices.size)
    return sums, TAKE(sums, last)


@rule(ROWWISE)
def update_only_touched_rows(node: Tensor) -> Tensor:
    """An optimizer's work on a table's gradient is done on the rows that were looked up."""
    value, gradient, *old = node.inputs
    if (rows := _as_rows(gradient)) is None:
        return value
    once, repeated = _merged(*rows, gradient)
    indices, height = rows[1], gradient.shape[0]

    def is_table(x: Tensor) -> bool:
        return x.ndim == gradient.ndim and x.shape[0] == height

    def is_rebuilt(x: Tensor) -> bool:
        row_by_row = x.op.kind == "elementwise" or x.op is BROADCAST or x.op in COMBINE
        return x is not gradient and (not old or (is_table(x) and row_by_row))

    new = {gradient: repeated if old else once}
    for x in walk.nodes([value], is_rebuilt):
        inputs = [new[y] if y in new else TAKE(y, indices) if is_table(y) else y for y in x.inputs]
        is_spread = x.op is BROADCAST and is_table(x)
        new[x] = views.broadcast(inputs[0], (indices.size, *x.shape[1:])) if is_spread else walk.with_inputs(x, inputs)
    return PUT(old[0], new[value], indices) if old else new[value]


@rule(ADD, SUBTRACT)
def add_only_touched_rows(node: Tensor) -> Tensor | None:
    """`x.at[i].add(v)`, and the gradient of a lookup where it joins another."""
    for table, change in (node.inputs, node.inputs[::-1])[: 2 if node.op is ADD else 1]:
        path = _rearrangements(change)
        if (rows := _as_rows(path[-1].inputs[0] if path else change)) is not None:
            for view in path:
                table = _undone(view, table)
            table = PUT(table, node.op(TAKE(table, rows[1]), _merged(*rows, table)[1]), rows[1])
            for view in reversed(path):
                table = rebuild(view, table)
            return table
    return None


def _rearrangements(x: Tensor) -> list[Tensor]:
    return walk.nodes([x], lambda node: node.op in (RESHAPE, TRANSPOSE))[::-1]


def _undone(view: Tensor, x: Tensor) -> Tensor:
    """`x`, which is laid out as the result of `view`, laid out as its input. That is the view's gradient."""
    assert view.op.gradient is not None
    result = view.op.gradient(x, view, 0)
    assert result is not None
    return result


@rule(WHERE)
def select_written_rows(node: Tensor) -> Tensor | None:
    """A write that a condition may cancel, as in a skipped step, writes the old rows back in that case."""
    if (flag := _flag(node)) is None:
        return None
    sides = node.inputs[1:]
    (table, taken), (other, cancelled) = map(_writes_of_side, sides)
    if table is not other or not any(x.op is PUT for x in [*taken, *cancelled]):
        return None
    for wanted, side, path in zip((flag, ~flag), sides, (taken, cancelled)):
        for step in path:
            if step.op is PUT:
                _, values, indices = step.inputs
                values = rebuild(side, values, side.inputs[1]) if side.op is BRANCH else values
                table = PUT(table, ops.where(wanted, values, TAKE(table, indices)), indices)
            else:
                table = rebuild(step, table)
        for step in reversed(path) if path is taken else ():  # back to the layout that the other side starts from
            table = table if step.op is PUT else _undone(step, table)
    return table


def _writes_of_side(side: Tensor) -> tuple[Tensor, list[Tensor]]:
    """As `writes_behind`, but through a `cond`'s markers. Its gate is idle, since one side or the other is taken."""
    x = side.inputs[0] if side.op is BRANCH else side
    written = add_only_touched_rows.apply(x) if x.op is ADD else None
    table, path = writes_behind(x if written is None else written)
    is_own_gate = side.op is BRANCH and table.op is GATE and table.inputs[1] is side.inputs[1]
    return table.inputs[0] if is_own_gate else table, path


@rule(TAKE)
def read_through_write(node: Tensor) -> Tensor | None:
    """A variable is written only in the commit, so a lookup in its next value reads the new rows or the old."""
    written, wanted = node.inputs
    if written.op is not PUT or not isinstance(writes_behind(written)[0], Variable):
        return None
    table, values, indices = written.inputs
    values, indices = views.reshape(values, (indices.size, *table.shape[1:])), indices.flatten()
    # A row that was not written has a leftover for its writer, which then names another row.
    writers = SCATTER(IOTA(size=indices.size), indices, rows=table.shape[0], combine="set")
    writer = ops.clip(TAKE(writers, wanted), 0, indices.size - 1)
    is_new = views.reshape(TAKE(indices, writer) == wanted, wanted.shape + (1,) * (table.ndim - 1))
    return ops.where(is_new, TAKE(values, writer), TAKE(table, wanted))


RULES: tuple[Rule, ...] = (add_only_touched_rows, select_written_rows, read_through_write)
