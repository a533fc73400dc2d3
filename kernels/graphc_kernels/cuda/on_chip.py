"""How a block keeps the weights of a loop's products on chip. The layout is that of staged.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

from graphc.graph.dtypes import FLOAT32, DType
from graphc_kernels.cuda import tuning
from graphc_kernels.cuda.scalars import TYPES
from graphc_kernels.cuda.target import THREADS, WARP, Target, blocks_of

_PACK_BYTES = 16


class Unit(NamedTuple):
    """An arithmetic unit: `lanes` threads multiply `rows` rows by a pack of `wide` columns and `deep` words."""

    name: str
    word_bytes: int
    per_word: int
    lanes: int
    wide: int
    deep: int
    rows: int
    most_packs_across: int  # each needs registers for its sums


def unit_for(dtype: DType, precision: str, target: Target) -> Unit:
    if dtype == FLOAT32 and precision != "float32" and target.has_tensor_cores:
        paired = precision == "bfloat16"
        return Unit(f"TensorCore<{str(paired).lower()}>", 4, 1 + paired, WARP, 16, 8, 8, 8)
    return Unit(f"Exact<{TYPES[dtype]}>", dtype.itemsize, 1, 1, 1, _PACK_BYTES // dtype.itemsize, 4, 4)


class Staging(NamedTuple):
    unit: Unit
    depth: int
    columns: int
    across: int
    held: int = 0

    @property
    def splits(self) -> int:
        return THREADS // self.unit.lanes // self.across

    @property
    def each(self) -> int:
        return blocks_of(self.columns, self.across * self.unit.wide)

    @property
    def steps(self) -> int:
        return blocks_of(self.depth, self.splits * self.unit.deep * self.unit.per_word)

    @property
    def stored_bytes(self) -> int:
        return (self.steps - self.held) * self.each * THREADS * _PACK_BYTES

    @property
    def scratch_bytes(self) -> int:
        """For a tile of the left operand's rows, and each split's sums."""
        unit = self.unit
        words = self.splits * (self.steps * unit.deep + self.across * self.each * unit.wide)
        return unit.rows * (words * unit.word_bytes + _PACK_BYTES)

    @property
    def type(self) -> str:
        numbers = (self.depth, self.columns, self.across, self.each, self.steps, self.held)
        return f"Staged<{self.unit.name}, {', '.join(map(str, numbers))}>"


def arrange(unit: Unit, depth: int, columns: int) -> Staging | None:
    """The grid of workers with the least to do: packs to multiply, loads of the left operand, splits to add up."""
    options = [Staging(unit, depth, columns, 1 << bits) for bits in range((THREADS // unit.lanes).bit_length())]
    possible = [option for option in options if option.each <= unit.most_packs_across]
    return min(possible, key=lambda each: each.steps * (4 * each.each + 1) + each.splits, default=None)


def with_registers(stagings: Sequence[Staging]) -> list[Staging]:
    """The same layouts, with as much of the weights in registers as fits."""
    free, result = tuning.PACKS_IN_REGISTERS, []
    for staging in stagings:
        result.append(staging._replace(held=min(staging.steps, free // staging.each)))
        free -= result[-1].held * staging.each
    return result
