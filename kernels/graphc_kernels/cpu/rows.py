"""Row and column kernels as functions that do a range of their work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from graphc.graph import sizes
from graphc.graph.sizes import Dim, Shape
from graphc.primitives.reductions import identity
from graphc.program.expressions import reshaped
from graphc.program.memory import Buffer, View
from graphc.program.program import ColumnKernel, Loop, Op, RowKernel, Store, Sweep
from graphc_kernels.cpu import ir, scalar_loops, transposes
from graphc_kernels.cpu.ir import I64, POINTER, Function, Value
from graphc_kernels.cpu.narrow import across_rows
from graphc_kernels.cpu.sweep import SweepWriter
from graphc_kernels.cpu.target import Target
from graphc_kernels.cpu.words import Word, Words, room_for

_COLUMNS_PER_UNIT = 32
_WIDEST_LOCAL_SUM = 2048
_SHORT_ROW = 256
_BLOCK_ROWS = 4
_BLOCK_BYTES = 24 * 1024  # of locals, which must stay in the first cache


@dataclass(frozen=True, eq=False)
class Routine:
    """The function `name` reads `words`, and does any range of `units`. Each row is an equal run of units."""

    name: str
    words: list[Word]
    units: Dim


class ModuleWriter:
    """Collects the functions of one Program."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.names: dict[str, str] = {}
        self.functions = [_reporter()]
        self.definitions = [self.functions[0].definition("report", "internal")]

    def add(self, item: RowKernel | ColumnKernel | Loop, around: Loop | None) -> Routine:
        """A loop must be one of scalar work."""
        words = Words(ir.entry_point(), around)
        if isinstance(item, Loop):
            units: Dim = scalar_loops.write_loop(words, self.target, item)
        elif isinstance(item, RowKernel):
            units = _write_rows(words, self.target, item)
        else:
            units = _write_columns(words, self.target, item)
        code = words.function.definition("")
        if code not in self.names:
            self.names[code] = f"kernel{len(self.names)}"
            self.functions.append(words.function)
            self.definitions.append(words.function.definition(f"$.{self.names[code]}"))
        return Routine(self.names[code], list(words.values), units)

    def text(self) -> str:
        return ir.module(self.definitions, self.functions)


def _reporter() -> Function:
    """Records a failed check, unless one has failed before: later ones may be its consequence."""
    f = Function([POINTER, I64, I64])
    record, value, limit = f.parameters
    status = f.load(POINTER, record)
    claim = f"cmpxchg {status}, ptr null, {record} monotonic monotonic"
    with f.when(f.emit(ir.Type("i1"), f"extractvalue {f.emit(ir.Type('{ptr, i1}'), claim)}, 1")):
        f.store(value, record + 8)
        f.store(limit, record + 16)
    return f


def _unravel(words: Words, flat: Value, shape: Shape) -> list[Value]:
    position = []
    for size in shape[:0:-1]:
        position.append(flat % words.size(size))
        flat = flat // words.size(size)
    return [flat, *position[::-1]][: len(shape)]


@contextmanager
def _runs(f: Function, begin: Value, end: Value, size: Value) -> Iterator[tuple[Value, Value, Value]]:
    """A flat range, as one run (outer index, first, last) for each multiple of `size` that it covers."""
    with f.loop(begin // size, end.blocks_of(size)) as outer:
        yield outer, (begin - outer * size).at_least(0), (end - outer * size).at_most(size)


@contextmanager
def _stretches(words: Words, begin: Value, end: Value, shape: Shape) -> Iterator[tuple[list[Value], Value, Value]]:
    """A flat range of `shape`, as runs along its last axis: the position on the others, the first and the last."""
    if len(shape) < 2:
        yield [], begin, end
        return
    with words.function.when(begin < end), _runs(words.function, begin, end, words.size(shape[-1])) as (outer, *run):
        yield _unravel(words, outer, shape[:-1]), run[0], run[1]


def _as_one_row(kernel: RowKernel) -> Sweep | None:
    """Plain elementwise work on contiguous rows needs no row loop, and wastes no lanes on short rows."""
    count = sizes.product(kernel.rows) * kernel.sweeps[0].width
    return reshaped(kernel.sweeps[0], (count,)) if kernel.is_plain and kernel.rows and count != 1 else None


def _write_rows(words: Words, target: Target, kernel: RowKernel) -> Dim:
    _, begin, end, _ = words.function.parameters
    if (flat := _as_one_row(kernel)) is not None:
        SweepWriter(words, target, flat, []).write(begin, end)
        return flat.width
    with _stretches(words, begin, end, kernel.rows) as (outer, first, last):
        if (turned := across_rows(kernel)) is not None:
            SweepWriter(words, target, turned, outer).write(first, last)
        elif transposes.read_across(kernel):
            transposes.write_in_squares(words, target, kernel, outer, first, last)
        else:
            _write_sweeps(words, target, kernel, outer, first, last)
    return sizes.product(kernel.rows)


def _write_sweeps(
    words: Words, target: Target, kernel: RowKernel, outer: Sequence[Value], first: Value, last: Value
) -> None:
    """In a short row each sweep waits for the last one's sum. So it does several rows, which need not wait."""
    f, sweeps = words.function, [sweep for sweep in kernel.sweeps if sweep.stores]
    buffers = dict.fromkeys(view.buffer for sweep in sweeps for view in sweep.views() if view.buffer.role == "local")
    short = all(isinstance(sweep.width, int) and sweep.width <= _SHORT_ROW for sweep in sweeps)
    if not kernel.rows or len(sweeps) == 1 or not short or _BLOCK_ROWS * sum(map(room_for, buffers)) > _BLOCK_BYTES:
        with f.loop(first, last) as row:
            for sweep in sweeps:
                SweepWriter(words, target, sweep, [*outer, row][: len(kernel.rows)]).write()
        return
    rooms = {buffer: f.reserve(ir.Type("i8"), _BLOCK_ROWS * room_for(buffer)) for buffer in buffers}
    with f.loop(first, last, _BLOCK_ROWS) as top:
        for sweep in sweeps:
            with f.loop(top, (top + _BLOCK_ROWS).at_most(last)) as row:
                words.locals = {buffer: room + (row - top) * room_for(buffer) for buffer, room in rooms.items()}
                SweepWriter(words, target, sweep, [*outer, row]).write()


def _write_columns(words: Words, target: Target, kernel: ColumnKernel) -> Dim:
    """A unit is a run of columns at one kept position. Neighbouring units are done together, row by row."""
    f, width = words.function, kernel.sweep.width
    _, begin, end, _ = f.parameters
    units = (width + _COLUMNS_PER_UNIT - 1) // _COLUMNS_PER_UNIT
    reduced, sweep = _merged_rows(kernel)
    sums, dtype, (store,) = kernel.target, kernel.target.buffer.dtype, sweep.stores
    start = Op("literal", dtype, (), identity(str(store.combine), dtype))
    if store.shift is None and isinstance(width, int) and width <= _WIDEST_LOCAL_SUM:
        row = View.whole(Buffer("local", dtype, width), (width,))
        sums, sweep = (
            row.broadcast(sums.shape),
            Sweep(width, sweep.ops, [store._replace(view=row.broadcast(store.view.shape))]),
        )
    with _runs(f, begin, end, words.size(units)) as (kept, first, last):
        limits = first * _COLUMNS_PER_UNIT, (last * _COLUMNS_PER_UNIT).at_most(words.size(width))
        columns: Sequence[Value] = () if units == 1 else limits
        position = _unravel(words, kept, kernel.kept)
        with f.loop(0, words.size(sums.shape[-2])) as place:
            SweepWriter(words, target, _filling(sums, start), [*position, place]).write(*columns)
        every = _stretches(words, words.size(0), words.size(sizes.product(reduced)), reduced)
        with every as (outer, start_row, stop_row), f.loop(start_row, stop_row) as index:
            inner = [*outer, index][: len(reduced)]
            SweepWriter(words, target, sweep, position + inner, accumulates=True).write(*columns)
        if sums is not kernel.target:
            copy = _filling(kernel.target, Op("load", dtype, (), sums))
            SweepWriter(words, target, copy, [*position, words.size(0)]).write(*columns)
    return sizes.product(kernel.kept) * units


def _filling(view: View, value: Op) -> Sweep:
    return Sweep(view.shape[-1], [value], [Store(view, 0)])


def _merged_rows(kernel: ColumnKernel) -> tuple[Shape, Sweep]:
    rows = (sizes.product(kernel.reduced),)
    merged = reshaped(kernel.sweep, (*kernel.kept, *rows, kernel.sweep.width))
    return (kernel.reduced, kernel.sweep) if merged is None else (rows, merged)
