"""The inner parts of a matrix product: register tiles, and packing operands for them. Strides are in bytes."""

import math
from dataclasses import dataclass

from graphc.graph.dtypes import DType
from graphc_kernels.cpu.ir import I64, POINTER, Cell, Function, Type, Value
from graphc_kernels.cpu.target import Target

TILE_ROWS = 6


@dataclass(frozen=True)
class Tiling:
    """The right operand is cut into panels of at most `columns`. A packed panel has its rows side by side."""

    target: Target
    dtype: DType

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.dtype.itemsize

    @property
    def vectors(self) -> int:
        return self.target.registers // 8  # leaves room for a row of the panel and one broadcast value

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def vector(self) -> Type:
        return Type.of(self.dtype, self.lanes)

    def panel_for(self, columns: int) -> int:
        """The widest panels that are nearly equal: a last panel of one vector would run at half speed."""
        vectors = max(math.ceil(columns / self.lanes), 1)
        return math.ceil(vectors / math.ceil(vectors / self.vectors)) * self.lanes

    def pitch(self, columns: Value) -> Value:
        """Between the rows of a packed panel."""
        return columns.blocks_of(self.lanes) * self.target.vector_bytes


def tile(tiling: Tiling, rows: int, vectors: int) -> Function:
    """c = a @ b, or c += a @ b, for one tile. It also prefetches a line for each step of the depth."""
    f = Function([POINTER, I64, I64, POINTER, I64, POINTER, I64, I64, I64, I64, POINTER, I64])
    a, a_row, a_step, b, b_step, c, c_row, depth, columns, adds, ahead, ahead_step = f.parameters
    size, vector = tiling.target.vector_bytes, tiling.vector
    places = [[c + c_row * i + j * size for j in range(vectors)] for i in range(rows)]
    for place in (place for row in places for place in row[:: max(64 // size, 1)]):
        f.prefetch(place, 3, to_write=True)
    sums = [[Cell(f.constant(vector, 0)) for _ in range(vectors)] for _ in range(rows)]
    with f.loop(0, depth) as k:
        if rows > 2:  # lower tiles are bound by their loads already
            f.prefetch(ahead + k * ahead_step, 2)
        panel_row = [f.load(vector, b + k * b_step + j * size) for j in range(vectors)]
        for i in range(rows):
            factor = f.spread(f.load(Type(vector.element), a + a_row * i + k * a_step), tiling.lanes)
            for cell, value in zip(sums[i], panel_row):
                cell.set(f.intrinsic("fmuladd", factor, value, cell.get()))
    last = f.first_lanes(columns - (vectors - 1) * tiling.lanes, tiling.lanes)
    outputs = [
        (cell, place, last if j == vectors - 1 else None)
        for row in zip(sums, places)
        for j, (cell, place) in enumerate(zip(*row))
    ]
    with f.when(adds.differs(0)):
        for cell, place, mask in outputs:
            cell.set(f.binary("fadd", cell.get(), f.load(vector, place, mask)))
    for cell, place, mask in outputs:
        f.store(cell.get(), place, mask)
    return f


def pack_panel(tiling: Tiling) -> Function:
    """Copy `depth` rows of up to one panel's columns. Padding lanes hold anything: no result keeps them."""
    f = Function([POINTER, POINTER, I64, I64, I64, I64])
    packed, b, row_step, column_step, depth, columns = f.parameters
    itemsize, lanes, pitch = tiling.dtype.itemsize, tiling.lanes, tiling.pitch(columns)
    by_rows = column_step.equals(itemsize)
    by_columns = row_step.equals(itemsize) & (by_rows ^ 1)
    for contiguous, condition in ((True, by_rows), (False, (by_rows | by_columns) ^ 1)):
        with f.when(condition), f.loop(0, depth) as k, f.loop(0, columns, lanes) as j:
            source = b + k * row_step + j * column_step
            source = source if contiguous else source + f.sequence("i64", range(lanes)) * column_step
            f.store(f.load(tiling.vector, source, f.first_lanes(columns - j, lanes)), packed + k * pitch + j * itemsize)
    with f.when(by_columns), f.loop(0, columns, lanes) as j, f.loop(0, depth, lanes) as k:
        mask = f.first_lanes(depth - k, lanes)
        starts = [b + (j + i).at_most(columns - 1) * column_step + k * itemsize for i in range(lanes)]
        block = _transposed([f.load(tiling.vector, start, mask) for start in starts])
        for i in reversed(range(lanes)):  # rows past the end land on the last one, which is written after them
            f.store(block[i], packed + (k + i).at_most(depth - 1) * pitch + j * itemsize)
    return f


def _transposed(rows: list[Value]) -> list[Value]:
    """Interleaving the two halves of a square, log2(n) times over, transposes it."""
    f, n = rows[0].function, len(rows)
    low, high = ([start + i // 2 + i % 2 * n for i in range(n)] for start in (0, n // 2))
    for _ in range(n.bit_length() - 1):
        rows = [f.shuffle(rows[i], rows[i + n // 2], picks) for i in range(n // 2) for picks in (low, high)]
    return rows


def pack_tiles(tiling: Tiling) -> Function:
    """Copy a transposed left operand, so that each tile of TILE_ROWS rows reads memory in order."""
    f = Function([POINTER, POINTER, I64, I64, I64])
    packed, a, step, depth, rows = f.parameters
    itemsize, type = tiling.dtype.itemsize, Type.of(tiling.dtype, 8)
    whole = f.intrinsic("smax", rows - 2, f.constant(I64, 0)) // TILE_ROWS * TILE_ROWS  # may read 2 past the tile
    with f.loop(0, depth) as k:
        source, place = a + k * step, packed + k * (TILE_ROWS * itemsize)
        for i in range(0, 256, 64):
            f.prefetch(source + step * 4 + i, 3)
        with f.loop(0, whole, TILE_ROWS) as i:
            f.store(f.load(type, source + i * itemsize), place + i * (depth + 1) * itemsize)
        with f.loop(whole, rows, TILE_ROWS) as i:
            value = f.load(type, source + i * itemsize, f.first_lanes(rows - i, 8))
            f.store(value, place + i * (depth + 1) * itemsize)
    return f
