"""When to split a long reduction with a small result among threads. Each then reads only the rows that it made."""

from collections.abc import Callable

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.program import split_reductions
from graphc.program.program import Item, Kernel

_LARGEST_RESULT = 40_000  # elements; there is a copy of it for each part
_LONG_SUM = 256  # terms for each thread
_MOST_PARTS = 16


def applies_deep_weights(item: Item) -> bool:
    """Whether it multiplies by a row-major variable. Split along k, each thread reads the rows that it also updates."""
    return any(product.b.buffer.role == "variable" and product.b.strides[-1] == 1 for product in item.products())


def in_parts(item: Item, threads: int) -> list[Kernel]:
    """The item as a split reduction, if that could pay at some values of the named sizes. Otherwise nothing."""
    if threads == 1 or (reduction := item.reduction()) is None:
        return []
    size, length = sizes.product(reduction.result.shape), reduction.length
    small = (isinstance(size, int) or applies_deep_weights(item)) and sizes.typical(size) <= _LARGEST_RESULT
    if not small or (isinstance(length, int) and length < _LONG_SUM * threads):
        return []
    return split_reductions.in_pieces(item, min(threads, _MOST_PARTS))


def is_worthwhile(item: Item, threads: int, value: Callable[[Dim], int]) -> bool:
    """Whether the split pays at the sizes of one call."""
    reduction = item.reduction()
    assert reduction is not None
    length = value(reduction.length)
    if applies_deep_weights(item) and length < 4 * value(reduction.result.shape[0]):
        return False  # the partial results would be more to pass between cores than the weights
    return length >= _LONG_SUM * threads
