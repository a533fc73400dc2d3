"""Rough costs in processor cycles, and the choices of how to share work that follow from them."""

import math
from collections.abc import Callable

from graphc.graph import sizes
from graphc.graph.primitive import PRIMITIVES
from graphc.graph.sizes import Dim
from graphc.program.program import Item, Product
from graphc.program.sweeps import Sweep
from graphc_kernels.cpu.products import TRANSPOSED_ROW_BLOCK
from graphc_kernels.cpu.tiles import TILE_ROWS

TASK = 6_000  # less than this is not worth handing to another thread
FEW_ROWS = 96  # up to this many each, threads do better to pack an operand for themselves, as they go
CACHED_BYTES = 768 * 1024  # what stays in a core's own cache
_BLOCK = 150_000  # tasks of about this size balance well, and keep a phase's rows in cache


def cost(item: Item) -> Dim:
    """In 32nds of a cycle."""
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
    return max(1, min(threads, work // TASK))


def cycles_when_shared(work: int, threads: int) -> int:
    threads = useful_threads(work, threads)
    return work if threads == 1 else work // threads + TASK


def task_count(work: int, threads: int, most: int) -> int:
    """A whole number of tasks for each thread, if there are enough."""
    threads = useful_threads(work, threads)
    each = max(1, min(work // (_BLOCK * threads), most // threads))
    return max(1, min(most, threads * each))


def product_blocks(rows: int, columns: int, panel: int, tasks: int) -> tuple[int, int]:
    """The rows and columns of each of about `tasks` blocks: those that finish soonest, copying included."""

    def blocks(across: int) -> tuple[int, int]:
        down = max(math.ceil(tasks / across), math.ceil(rows / TRANSPOSED_ROW_BLOCK))
        return TILE_ROWS * math.ceil(rows / down / TILE_ROWS), panel * math.ceil(columns / across / panel)

    def time(block: tuple[int, int]) -> float:
        height, width = min(block[0], rows), min(block[1], columns)
        turns = math.ceil(math.ceil(rows / height) * math.ceil(columns / width) / tasks)
        return turns * (height * width + 16 * height + 12 * width)

    return min(map(blocks, range(1, tasks + 1)), key=time)
