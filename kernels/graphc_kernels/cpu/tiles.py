"""The register tile, which is the inner loop of every matrix product. Strides are in bytes."""

import math
from dataclasses import dataclass

from graphc.graph.dtypes import FLOAT32, DType
from graphc_kernels.cpu.ir import I64, POINTER, Cell, Function, Type, Value
from graphc_kernels.cpu.target import Target

TILE_ROWS = 6


@dataclass(frozen=True)
class Tiling:
    """The right operand is cut into panels of at most `columns`. A packed panel has its rows side by side.

    If `paired`, packing rounds float32 to bfloat16, and one element holds two steps of the depth.
    """

    target: Target
    dtype: DType
    paired: bool = False

    @staticmethod
    def choose(target: Target, dtype: DType, precision: str) -> "Tiling":
        return Tiling(target, dtype, precision == "bfloat16" and dtype == FLOAT32 and target.has("avx512bf16"))

    @property
    def group(self) -> int:
        return 2 if self.paired else 1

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
                cell.set(_multiply_add(tiling, factor, value, cell.get()))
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


def _multiply_add(tiling: Tiling, a: Value, b: Value, total: Value) -> Value:
    f, pairs = a.function, Type("bfloat", 2 * tiling.lanes)
    if not tiling.paired:
        return f.intrinsic("fmuladd", a, b, total)
    a, b = (f.emit(pairs, f"bitcast {value} to {pairs}") for value in (a, b))
    return f.external("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, a, b)
