"""Matrix products, C (m x n) = A (m x k) @ B (k x n). One module serves every Program of a dtype.

The loops and their names follow BLIS. The micro-kernel keeps an MR x NR tile of C in registers. The macro-kernel
runs it down an MC x KC block of A, against one KC x NR micro-panel of B. A task has NC of the columns. `rs` and
`cs` are the strides between rows and between columns, in bytes.

A B that is used again and again is packed once, by `pack`. Any other is packed block by block as `multiply`
reaches it. Each element is summed in the same order however the work is shared out.
"""

import itertools
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from graphc_kernels.cpu import ir, one_row, packing, tiles, tuning
from graphc_kernels.cpu.ir import I64, POINTER, Cell, Function, Value
from graphc_kernels.cpu.tiles import Tiling
from graphc_kernels.cpu.tuning import KC, KC_ROUNDED, MC, MC_UNPACKED, MR

SCRATCH_BYTES = 1 << 20  # for each thread: holds a packed block of A and a micro-panel of B

T = TypeVar("T")


class Method(IntEnum):
    """How `multiply` reads B. Each names a function."""

    from_unpacked = 0
    from_packed = 1
    by_rows = 2  # this and the next are for an A of one row
    by_columns = 3


class Operands(NamedTuple, Generic[T]):
    """The arguments of `multiply`. After them come three for each batch axis: its size, and the strides of A and B.

    With `task_rows` 0, a unit of work is one row. Otherwise it is a `task_rows` x `nc` block of one batch element.
    """

    a: T
    b: T
    c: T
    rs_a: T
    cs_a: T
    rs_b: T
    cs_b: T
    m: T
    k: T
    n: T
    nr: T
    method: T
    task_rows: T
    nc: T
    batch_axes: T


class _BlockOfA(NamedTuple):
    """Micro-panels of `mr` rows each, `ps` bytes apart."""

    start: Value
    rs: Value
    cs: Value
    ps: Value
    mr: Value


class _PanelOfB(NamedTuple):
    start: Value
    rs: Value


class _BlockOfC(NamedTuple):
    """`mc` x `nr` sums of `kc` terms. They are added to what is there unless `accumulates` is 0."""

    start: Value
    rs: Value
    mc: Value
    kc: Value
    nr: Value
    accumulates: Value


class _Prefetch(NamedTuple):
    """The next micro-panel of B. Tile `i` fetches `start + i * per_tile + p * per_step` at its step `p`."""

    start: Value
    per_step: Value | int
    per_tile: Value | int


def _operands(f: Function) -> Operands[Value]:
    return Operands(*(f.load(POINTER if i < 3 else I64, f.parameters[0] + 8 * i) for i in range(len(Operands._fields))))


def _macro_kernel(tiling: Tiling) -> Function:
    """Runs the micro-kernel down a block of A. `_call_macro_kernel` gives the order of its parameters."""
    f = Function([])
    a, b = _BlockOfA(*f.add_parameters(POINTER, *[I64] * 4)), _PanelOfB(*f.add_parameters(POINTER, I64))
    c, prefetch = _BlockOfC(*f.add_parameters(POINTER, *[I64] * 5)), _Prefetch(*f.add_parameters(POINTER, I64, I64))
    lines = tiling.nr * tiling.dtype.itemsize // 64  # in a row of B; so many tiles prefetch
    with f.loop(0, c.mc.blocks_of(a.mr)) as i:
        shape = ((c.mc - i * a.mr).at_most(a.mr) - 1) * tiling.vectors + c.nr.blocks_of(tiling.lanes) - 1
        micro_kernel = f.load(POINTER, Value(f, POINTER, "@tiles") + shape * 8)
        fetched = f.select(i < lines, prefetch.start + i * prefetch.per_tile, b.start)
        per_step = f.select(i < lines, f.operand(prefetch.per_step), 0)
        tile = c.start + i * a.mr * c.rs, c.rs, c.kc, c.nr, c.accumulates
        f.call(micro_kernel.text, a.start + i * a.ps, a.rs, a.cs, *b, *tile, fetched, per_step)
    return f


def _call_macro_kernel(a: _BlockOfA, b: _PanelOfB, c: _BlockOfC, prefetch: _Prefetch) -> None:
    a.start.function.call("@macro_kernel", *a, *b, *c, *prefetch)


def _block_function() -> tuple[Function, Operands[Value], list[Value]]:
    """`f(arguments, a, b, c, rows, first column, last column, scratch)`, with a and c at the block's first row."""
    f = Function([POINTER, POINTER, POINTER, POINTER, I64, I64, I64, POINTER])
    return f, _operands(f), f.parameters[1:]


def _block_of_a(tiling: Tiling, x: Operands[Value], a: Value, mc: Value, kc: Value, room: Value) -> _BlockOfA:
    """A where it lies, or rounded to bfloat16 in `room`. Its micro-panels are of nearly equal height."""
    f, mr = a.function, mc.blocks_of(mc.blocks_of(MR))
    if not tiling.paired:
        return _BlockOfA(a, x.rs_a, x.cs_a, mr * x.rs_a, mr)
    pitch = kc.blocks_of(2 * tiling.lanes) * 64 + 64
    f.call("@round_rows", room, pitch, a, x.rs_a, x.cs_a, kc, mc)
    return _BlockOfA(room, pitch, f.constant(I64, 4), mr * pitch, mr)


def _from_packed(tiling: Tiling) -> Function:
    """The loops around the macro-kernel, for a B that `pack` has copied."""
    f, x, (a, b, c, rows, first, last, scratch) = _block_function()
    itemsize, group = tiling.dtype.itemsize, tiling.group
    even_mc = rows.blocks_of(rows.blocks_of(MC)).blocks_of(MR) * MR
    rs_c = x.n * itemsize
    with f.loop(0, rows, even_mc) as ic, f.loop(0, x.k, KC_ROUNDED) as top:
        mc, depth = (rows - ic).at_most(even_mc), (x.k - top).at_most(KC_ROUNDED)
        left = _block_of_a(tiling, x, a + ic * x.rs_a + top * x.cs_a, mc, depth, scratch)
        with f.loop(first, last, x.nr) as jr, f.loop(0, depth.blocks_of(group), KC) as pc:
            nr, kc = (last - jr).at_most(x.nr), (depth.blocks_of(group) - pc).at_most(KC)
            pitch = tiling.pitch(nr)
            right = _PanelOfB(b + jr * x.k.blocks_of(group) * itemsize + (top // group + pc) * pitch, pitch)
            out = _BlockOfC(c + ic * rs_c + jr * itemsize, rs_c, mc, kc, nr, top + pc)
            following = right.start + kc * pitch
            block = left._replace(start=left.start + pc * left.cs)
            _call_macro_kernel(block, right, out, _Prefetch(following, 64, kc * 64))
    return f


def _from_unpacked(tiling: Tiling) -> Function:
    """The loops around the macro-kernel, packing each micro-panel of B, and a transposed A, on the way."""
    f, x, (a, b, c, rows, first, last, scratch) = _block_function()
    itemsize, group = tiling.dtype.itemsize, tiling.group
    rs_c, a_copy = x.n * itemsize, scratch + KC * 256  # after room for the widest micro-panel of B
    packs_a = x.rs_a.equals(itemsize) & ((x.cs_a >= tuning.PACK_A_FROM_STRIDE) & (last - first > x.nr) | tiling.paired)
    with f.loop(0, rows, MC_UNPACKED) as ic, f.loop(0, x.k, KC * group) as pc:
        mc, depth = (rows - ic).at_most(MC_UNPACKED), (x.k - pc).at_most(KC * group)
        source, kc = a + ic * x.rs_a + pc * x.cs_a, depth.blocks_of(group)
        with f.when(packs_a):
            f.call("@pack_tiles", a_copy, source, x.cs_a, depth, mc)
        packed = a_copy, itemsize, MR * itemsize, (kc + 1) * (MR * itemsize), MR
        plain = _block_of_a(tiling, x, source, mc, f.select(packs_a, f.constant(I64, 0), depth), a_copy)
        left = _BlockOfA(*(f.select(packs_a, f.operand(yes), no) for yes, no in zip(packed, plain)))
        with f.loop(first, last, x.nr) as jr:
            nr, panel = (last - jr).at_most(x.nr), b + pc * x.rs_b + jr * x.cs_b
            right = _panel_of_b(tiling, x, panel, mc, depth, nr, scratch)
            next_row = b + (pc + depth) * x.rs_b + first * x.cs_b
            following = f.select(jr + nr < last, panel + nr * x.cs_b, next_row)
            out = _BlockOfC(c + ic * rs_c + jr * itemsize, rs_c, mc, kc, nr, pc)
            _call_macro_kernel(left, right, out, _Prefetch(following, x.rs_b * group, 64))
    return f


def _panel_of_b(
    tiling: Tiling, x: Operands[Value], b: Value, mc: Value, kc: Value, nr: Value, room: Value
) -> _PanelOfB:
    """A micro-panel, packed into `room`. It stays where it is if it has little use, or fits the cache as it is."""
    f, near = b.function, (mc <= 2 * MR) | (x.rs_b <= tuning.PACK_B_ABOVE_STRIDE)
    direct = x.cs_b.equals(tiling.dtype.itemsize) & (nr % tiling.lanes).equals(0) & near & (not tiling.paired)
    with f.when(direct ^ 1):
        f.call("@pack_panel", room, b, x.rs_b, x.cs_b, kc, nr)
    return _PanelOfB(f.select(direct, b, room), f.select(direct, x.rs_b, tiling.pitch(nr)))


def _of_one_row(tiling: Tiling, method: Method) -> Function:
    f, x, (a, b, c, _, first, last, _) = _block_function()
    callee, pitch = ("@sum_of_rows", x.rs_b) if method is Method.by_rows else ("@dot_products", x.cs_b)
    f.call(callee, a, x.cs_a, b + first * x.cs_b, pitch, c + first * tiling.dtype.itemsize, x.k, last - first)
    return f


def _multiply(tiling: Tiling) -> Function:
    f = ir.entry_point()
    args, begin, end, scratch = f.parameters
    x, itemsize = _operands(f), tiling.dtype.itemsize
    routine = f.load(POINTER, Value(f, POINTER, "@methods") + x.method * 8)

    def block(a: Value, b: Value, c: Value, top: Value, rows: Value, first: Value | int, last: Value) -> None:
        c = c + top * x.n * itemsize
        with f.when(x.k.equals(0)), f.loop(0, rows) as i, f.loop(first, last) as j:
            f.store(f.constant(ir.Type.of(tiling.dtype), 0), c + (i * x.n + j) * itemsize)
        with f.when(rows > 0):
            f.call(routine.text, args, a + top * x.rs_a, b, c, rows, first, last, scratch)

    with f.when(x.task_rows.equals(0)):
        block(x.a, x.b, x.c, begin, end - begin, 0, x.n)
    with f.when(x.task_rows.differs(0)), f.loop(begin, end) as unit:
        down, across = x.m.blocks_of(x.task_rows), x.n.blocks_of(x.nc)
        element, top = unit // (down * across), unit // across % down * x.task_rows
        first = unit % across * x.nc
        a, b = _batch_element(f, x, element)
        c = x.c + element * x.m * x.n * itemsize
        block(a, b, c, top, (x.m - top).at_most(x.task_rows), first, (first + x.nc).at_most(x.n))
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
    """Packs all of B. Its arguments are the copy's address, b, rs_b, cs_b, k, n and nr. A unit is a panel."""
    f = ir.entry_point()
    args, begin, end, _ = f.parameters
    packed, b, rs_b, cs_b, k, n, nr = (f.load(POINTER if i < 2 else I64, args + 8 * i) for i in range(7))
    with f.loop(begin * nr, end * nr, nr) as jr:
        place = packed + jr * k.blocks_of(tiling.group) * tiling.dtype.itemsize
        f.call("@pack_panel", place, b + jr * cs_b, rs_b, cs_b, k, (n - jr).at_most(nr))
    return f


def _table(name: str, functions: list[str]) -> str:
    return f"@{name} = internal constant [{len(functions)} x ptr] [{', '.join(f'ptr @{each}' for each in functions)}]"


def module(tiling: Tiling) -> str:
    """It exports `multiply` and `pack`."""
    shapes = itertools.product(range(1, MR + 1), range(1, tiling.vectors + 1))
    inner = {f"tile{rows}x{vectors}": tiles.micro_kernel(tiling, rows, vectors) for rows, vectors in shapes}
    tables = [_table("tiles", [*inner]), _table("methods", [method.name for method in Method])]
    inner |= {
        "pack_panel": packing.pack_panel(tiling),
        "pack_tiles": packing.pack_tiles(tiling),
        **({"round_rows": packing.round_rows(tiling)} if tiling.paired else {}),
        "macro_kernel": _macro_kernel(tiling),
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
