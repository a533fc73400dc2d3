"""Matrix products: the loops round the register tiles. One module serves every Program of a dtype.

A right operand that is used again and again is packed once, by `pack`. Any other is packed block by block
as `multiply` reaches it. Each element is summed in the same order however the work is shared out.
"""

import itertools
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from graphc_kernels.cpu import ir, one_row, packing, tiles
from graphc_kernels.cpu.ir import I64, POINTER, Cell, Function, Value
from graphc_kernels.cpu.tiles import TILE_ROWS, Tiling

DEPTH_BLOCK = 128  # a panel this deep stays in the first cache
ROW_BLOCK = 96  # rows that share a pass over a packed operand
TRANSPOSED_ROW_BLOCK = 768  # rows of a transposed operand that are packed at once
_OUTER_DEPTH = 2048  # of a left operand that is rounded at once
SCRATCH_BYTES = 1 << 20  # holds any of these blocks

T = TypeVar("T")


class Method(IntEnum):
    """How `multiply` reads its right operand. Each names a function."""

    from_unpacked = 0
    from_packed = 1
    by_rows = 2  # this and the next are for a left operand of one row
    by_columns = 3


class Operands(NamedTuple, Generic[T]):
    """The words of `multiply`. After them come three for each batch axis: its size, and the strides of a and b.

    With `task_rows` 0, a unit of work is one row. Otherwise it is a block of one batch element.
    """

    a: T
    b: T
    c: T
    a_row: T
    a_step: T
    b_step: T
    b_column: T
    rows: T
    depth: T
    columns: T
    panel: T
    method: T
    task_rows: T
    task_columns: T
    batch_axes: T


def _operands(f: Function) -> Operands[Value]:
    return Operands(*(f.load(POINTER if i < 3 else I64, f.parameters[0] + 8 * i) for i in range(len(Operands._fields))))


def _panel(tiling: Tiling) -> Function:
    """All rows against one block of a panel. Meanwhile the tiles fetch the next block, a column of lines each."""
    f = Function([POINTER, I64, I64, I64, I64, POINTER, I64, POINTER, I64, I64, I64, I64, I64, POINTER, I64, I64])
    a, a_row, a_step, a_tile, height, b, b_step, c, c_row, rows, depth, columns, adds, ahead, step, turn = f.parameters
    lines = tiling.columns * tiling.dtype.itemsize // 64
    with f.loop(0, rows.blocks_of(height)) as i:
        shape = ((rows - i * height).at_most(height) - 1) * tiling.vectors + columns.blocks_of(tiling.lanes) - 1
        routine = f.load(POINTER, Value(f, POINTER, "@tiles") + shape * 8)
        fetch = f.select(i < lines, ahead + i * turn, b), f.select(i < lines, step, 0)
        place = c + i * height * c_row
        f.call(routine.text, a + i * a_tile, a_row, a_step, b, b_step, place, c_row, depth, columns, adds, *fetch)
    return f


def _block_function() -> tuple[Function, Operands[Value], list[Value]]:
    """`f(words, a, b, c, rows, first column, last column, scratch)`, with a and c at the block's first row."""
    f = Function([POINTER, POINTER, POINTER, POINTER, I64, I64, I64, POINTER])
    return f, _operands(f), f.parameters[1:]


def _even_height(rows: Value) -> Value:
    return rows.blocks_of(rows.blocks_of(TILE_ROWS))


def _left_operand(tiling: Tiling, x: Operands[Value], a: Value, rows: Value, depth: Value, room: Value) -> list[Value]:
    """A block of the left operand as tiles read it: its address, its strides (row, step, tile), the tiles' height."""
    f, height = a.function, _even_height(rows)
    if not tiling.paired:
        return [a, x.a_row, x.a_step, height * x.a_row, height]
    pitch = depth.blocks_of(2 * tiling.lanes) * 64 + 64
    f.call("@round_rows", room, pitch, a, x.a_row, x.a_step, depth, rows)
    return [room, pitch, f.constant(I64, 4), height * pitch, height]


def _from_packed(tiling: Tiling) -> Function:
    f, x, (a, b, c, rows, first, last, scratch) = _block_function()
    itemsize, group = tiling.dtype.itemsize, tiling.group
    block = rows.blocks_of(rows.blocks_of(ROW_BLOCK)).blocks_of(TILE_ROWS) * TILE_ROWS
    c_row = x.columns * itemsize
    with f.loop(0, rows, block) as i, f.loop(0, x.depth, _OUTER_DEPTH) as top:
        count, deep = (rows - i).at_most(block), (x.depth - top).at_most(_OUTER_DEPTH)
        left, *strides = _left_operand(tiling, x, a + i * x.a_row + top * x.a_step, count, deep, scratch)
        with f.loop(first, last, x.panel) as j, f.loop(0, deep.blocks_of(group), DEPTH_BLOCK) as k:
            columns, steps = (last - j).at_most(x.panel), (deep.blocks_of(group) - k).at_most(DEPTH_BLOCK)
            pitch = tiling.pitch(columns)
            panel = b + j * x.depth.blocks_of(group) * itemsize + (top // group + k) * pitch
            out = c + i * c_row + j * itemsize, c_row, count, steps, columns, top + k
            ahead = panel + steps * pitch
            f.call("@panel", left + k * strides[1], *strides, panel, pitch, *out, ahead, 64, steps * 64)
    return f


def _from_unpacked(tiling: Tiling) -> Function:
    f, x, (a, b, c, rows, first, last, scratch) = _block_function()
    itemsize, group = tiling.dtype.itemsize, tiling.group
    c_row, a_copy = x.columns * itemsize, scratch + DEPTH_BLOCK * 256
    transposed = x.a_row.equals(itemsize) & ((x.a_step >= 256) & (last - first > x.panel) | tiling.paired)
    with f.loop(0, rows, TRANSPOSED_ROW_BLOCK) as i, f.loop(0, x.depth, DEPTH_BLOCK * group) as k:
        count, depth = (rows - i).at_most(TRANSPOSED_ROW_BLOCK), (x.depth - k).at_most(DEPTH_BLOCK * group)
        source, steps = a + i * x.a_row + k * x.a_step, depth.blocks_of(group)
        with f.when(transposed):
            f.call("@pack_tiles", a_copy, source, x.a_step, depth, count)
        copied = a_copy, itemsize, TILE_ROWS * itemsize, (steps + 1) * (TILE_ROWS * itemsize), TILE_ROWS
        plain = _left_operand(tiling, x, source, count, f.select(transposed, f.constant(I64, 0), depth), a_copy)
        left = [f.select(transposed, f.operand(yes), no) for yes, no in zip(copied, plain)]
        with f.loop(first, last, x.panel) as j:
            columns, panel = (last - j).at_most(x.panel), b + k * x.b_step + j * x.b_column
            right = _right_operand(tiling, x, panel, count, depth, columns, scratch)
            next_row = b + (k + depth) * x.b_step + first * x.b_column
            ahead = f.select(j + columns < last, panel + columns * x.b_column, next_row)
            out = c + i * c_row + j * itemsize, c_row, count, steps, columns, k
            f.call("@panel", *left, *right, *out, ahead, x.b_step * group, 64)
    return f


def _right_operand(
    tiling: Tiling, x: Operands[Value], b: Value, rows: Value, depth: Value, columns: Value, room: Value
) -> tuple[Value, Value]:
    """A block of a panel and its pitch. It stays where it is if it has little use, or fits the cache as it is."""
    f, near = b.function, (rows <= 2 * TILE_ROWS) | (x.b_step <= 256)
    direct = x.b_column.equals(tiling.dtype.itemsize) & (columns % tiling.lanes).equals(0) & near & (not tiling.paired)
    with f.when(direct ^ 1):
        f.call("@pack_panel", room, b, x.b_step, x.b_column, depth, columns)
    return f.select(direct, b, room), f.select(direct, x.b_step, tiling.pitch(columns))


def _of_one_row(tiling: Tiling, method: Method) -> Function:
    f, x, (a, b, c, _, first, last, _) = _block_function()
    callee, pitch = ("@sum_of_rows", x.b_step) if method is Method.by_rows else ("@dot_products", x.b_column)
    f.call(callee, a, x.a_step, b + first * x.b_column, pitch, c + first * tiling.dtype.itemsize, x.depth, last - first)
    return f


def _multiply(tiling: Tiling) -> Function:
    f = ir.entry_point()
    words, begin, end, scratch = f.parameters
    x, itemsize = _operands(f), tiling.dtype.itemsize
    routine = f.load(POINTER, Value(f, POINTER, "@methods") + x.method * 8)

    def block(a: Value, b: Value, c: Value, top: Value, rows: Value, first: Value | int, last: Value) -> None:
        c = c + top * x.columns * itemsize
        with f.when(x.depth.equals(0)), f.loop(0, rows) as i, f.loop(first, last) as j:
            f.store(f.constant(ir.Type.of(tiling.dtype), 0), c + (i * x.columns + j) * itemsize)
        with f.when(rows > 0):
            f.call(routine.text, words, a + top * x.a_row, b, c, rows, first, last, scratch)

    with f.when(x.task_rows.equals(0)):
        block(x.a, x.b, x.c, begin, end - begin, 0, x.columns)
    with f.when(x.task_rows.differs(0)), f.loop(begin, end) as unit:
        down, across = x.rows.blocks_of(x.task_rows), x.columns.blocks_of(x.task_columns)
        element, top, first = (
            unit // (down * across),
            unit // across % down * x.task_rows,
            unit % across * x.task_columns,
        )
        a, b = _batch_element(f, x, element)
        c = x.c + element * x.rows * x.columns * itemsize
        block(a, b, c, top, (x.rows - top).at_most(x.task_rows), first, (first + x.task_columns).at_most(x.columns))
    return f


def _batch_element(f: Function, x: Operands[Value], element: Value) -> tuple[Value, Value]:
    """Batch axes are listed innermost first."""
    rest, a, b = Cell(element), Cell(x.a), Cell(x.b)
    with f.loop(0, x.batch_axes) as axis:
        size, *strides = (f.load(I64, f.parameters[0] + (axis * 3 + len(x) + i) * 8) for i in range(3))
        for cell, stride in zip((a, b), strides):
            cell.set(cell.get() + rest.get() % size * stride)
        rest.set(rest.get() // size)
    return a.get(), b.get()


def _pack(tiling: Tiling) -> Function:
    """Its words are the copy's address, b, b_step, b_column, depth, columns and panel. A unit is a panel."""
    f = ir.entry_point()
    words, begin, end, _ = f.parameters
    packed, b, step, column, depth, columns, panel = (
        f.load(POINTER if i < 2 else I64, words + 8 * i) for i in range(7)
    )
    with f.loop(begin * panel, end * panel, panel) as j:
        place = packed + j * depth.blocks_of(tiling.group) * tiling.dtype.itemsize
        f.call("@pack_panel", place, b + j * column, step, column, depth, (columns - j).at_most(panel))
    return f


def _table(name: str, functions: list[str]) -> str:
    return f"@{name} = internal constant [{len(functions)} x ptr] [{', '.join(f'ptr @{each}' for each in functions)}]"


def module(tiling: Tiling) -> str:
    """It exports `multiply` and `pack`."""
    shapes = itertools.product(range(1, TILE_ROWS + 1), range(1, tiling.vectors + 1))
    inner = {f"tile{rows}x{vectors}": tiles.tile(tiling, rows, vectors) for rows, vectors in shapes}
    tables = [_table("tiles", [*inner]), _table("methods", [method.name for method in Method])]
    inner |= {
        "pack_panel": packing.pack_panel(tiling),
        "pack_tiles": packing.pack_tiles(tiling),
        **({"round_rows": packing.round_rows(tiling)} if tiling.paired else {}),
        "panel": _panel(tiling),
        "from_packed": _from_packed(tiling),
        "from_unpacked": _from_unpacked(tiling),
        "sum_of_rows": one_row.sum_of_rows(tiling),
        "dot_products": one_row.dot_products(tiling),
        "by_rows": _of_one_row(tiling, Method.by_rows),
        "by_columns": _of_one_row(tiling, Method.by_columns),
    }
    exported = {"$.multiply": _multiply(tiling), "$.pack": _pack(tiling)}
    definitions = [f.definition(name, "internal") for name, f in inner.items()]
    definitions += [f.definition(name) for name, f in exported.items()]
    return ir.module([*tables, *definitions], [*inner.values(), *exported.values()])
