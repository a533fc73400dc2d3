"""Products of one row. Each weight is used once, so it is read where it lies, in the order of memory.

Both functions are `f(a, cs_a, b, pitch, c, depth, columns)`, with strides in bytes.
"""

from graphc_kernels.cpu import tuning
from graphc_kernels.cpu.ir import I64, POINTER, Cell, Function, Type, Value
from graphc_kernels.cpu.tiles import Tiling


def _function() -> Function:
    return Function([POINTER, I64, POINTER, I64, POINTER, I64, I64])


def sum_of_rows(tiling: Tiling) -> Function:
    """For weights whose rows are contiguous, and `pitch` apart."""
    f, lanes, itemsize = _function(), tiling.lanes, tiling.dtype.itemsize
    a, cs_a, b, pitch, c, depth, columns = f.parameters
    whole, full = depth - depth % tuning.ONE_ROW_STREAMS, columns - columns % lanes
    for start, stop, count in ((0, whole, tuning.ONE_ROW_STREAMS), (whole, depth, 1)):
        with f.loop(start, stop, count) as k:
            factors = [f.splat(f.load(Type.of(tiling.dtype), a + (k + i) * cs_a), lanes) for i in range(count)]
            for first, last in ((0, full), (full, columns)):
                with f.loop(first, last, lanes) as j:
                    mask, place = None if last is full else f.first_lanes(columns - j, lanes), c + j * itemsize
                    total = f.select(k > 0, f.load(tiling.vector, place, mask), 0)
                    for i, factor in enumerate(factors):
                        row = f.load(tiling.vector, b + (k + i) * pitch + j * itemsize, mask)
                        total = f.intrinsic("fmuladd", factor, row, total)
                    f.store(total, place, mask)
    return f


def dot_products(tiling: Tiling) -> Function:
    """For a contiguous row, and weights whose columns are contiguous, and `pitch` apart."""
    f, lanes, itemsize = _function(), tiling.lanes, tiling.dtype.itemsize
    a, _, b, pitch, c, depth, columns = f.parameters
    count, full = min(tuning.ONE_ROW_STREAMS, lanes), depth - depth % lanes
    with f.loop(0, columns, count) as j:
        starts = [b + (j + i).at_most(columns - 1) * pitch for i in range(count)]
        sums = [Cell(f.constant(tiling.vector, 0)) for _ in starts]
        for first, last in ((0, full), (full, depth)):
            with f.loop(first, last, lanes) as k:
                mask = None if last is full else f.first_lanes(depth - k, lanes)
                row = f.load(tiling.vector, a + k * itemsize, mask)
                for start, cell in zip(starts, sums):
                    column = f.load(tiling.vector, start + k * itemsize, mask)
                    cell.set(f.intrinsic("fmuladd", row, column, cell.get()))
        f.store(_totals([cell.get() for cell in sums]), c + j * itemsize, f.first_lanes(columns - j, count))
    return f


def _totals(vectors: list[Value]) -> Value:
    """One vector with the sum of each. Every round adds neighbouring lanes, of two vectors at once."""
    f, count = vectors[0].function, len(vectors)

    def pairs_added(a: Value, b: Value, lanes: int) -> Value:
        return f.binary("fadd", *(f.shuffle(a, b, range(start, 2 * lanes, 2)) for start in (0, 1)))

    while len(vectors) > 1:
        vectors = [pairs_added(a, b, a.type.lanes) for a, b in zip(vectors[::2], vectors[1::2])]
    (result,) = vectors
    while result.type.lanes > count:
        result = pairs_added(result, result, result.type.lanes // 2)
    return result
