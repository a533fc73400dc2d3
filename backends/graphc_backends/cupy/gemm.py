"""Matrix products in the form that cuBLAS takes: column-major, with one batch axis."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.program.emit import temporary
from graphc.program.expressions import load, sweep_of
from graphc.program.memory import View
from graphc.program.program import Product, RowKernel
from graphc_kernels.cuda import tuning
from graphc_kernels.cuda.rows import product_as_rows


class Matrices(NamedTuple):
    """A stack of row-major matrices, which cuBLAS sees as their transposes unless they are `transposed`."""

    view: View
    transposed: bool
    leading: Dim
    batch_stride: Dim


@dataclass(eq=False)
class LibraryProduct:
    product: Product
    a: Matrices
    b: Matrices
    out: Matrices


def _at_least(a: Dim, b: Dim) -> bool:
    return sizes.is_nonnegative(a - b, smallest=1)


def _matrices(view: View) -> Matrices | None:
    """None if cuBLAS cannot address the view."""
    batch = view.laid_out(view.shape[:-2], view.strides[:-2]).runs() or [(1, 0)]
    if len(batch) > 1 or not _at_least(batch[0][1], 0):
        return None
    axes = list(zip(view.shape[-2:], view.strides[-2:]))
    for transposed, ((lines, pitch), (length, step)) in enumerate((axes, axes[::-1])):
        if (length == 1 or step == 1) and (lines == 1 or _at_least(pitch, length)):
            return Matrices(view, bool(transposed), length if lines == 1 else pitch, batch[0][1])
    return None


def lowered(product: Product) -> Iterator[RowKernel | LibraryProduct]:
    """The product, after copies of any operands that need them."""
    weights = sizes.product(product.b.shape[-2:])
    if isinstance(weights, int) and weights <= tuning.TINY_PRODUCT:
        yield product_as_rows(product)
        return
    views = []
    for view in (product.a, product.b):
        views.append(view if _matrices(view) else temporary(view.shape, view.buffer.dtype))
        if views[-1] is not view:
            yield RowKernel(view.shape[:-1], [sweep_of([(views[-1], load(view))])], product.sources)
    a, b, out = map(_matrices, (*views, product.out))
    assert a and b and out and not out.transposed
    yield LibraryProduct(Product(out.view, a.view, b.view, product.sources), a, b, out)
