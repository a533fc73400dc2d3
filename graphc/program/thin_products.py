"""Matrix products that are too thin for a Product's tiles, and the forms that they take instead."""

import functools

from graphc.graph import sizes
from graphc.graph.sizes import Shape
from graphc.program import tuning
from graphc.program.emit import Emitter, temporary
from graphc.program.expressions import Expr, constant, load
from graphc.program.memory import View
from graphc.program.program import Product


def as_elementwise(a: View, b: View) -> Expr | None:
    """A sum of a few outer products, which can fuse with what follows."""
    *batch, rows, depth = a.shape
    if depth == 0:
        return constant(0.0, a.buffer.dtype)
    if depth not in tuning.ELEMENTWISE_DEPTHS:
        return None
    shape, last = (*batch, rows, b.shape[-1]), len(batch) + 1
    terms = [_multiplied(a.sliced(last, k, 1, 1), b.sliced(last - 1, k, 1, 1), shape) for k in range(int(depth))]
    return functools.reduce(lambda x, y: Expr("add", x.dtype, [x, y]), terms)


def with_few_columns(a: View, b: View, emit: Emitter) -> Expr | None:
    """A product with few columns, as dot products or transposed. None if it is best left as it is.

    In a loop this is only for one column: the forms for more would tie the rows of a step together.
    """
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    if columns != 1 and emit.block.in_loop:
        return None
    few = columns == 1 or (columns in tuning.DOT_PRODUCT_COLUMNS and sizes.typical(depth) >= tuning.DOT_PRODUCT_DEPTH)
    if few and (a.strides[-1] == 1 or rows == 1):
        return _dot_products(a, _flipped(b), emit)
    if columns == 1 or (columns in tuning.TRANSPOSED_COLUMNS and a.strides[-2] == 1 and sizes.typical(rows) > columns):
        out = temporary((*batch, columns, rows), a.buffer.dtype)  # long rows make better use of vectors
        emit.block.append(Product(out, _flipped(b), _flipped(a), {emit.source}))
        return load(_flipped(out))
    return None


def _dot_products(a: View, b: View, emit: Emitter) -> Expr:
    """The dot product of each row of `a` with each row of `b`."""
    if b.shape[-2] != 1 and b.strides[-1] != 1:
        b = emit.store(load(b), temporary(b.shape, b.buffer.dtype)).known_view
    result = (*a.shape[:-1], b.shape[-2])
    shape = (*result, a.shape[-1])
    left = a.laid_out(shape, (*a.strides[:-1], 0, a.strides[-1]))
    right = b.laid_out(shape, (*b.strides[:-2], 0, *b.strides[-2:]))
    return emit.reshape(emit.reduce(_multiplied(left, right, shape), shape, [len(result)], "add"), (*result, 1), result)


def _flipped(view: View) -> View:
    last = len(view.shape) - 1
    return view.permuted([*range(last - 1), last, last - 1])


def _multiplied(a: View, b: View, shape: Shape) -> Expr:
    return Expr("multiply", a.buffer.dtype, [load(view.broadcast(shape)) for view in (a, b)])
