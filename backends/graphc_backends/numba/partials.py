"""Long sums with small results, cut along the sum: each thread then reads only the rows that it made."""

from collections.abc import Callable

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.program.emit import temporary
from graphc.program.expressions import Expr, load, reshaped, sweep_of
from graphc.program.memory import View
from graphc.program.program import ColumnKernel, Item, Kernel, Product, RowKernel

_LARGEST_RESULT = 40_000  # elements; there is a copy of it for each part
_LONG_SUM = 256  # terms for each thread
_MOST_PARTS = 16


def length_of(kernel: Item) -> Dim:
    """Of the sum."""
    assert isinstance(kernel, Product | ColumnKernel)
    return kernel.a.shape[-1] if isinstance(kernel, Product) else sizes.product(kernel.reduced)


def applies_deep_weights(item: Item) -> bool:
    """Cut by depth, such a product has each thread read the rows of the weights that it also updates."""
    return isinstance(item, Product) and item.b.buffer.role == "variable" and item.b.strides[-1] == 1


def is_worthwhile(kernel: Item, threads: int, value: Callable[[Dim], int]) -> bool:
    length = value(length_of(kernel))
    if isinstance(kernel, Product) and applies_deep_weights(kernel) and length < 4 * value(kernel.a.shape[0]):
        return False  # the partial results would be more to pass between cores than the weights
    return length >= _LONG_SUM * threads


def in_parts(kernel: Kernel, threads: int) -> list[Kernel]:
    """Kernels with the same effect: equal parts of the sum, what is left over, and their total. Or none."""
    if isinstance(kernel, Product) and len(kernel.out.shape) == 2:
        result, combine = kernel.out, "add"
    elif isinstance(kernel, ColumnKernel) and not kernel.kept and kernel.sweep.stores[0].shift is None:
        result, combine = kernel.target, str(kernel.sweep.stores[0].combine)
    else:
        return []
    size, length, parts = sizes.product(result.shape), length_of(kernel), min(threads, _MOST_PARTS)
    small = (isinstance(size, int) or applies_deep_weights(kernel)) and sizes.typical(size) <= _LARGEST_RESULT
    if parts == 1 or not small or (isinstance(length, int) and length < _LONG_SUM * threads):
        return []
    each = length // parts
    cuts = [(parts, 0, each), (1, parts * each, length - parts * each)][: 1 if length == parts * each else 2]
    partials = [temporary((count, *result.shape), result.buffer.dtype) for count, _, _ in cuts]
    pieces = [_piece(kernel, cut, partial) for cut, partial in zip(cuts, partials)]
    total, *rest = (load(partial.at(i)) for (count, _, _), partial in zip(cuts, partials) for i in range(count))
    for term in rest:
        total = Expr(combine, total.dtype, [total, term])
    last = RowKernel(result.shape[:1], [sweep_of([(result, total)])], kernel.sources)
    return [piece for piece in pieces if piece is not None] + [last] if None not in pieces else []


def _piece(kernel: Product | ColumnKernel, cut: tuple[int, Dim, Dim], partial: View) -> Kernel | None:
    count, start, length = cut

    def batched(view: View, axis: int) -> View:
        part = view.sliced(axis, start, 1, length)
        return part.laid_out((count, *part.shape), (view.strides[axis] * length, *part.strides))

    if isinstance(kernel, Product):
        return Product(partial, batched(kernel.a, 1), batched(kernel.b, 0), kernel.sources)
    flat = reshaped(kernel.sweep, (length_of(kernel), kernel.sweep.width))
    if flat is None:
        return None
    sweep = flat.with_views(lambda view: batched(view, 0))
    sweep.stores = [sweep.stores[0]._replace(view=partial.broadcast((count, length, sweep.width)))]
    return ColumnKernel((count,), (length,), sweep, partial, kernel.sources)
