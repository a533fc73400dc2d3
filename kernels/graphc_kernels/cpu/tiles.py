"""The micro-kernel: an MR x NR tile of C in registers, the inner loop of every product. Strides are in bytes."""

import math
from dataclasses import dataclass

from graphc.graph.dtypes import FLOAT32, DType
from graphc_kernels.cpu.ir import I64, POINTER, Cell, Function, Type, Value
from graphc_kernels.cpu.target import Target


@dataclass(frozen=True)
class Tiling:
    """B is cut into panels of at most `nr` columns. A packed panel has its rows side by side.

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
        """How many steps along k one packed element holds."""
        return 2 if self.paired else 1

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.dtype.itemsize

    @property
    def vectors(self) -> int:
        """NR, in vectors."""
        return self.target.registers // 8  # leaves room for a row of the panel and one broadcast value

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def vector(self) -> Type:
        return Type.of(self.dtype, self.lanes)

    def nr_for(self, columns: int) -> int:
        """The widest panels that are nearly equal: a last panel of one vector would run at half speed."""
        vectors = max(math.ceil(columns / self.lanes), 1)
        return math.ceil(vectors / math.ceil(vectors / self.vectors)) * self.lanes

    def pitch(self, columns: Value) -> Value:
        """Between the rows of a packed panel."""
        return columns.blocks_of(self.lanes) * self.target.vector_bytes


def micro_kernel(tiling: Tiling, rows: int, vectors: int) -> Function:
    """C = A @ B, or C += A @ B, for `rows` rows and `vectors` vectors. It prefetches a line for each step along k."""
    f = Function([POINTER, I64, I64, POINTER, I64, POINTER, I64, I64, I64, I64, POINTER, I64])
    a, rs_a, cs_a, b, rs_b, c, rs_c, depth, columns, accumulates, prefetch, prefetch_step = f.parameters
    size, vector = tiling.target.vector_bytes, tiling.vector
    places = [[c + rs_c * i + j * size for j in range(vectors)] for i in range(rows)]
    for place in (place for row in places for place in row[:: max(64 // size, 1)]):
        f.prefetch(place, 3, to_write=True)
    sums = [[Cell(f.constant(vector, 0)) for _ in range(vectors)] for _ in range(rows)]
    with f.loop(0, depth) as k:
        if rows > 2:  # lower tiles are bound by their loads already
            f.prefetch(prefetch + k * prefetch_step, 2)
        panel_row = [f.load(vector, b + k * rs_b + j * size) for j in range(vectors)]
        for i in range(rows):
            factor = f.splat(f.load(Type(vector.element), a + rs_a * i + k * cs_a), tiling.lanes)
            for cell, value in zip(sums[i], panel_row):
                cell.set(_multiply_add(tiling, factor, value, cell.get()))
    last = f.first_lanes(columns - (vectors - 1) * tiling.lanes, tiling.lanes)
    outputs = [
        (cell, place, last if j == vectors - 1 else None)
        for row in zip(sums, places)
        for j, (cell, place) in enumerate(zip(*row))
    ]
    with f.when(accumulates.differs(0)):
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
