"""Split reductions: a long reduction as partial results, which can be computed in parallel, and their total.

These are rewrites from kernels to kernels. Each backend decides when to split, and into how many pieces.
"""

import functools

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.program.emit import temporary
from graphc.program.expressions import Expr, load, sweep_of
from graphc.program.memory import Buffer, View
from graphc.program.program import ColumnKernel, Item, Kernel, RowKernel
from graphc.program.sweeps import Store, Sweep


def in_pieces(item: Item, count: int) -> list[Kernel]:
    """Kernels with the effect of `item`: `count` equal pieces, the remainder, and their total. Empty if it has none."""
    if (reduction := item.reduction()) is None:
        return []
    result, combine, length = reduction
    each = length // count
    cuts = [(count, 0, each), (1, count * each, length - count * each)][: 1 if length == count * each else 2]
    kernels, terms = list[Kernel](), list[Expr]()
    for pieces, start, size in cuts:
        partials = temporary((pieces, *result.shape), result.buffer.dtype)
        if (kernel := item.pieces(start, size, partials)) is None:
            return []
        kernels.append(kernel)
        terms += [load(partials.at(i)) for i in range(pieces)]
    total = functools.reduce(lambda a, b: Expr(combine, a.dtype, [a, b]), terms)
    return [*kernels, RowKernel(result.shape[:1], [sweep_of([(result, total)])], item.sources)]


def partial_results(kernel: ColumnKernel, count: Dim) -> tuple[View, RowKernel]:
    """For a `count` that only the call knows: room for each piece's result, and the kernel that combines them.

    A single piece must write the target itself. There is then no room, and the kernel has no rows.
    """
    size = sizes.product(kernel.target.shape)
    shape = (size * sizes.smaller(count - 1, 1), count)
    partials = View.whole(Buffer("temporary", kernel.target.buffer.dtype, sizes.product(shape)), (count, size))
    terms, target = partials.laid_out(shape, (1, size)), kernel.target.laid_out(shape, (1, 0))
    return partials, RowKernel(shape[:1], [sweep_of([(target, load(terms))], kernel.combine)], kernel.sources)


def as_column_reduction(kernel: RowKernel, sweep: Sweep, store: Store) -> ColumnKernel:
    """One reduction along the only row of `kernel`, as a reduction across rows of one element, which can be split."""

    def upright(view: View) -> View:
        return view.laid_out((*view.shape, 1), (*view.strides, 0))

    column = Sweep(sweep.width, sweep.ops, [store]).with_views(upright, 1)
    return ColumnKernel((), (sweep.width,), column, store.view.laid_out((1, 1), (0, 0)), kernel.sources)
