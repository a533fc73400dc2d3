"""Turning expressions into sweeps and kernels: stores, reductions and scatters."""

import functools
import operator
from collections.abc import Sequence

from graphc.graph import sizes
from graphc.graph.context import Source
from graphc.graph.dtypes import FLOAT32, FLOAT64, DType
from graphc.graph.sizes import Dim, Shape
from graphc.primitives.reductions import identity
from graphc.program import tuning
from graphc.program.expressions import Expr, cast, constant, load, scaled, sweep_of
from graphc.program.fuse import Block
from graphc.program.memory import Buffer, View
from graphc.program.program import ColumnKernel, RowKernel


def temporary(shape: Shape, dtype: DType) -> View:
    return View.whole(Buffer("temporary", dtype, sizes.product(shape)), shape)


def with_a_last_axis(view: View) -> View:
    return view if view.shape else view.broadcast((1,))


def _picked(view: View, axes: Sequence[int | None]) -> View:
    """The given axes, with None for a new one of size 1. Axes that are left out stay at their start."""
    shape = tuple(1 if axis is None else view.shape[axis] for axis in axes)
    return view.laid_out(shape, [0 if axis is None else view.strides[axis] for axis in axes])


def widens(dtype: DType, combine: str, count: Dim, rows: Dim) -> Dim:
    """1 if scattering `count` rows into a table of `rows` adds up in float64, and otherwise 0.

    A float32 sum stops counting at 2**24. A wide table costs memory traffic, so it is kept for long scatters,
    and a large table waits until about as many rows go in as it has.
    """
    if (dtype, combine) != (FLOAT32, "add"):
        return 0
    return sizes.reaches(count, min(max(sizes.typical(rows), tuning.LONG_SCATTER), tuning.LONGEST_FLOAT32_SCATTER))


class Emitter:
    """Adds work to `block`, on behalf of the line `source`."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.source = Source("", 0)

    def store(self, expr: Expr, view: View) -> Expr:
        if 0 not in view.shape:
            row = expr if view.shape else expr.viewed(with_a_last_axis)
            self.block.add(sweep_of([(with_a_last_axis(view), row)]), self.source)
        return load(view)

    def in_memory(self, expr: Expr, shape: Shape) -> View:
        view = expr.view or self.store(expr, temporary(shape, expr.dtype)).known_view
        return view

    def reshape(self, expr: Expr, old: Shape, new: Shape) -> Expr:
        result = expr.with_views(lambda view: view.reshaped(new))
        return result or load(View.whole(self.store(expr, temporary(old, expr.dtype)).known_view.buffer, new))

    def reduce(self, expr: Expr, shape: Shape, axes: Sequence[int], combine: str) -> Expr:
        """The reduction, with its axes kept at size 1. Trailing axes go along rows, the others across them."""
        if any(shape[axis] == 0 for axis in axes):
            return constant(identity(combine, expr.dtype), expr.dtype)
        left = [axis for axis in sorted(axes) if shape[axis] != 1]
        count = sizes.product(shape[axis] for axis in left)
        if isinstance(count, int) and count <= tuning.UNROLLED_TERMS and count * expr.count <= tuning.UNROLLED_OPS:
            return self._unrolled(expr, shape, left, combine)
        while left and all(size == 1 for size in shape[left[-1] + 1 :]):
            expr, done = self._along_rows(expr, shape, left, combine)
            shape, left = (*shape[:done], *(1,) * (len(shape) - done)), [axis for axis in left if axis < done]
        return self._across_rows(expr, shape, left, combine) if left else expr

    def _unrolled(self, expr: Expr, shape: Shape, axes: Sequence[int], combine: str) -> Expr:
        """A reduction of a few terms, as in pooling, is elementwise work on slices."""
        for axis in axes:
            terms = [expr.viewed(operator.methodcaller("sliced", axis, i, 1, 1)) for i in range(int(shape[axis]))]
            expr = functools.reduce(lambda a, b: Expr(combine, a.dtype, [a, b]), terms)
        result = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return self.store(expr, temporary(result, expr.dtype))

    def _along_rows(self, expr: Expr, shape: Shape, axes: Sequence[int], combine: str) -> tuple[Expr, int]:
        """Reduce the last of `axes`, with those just before it if rows would be short. Gives the first one done."""
        first = axes[-1]
        rows = expr.viewed(lambda view: _picked(view, range(first + 1)))
        while first - 1 in axes:
            width, count = (sizes.typical(sizes.product(shape[start:])) for start in (first, first - 1))
            wider = (*shape[: first - 1], sizes.product(shape[first - 1 :]))
            merged = expr.with_views(operator.methodcaller("reshaped", wider))
            if merged is None or (width >= tuning.SHORT_REDUCED_ROW and count > tuning.SMALL_REDUCTION):
                break
            rows, first = merged, first - 1
        result = temporary((*shape[:first], 1), expr.dtype)
        target = result.broadcast((*shape[:first], sizes.product(shape[first:])))
        self.block.add(sweep_of([(target, rows)], combine), self.source)
        return load(View.whole(result.buffer, (*shape[:first], *(1,) * (len(shape) - first)))), first

    def _across_rows(self, expr: Expr, shape: Shape, axes: Sequence[int], combine: str) -> Expr:
        dtype = FLOAT64 if combine == "add" and expr.dtype.kind == "f" else expr.dtype
        result = temporary(tuple(1 if axis in axes else size for axis, size in enumerate(shape)), dtype)
        *kept, last = (axis for axis, size in enumerate(shape) if axis not in axes and size != 1)
        order = [*kept, *axes, last]
        rows = cast(expr, dtype).viewed(lambda view: _picked(view, order))
        sweep = sweep_of([(_picked(result.broadcast(shape), order), rows)], combine)
        outer, reduced = (tuple(shape[axis] for axis in part) for part in (kept, axes))
        self.block.append(ColumnKernel(outer, reduced, sweep, _picked(result, [*kept, None, last]), {self.source}))
        return cast(load(result), expr.dtype)

    def scatter(self, values: Expr, indices: Expr, counts: Shape, shape: Shape, combine: str) -> Expr:
        """A table of `shape`, with `values` combined into the rows that `indices`, of shape `counts`, name.

        If only the call can tell whether it needs a float64 table, both forms are written, and one gets no rows.
        """
        if combine == "set":  # the other rows hold leftovers
            return self.write(values, indices, counts, temporary(shape, values.dtype), combine)
        wide = widens(values.dtype, combine, sizes.product(counts), shape[0])
        if isinstance(wide, int):
            table = temporary(shape, FLOAT64 if wide else values.dtype)
            self._scatter(values, indices, counts, table, combine)
            return cast(load(table), values.dtype)
        table, sums = temporary(shape, values.dtype), temporary((shape[0] * wide, *shape[1:]), FLOAT64)
        for target, taken in ((table.sliced(0, 0, 1, shape[0] * (1 - wide)), 1 - wide), (sums, wide)):
            cut = operator.methodcaller("sliced", 0, 0, 1, counts[0] * taken)
            self._scatter(values.viewed(cut), indices.viewed(cut), (counts[0] * taken, *counts[1:]), target, combine)
        narrowed, whole = (View.whole(each.buffer, (sums.buffer.size,)) for each in (table, sums))
        # Appended rather than fused: nothing should join a kernel that mostly has no work.
        self.block.append(RowKernel((), [sweep_of([(narrowed, cast(load(whole), values.dtype))])], {self.source}))
        return load(table)

    def write(self, values: Expr, indices: Expr, counts: Shape, table: View, combine: str = "set") -> Expr:
        """As `scatter`, but in place: `table` keeps what it holds."""
        self._scatter(values, indices, counts, table, combine, in_place=True)
        return load(table)

    def _scatter(
        self, values: Expr, indices: Expr, counts: Shape, table: View, combine: str, in_place: bool = False
    ) -> None:
        values, shape = cast(values, table.buffer.dtype), table.shape
        rank, rest = len(counts), len(shape) - 1
        space = counts + shape[1:]
        order = [*range(rank, rank + rest - 1), *range(rank), rank + rest - 1 if rest else None]
        indices = indices.viewed(lambda view: view.laid_out(space, view.strides + (0,) * rest))
        shift = scaled(indices, table.strides[0], space).viewed(lambda view: _picked(view, order))
        place = _picked(table.at(0).broadcast(space), order)
        sweep = sweep_of([(place, values.viewed(lambda view: _picked(view, order)))], combine, shift)
        target = _picked(table, [*range(1, rest), 0, rest or None])
        self.block.append(ColumnKernel(shape[1:-1], counts, sweep, target, {self.source}, in_place))
