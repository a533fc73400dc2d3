"""Rough costs in processor cycles, and the choices of how to share work that follow from them."""

import math
from collections.abc import Callable

from graphc.graph import sizes
from graphc.graph.primitive import PRIMITIVES
from graphc.graph.sizes import Dim
from graphc.program import split_reductions
from graphc.program.program import Item, Kernel, Product
from graphc.program.sweeps import Sweep
from graphc_kernels.cpu import tuning


def cost(item: Item) -> Dim:
    """The estimated time of an item on one thread, in 32nds of a cycle."""
    if item.body:
        return item.length * sizes.total(map(cost, item.body))
    per_row = sizes.total(map(_sweep_cost, item.sweeps))
    return item.sweep_rows * per_row + sizes.total(map(_product_cost, item.products()))


def _sweep_cost(sweep: Sweep) -> Dim:
    work = sum(PRIMITIVES[op.name].cost if op.name in PRIMITIVES else 1 for op in sweep.ops)
    return (sweep.width + 16) * (work + 3 * len(sweep.views()))


def _product_cost(product: Product) -> Dim:
    *batch, rows, columns = product.out.shape
    per_row = (rows if batch else 1) * product.a.shape[-1] * (columns + 8) * (product.out.buffer.dtype.itemsize // 4)
    return (sizes.product(product.row_shape) + 2) * per_row  # reading an operand costs a few rows


def cycles(item_cost: Dim, value: Callable[[Dim], int]) -> int:
    return value(item_cost) // 32


def useful_threads(work: int, threads: int) -> int:
    """How many threads `work` cycles can keep busy for long enough to be worth waking."""
    return max(1, min(threads, work // tuning.MIN_TASK_CYCLES))


def least_blocks(work: int, threads: int) -> int:
    """For a product: one for each thread, or more if Ctrl-C would otherwise have to wait long for one to end."""
    return useful_threads(work, threads) * math.ceil(max(work, 1) / (2 * tuning.SLICE_CYCLES * threads))


def cycles_when_shared(work: int, threads: int) -> int:
    threads = useful_threads(work, threads)
    return work if threads == 1 else work // threads + tuning.MIN_TASK_CYCLES


def task_count(work: int, threads: int, most: int) -> int:
    """Into how many tasks to cut `work`: at most `most`, and if possible equally many for each thread."""
    threads = useful_threads(work, threads)
    each = max(1, min(work // (tuning.TASK_CYCLES * threads), most // threads))
    return max(1, min(most, threads * each))


def product_blocks(rows: int, columns: int, nr: int, tasks: int) -> tuple[int, int]:
    """The rows and columns of each of about `tasks` blocks: those that finish soonest, copying included."""

    def blocks(across: int) -> tuple[int, int]:
        down = max(math.ceil(tasks / across), math.ceil(rows / tuning.MC_UNPACKED))
        return tuning.MR * math.ceil(rows / down / tuning.MR), nr * math.ceil(columns / across / nr)

    def time(block: tuple[int, int]) -> float:
        height, width = min(block[0], rows), min(block[1], columns)
        turns = math.ceil(math.ceil(rows / height) * math.ceil(columns / width) / tasks)
        return turns * (height * width + 16 * height + 12 * width)

    return min(map(blocks, range(1, tasks + 1)), key=time)


def applies_deep_weights(item: Item) -> bool:
    """Whether it multiplies by a row-major variable. Split along k, each thread reads the rows that it also updates."""
    return any(product.b.buffer.role == "variable" and product.b.strides[-1] == 1 for product in item.products())


def in_parts(item: Item, threads: int) -> list[Kernel]:
    """The item as a split reduction, if that could pay at some values of the named sizes. Otherwise nothing."""
    if threads == 1 or (reduction := item.reduction()) is None:
        return []
    size, length = sizes.product(reduction.result.shape), reduction.length
    bounded = isinstance(size, int) or applies_deep_weights(item)
    small = bounded and sizes.typical(size) <= tuning.SPLIT_RESULT_ELEMENTS
    if not small or (isinstance(length, int) and length < tuning.SPLIT_FROM_TERMS * threads):
        return []
    return split_reductions.in_pieces(item, min(threads, tuning.SPLIT_PIECES))


def split_pays(item: Item, threads: int, value: Callable[[Dim], int]) -> bool:
    """Whether to use the split of `in_parts` at the sizes of one call. Each thread then reads its own rows."""
    reduction = item.reduction()
    assert reduction is not None
    length = value(reduction.length)
    if applies_deep_weights(item) and length < 4 * value(reduction.result.shape[0]):
        return False  # the partial results would be more to pass between cores than the weights
    return length >= tuning.SPLIT_FROM_TERMS * threads
