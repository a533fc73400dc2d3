"""Rewrites that make work on a large table cost only the rows that it touches. They all end in `put`."""

from collections.abc import Sequence

from graphc import ops
from graphc.compiler.rewrite import Rule, rule
from graphc.graph import walk
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives import views
from graphc.primitives.elementwise import ADD, MULTIPLY, NEGATIVE, SUBTRACT, WHERE
from graphc.primitives.leaves import IOTA
from graphc.primitives.lookups import PUT, SCATTER, TAKE, few_rows, last_occurrence, scatter_add, writes_behind
from graphc.primitives.markers import ROWWISE
from graphc.primitives.reductions import COMBINE
from graphc.primitives.views import BROADCAST, RESHAPE, TRANSPOSE

Rows = tuple[Tensor, Tensor]  # values (k, ...), and the index (k,) of the row that each belongs to


def _as_rows(x: Tensor) -> Rows | None:
    """The few rows that the table `x` is the sum of, if it is zero elsewhere."""
    terms, pending = [], [(x, 1.0)]
    for node, factor in pending:
        scales = [views.literal_value(each) for each in node.inputs]
        if node.op is SCATTER and node.attrs["combine"] == "add":
            values, indices = node.inputs
            values = views.reshape(values, (indices.size, *x.shape[1:]))
            terms.append((values if factor == 1 else values * ops.asarray(factor, x.dtype), indices.flatten()))
        elif node.op is ADD and len(pending) < _MOST_TERMS:
            pending += [(each, factor) for each in node.inputs]
        elif node.op is NEGATIVE:
            pending.append((node.inputs[0], -factor))
        elif (
            node.op is MULTIPLY
            and x.dtype.kind == "f"
            and (i := _finite_literal(scales)) is not None
            and abs(factor) == 1
        ):
            pending.append((node.inputs[1 - i], factor * scales[i]))
        else:
            return None
    values, indices = (views.concat(parts, 0) for parts in zip(*terms))
    return (values, indices) if few_rows(indices.size, x.shape) else None


_MOST_TERMS = 64  # keeps the search short in a long chain of sums


def _finite_literal(values: Sequence[float | None]) -> int | None:
    return next((i for i, value in enumerate(values) if value is not None and abs(value) < 1e30), None)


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
    condition, *sides = node.inputs
    if condition.op is not BROADCAST or condition.inputs[0].size != 1:
        return None
    (table, taken), (other, cancelled) = map(writes_behind, sides)
    if table is not other or not any(x.op is PUT for x in [*taken, *cancelled]):
        return None
    flag = views.reshape(condition.inputs[0], ())
    for wanted, path in ((flag, taken), (~flag, cancelled)):
        shape = table.shape
        for step in path:
            if step.op is PUT:
                _, values, indices = step.inputs
                table = PUT(table, ops.where(wanted, values, TAKE(table, indices)), indices)
            else:
                table = rebuild(step, table)
        for step in reversed(path) if path is taken else ():  # back to the layout that the other side starts from
            table = table if step.op is PUT else _undone(step, table)
        assert path is not taken or table.shape == shape
    return table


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
