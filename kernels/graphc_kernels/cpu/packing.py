"""Copying a product's operands into the order, and the type, that tiles read. Strides are in bytes."""

from graphc_kernels.cpu.ir import I64, POINTER, Function, Type, Value
from graphc_kernels.cpu.tiles import Tiling
from graphc_kernels.cpu.transposes import transposed
from graphc_kernels.cpu.tuning import MR


def _rounded(first: Value, second: Value, order: list[int]) -> Value:
    """Two float32 vectors as bfloat16, in the order of `order`, in one vector that passes for float32."""
    f, lanes = first.function, first.type.lanes
    halves = f.external(f"llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * lanes}", Type("bfloat", 2 * lanes), second, first)
    return f.emit(first.type, f"bitcast {f.shuffle(halves, halves, order)} to {first.type}")


def _across(tiling: Tiling, source: Value, step: Value, left: Value, mask: Value | None, type: Type) -> Value:
    """A vector of one step of the depth, from a row or two. `left` is how much depth there still is."""
    f, lanes = source.function, type.lanes
    first = f.load(type, source, mask)
    if not tiling.paired:
        return first
    exists = f.splat(left > 1, lanes)
    second = f.load(type, source + step, exists if mask is None else mask & exists)
    return _rounded(first, second, [i // 2 + i % 2 * lanes for i in range(2 * lanes)])


def _along(tiling: Tiling, source: Value, jump: Value | int, left: Value) -> Value:
    """A vector of successive steps of the depth. Its second half starts `jump` bytes on."""
    f, lanes = source.function, tiling.lanes
    first = f.load(tiling.vector, source, f.first_lanes(left, lanes))
    if not tiling.paired:
        return first
    return _rounded(
        first, f.load(tiling.vector, source + jump, f.first_lanes(left - lanes, lanes)), [*range(2 * lanes)]
    )


def pack_panel(tiling: Tiling) -> Function:
    """Copy `depth` rows of up to one panel's columns. Padding lanes hold anything: no result keeps them."""
    f = Function([POINTER, POINTER, I64, I64, I64, I64])
    packed, b, rs_b, cs_b, depth, columns = f.parameters
    itemsize, lanes, pitch = tiling.dtype.itemsize, tiling.lanes, tiling.pitch(columns)
    steps, by_rows = depth.blocks_of(tiling.group), cs_b.equals(itemsize)
    by_columns = rs_b.equals(itemsize) & (by_rows ^ 1)
    for contiguous, condition in ((True, by_rows), (False, (by_rows | by_columns) ^ 1)):
        with f.when(condition), f.loop(0, steps) as k, f.loop(0, columns, lanes) as j:
            source = b + k * tiling.group * rs_b + j * cs_b
            source = source if contiguous else source + f.sequence("i64", range(lanes)) * cs_b
            mask = f.first_lanes(columns - j, lanes)
            row = _across(tiling, source, rs_b, depth - k * tiling.group, mask, tiling.vector)
            f.store(row, packed + k * pitch + j * itemsize)
    with f.when(by_columns), f.loop(0, columns, lanes) as j, f.loop(0, steps, lanes) as k:
        top = k * tiling.group
        starts = [b + (j + i).at_most(columns - 1) * cs_b + top * itemsize for i in range(lanes)]
        block = transposed([_along(tiling, start, lanes * itemsize, depth - top) for start in starts])
        for i in reversed(range(lanes)):  # rows past the end land on the last one, which is written after them
            f.store(block[i], packed + (k + i).at_most(steps - 1) * pitch + j * itemsize)
    return f


def pack_tiles(tiling: Tiling) -> Function:
    """Copy a transposed left operand, so that each tile reads memory in order. Tiles have one spare step."""
    f = Function([POINTER, POINTER, I64, I64, I64])
    packed, a, step, depth, rows = f.parameters
    itemsize, type, steps = tiling.dtype.itemsize, Type.of(tiling.dtype, 8), depth.blocks_of(tiling.group)
    whole = (rows - 2).at_least(0) // MR * MR  # a vector reaches two rows past its tile
    with f.loop(0, steps) as k:
        source, place = a + k * tiling.group * step, packed + k * (MR * itemsize)
        for start, stop in ((0, whole), (whole, rows)):
            with f.loop(start, stop, MR) as i:
                for row in range(tiling.group):
                    f.prefetch(source + step * (8 + row) + i * itemsize, 2)
                mask = None if stop is whole else f.first_lanes(rows - i, 8)
                value = _across(tiling, source + i * itemsize, step, depth - k * tiling.group, mask, type)
                f.store(value, place + i * (steps + 1) * itemsize)
    return f


def round_rows(tiling: Tiling) -> Function:
    """Copy a left operand as bfloat16, row by row. Each row is written in whole vectors."""
    f = Function([POINTER, I64, POINTER, I64, I64, I64, I64])
    packed, pitch, a, rs_a, cs_a, depth, rows = f.parameters
    contiguous = cs_a.equals(4)
    for gathers, condition in ((False, contiguous), (True, contiguous ^ 1)):
        with f.when(condition), f.loop(0, rows) as i, f.loop(0, depth, 2 * tiling.lanes) as k:
            source = a + i * rs_a + k * cs_a
            source = source + f.sequence("i64", range(tiling.lanes)) * cs_a if gathers else source
            f.store(_along(tiling, source, cs_a * tiling.lanes, depth - k), packed + i * pitch + k * 2)
    return f
