"""Row kernels: a thread for each element where that is all there is, and otherwise a thread group for each row."""

from collections.abc import Iterator, Sequence

from graphc.graph import sizes
from graphc.graph.dtypes import FLOAT32, FLOAT64, DType
from graphc.graph.sizes import Dim
from graphc.primitives.reductions import identity
from graphc.program.expressions import Expr, load, sweep_of
from graphc.program.memory import Buffer, View, contiguous_strides
from graphc.program.program import Item, Product, RowKernel
from graphc.program.split_reductions import as_column_reduction
from graphc.program.sweeps import Load, Store, Sweep
from graphc_kernels.cuda import tuning
from graphc_kernels.cuda.elements import Element, combined, combiner
from graphc_kernels.cuda.module import Work
from graphc_kernels.cuda.scalars import TYPES, literal, stored_type
from graphc_kernels.cuda.target import THREADS, WARP, blocks_of, power_of_two_above
from graphc_kernels.cuda.writer import Writer


def row_work(kernel: RowKernel) -> Work:
    kernel = RowKernel(kernel.rows, [sweep for sweep in kernel.sweeps if sweep.stores], kernel.sources)
    return FlatWork(kernel) if len(kernel.sweeps) == 1 and is_plain(kernel) else ThreadGroupWork(kernel)


def is_plain(kernel: Item) -> bool:
    """Whether each sweep treats its elements one by one, from memory to memory."""
    return not _locals(kernel) and not any(store.combine for sweep in kernel.sweeps for store in sweep.stores)


def product_as_rows(product: Product) -> RowKernel:
    """Each element of the result as a row that is summed."""
    a, b, out = product.a, product.b, product.out
    shape = (*out.shape, a.shape[-1])
    left = a.laid_out(shape, (*a.strides[:-1], 0, a.strides[-1]))
    right = b.laid_out(shape, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2]))
    terms = Expr("multiply", out.buffer.dtype, [load(left), load(right)])
    return RowKernel(out.shape, [sweep_of([(out.laid_out(shape, (*out.strides, 0)), terms)], "add")], product.sources)


def _locals(kernel: Item) -> list[Buffer]:
    buffers = (view.buffer for sweep in kernel.sweeps for view in sweep.views())
    return list(dict.fromkeys(buffer for buffer in buffers if buffer.role == "local"))


def _bytes(local: Buffer) -> int:
    return blocks_of(sizes.typical(local.size) * local.dtype.itemsize, 8) * 8


class FlatWork:
    """A thread for each element."""

    grain, scratch_bytes = THREADS, 0

    def __init__(self, kernel: RowKernel) -> None:
        self.kernel = kernel
        self.units = sizes.product(kernel.rows) * kernel.sweeps[0].width

    def write(self, w: Writer) -> None:
        sweep = self.kernel.sweeps[0].reshaped((self.units,)) or self.kernel.sweeps[0]
        with w.scope("for (i64 unit = first + thread(); unit < last; unit += THREADS)"):
            Element(w, sweep, w.unravel("unit", sweep.stores[0].view.shape, "i")).store_all()


class ThreadGroupWork:
    """A thread group for each row. Locals of one element are registers, and the others are in shared memory."""

    def __init__(self, kernel: RowKernel) -> None:
        self.kernel = kernel = with_locals_within(kernel, tuning.SHARED_BYTES_OF_A_ROW)
        self.units = sizes.product(kernel.rows)
        self.registers = [local for local in _locals(kernel) if local.size == 1]
        self.shared = [local for local in _locals(kernel) if local.size != 1]
        self.row_bytes = sum(map(_bytes, self.shared))
        widths = [sweep.width for sweep in kernel.sweeps]
        widest = max((width if isinstance(width, int) else THREADS for width in widths), default=1)
        self.most_lanes = min(THREADS, power_of_two_above(widest))
        groups = max(1, tuning.SHARED_BYTES_OF_MANY_ROWS // max(self.row_bytes, 1))
        coalescing = min(WARP, self.most_lanes) if _reads_along_rows(kernel.sweeps) else 1
        self.fewest_lanes = max(coalescing, power_of_two_above(blocks_of(THREADS, groups)))
        self.grain = THREADS // max(self.most_lanes, self.fewest_lanes)
        self.scratch_bytes = THREADS // self.fewest_lanes * self.row_bytes

    def write(self, w: Writer) -> None:
        w.line(f"const ThreadGroup group(share, {self.fewest_lanes}, {self.most_lanes});")
        with w.scope("for (i64 start = first; start < last; start += group.count)"):
            w.line("const i64 row = start + group.index;")
            w.line("const bool live = row < last;")
            self._declare_locals(w)
            position = w.unravel("row", self.kernel.rows, "i")
            unseen: list[Store] = []  # stores that the other lanes cannot see until a barrier
            synchronised = False
            for sweep in self.kernel.sweeps:
                if any(_crosses_lanes(op, store) for op in sweep.loads() for store in unseen):
                    w.line("group.barrier();")
                    unseen, synchronised = [], True
                with w.scope():
                    self._sweep(w, sweep, position)
                unseen += [store for store in sweep.stores if store.view.buffer not in self.registers]
            if synchronised and self.shared:
                w.line("group.barrier();")  # before the next row overwrites the locals

    def _declare_locals(self, w: Writer) -> None:
        offset = 0
        for i, local in enumerate([*self.registers, *self.shared]):
            name, type = f"local{i}", stored_type(local.dtype)
            w.locals[local] = name
            if local in self.registers:
                w.line(f"{type} {name} = 0;")
            else:
                w.line(f"{type}* const {name} = ({type}*)(scratch + group.index * {self.row_bytes} + {offset});")
                offset += _bytes(local)

    def _sweep(self, w: Writer, sweep: Sweep, position: Sequence[str]) -> None:
        if sweep.width == 1:
            with w.scope("if (live)"):
                element = Element(w, sweep, [*position, "0"], self.registers)
                for store in element.stores:
                    self._store_once(w, store, position, f"v{store.value}")
            return
        sums = {i: self._sum_type(store, sweep.width) for i, store in enumerate(sweep.stores) if store.combine}
        for i, dtype in sums.items():
            w.line(f"{TYPES[dtype]} sum{i} = {literal(identity(str(sweep.stores[i].combine), dtype), dtype)};")
        with w.scope(f"if (live) for (i64 j = group.lane; j < {w.size(sweep.width)}; j += group.lanes)"):
            element = Element(w, sweep, [*position, "j"], self.registers)
            for i, store in enumerate(element.stores):
                term = f"({TYPES[sums[i]]})v{store.value}" if i in sums else None
                w.line(combined(store, f"sum{i}", term) if term else element.assignment(store))
        for i in sums:
            w.line(f"sum{i} = group.reduce<{combiner(sweep.stores[i])}>(sum{i});")
            self._store_once(w, sweep.stores[i], position, f"sum{i}")

    def _store_once(self, w: Writer, store: Store, position: Sequence[str], value: str) -> None:
        """Store a value that every lane has. In memory, the first lane alone writes it."""
        if store.view.buffer in self.registers:
            w.line(f"{w.locals[store.view.buffer]} = {value};")
        else:
            w.line(f"if (live && group.lane == 0) {w.element(store.view, [*position, '0'])} = {value};")

    def _sum_type(self, store: Store, width: Dim) -> DType:
        dtype = store.view.buffer.dtype
        short = isinstance(width, int) and width <= tuning.LONGEST_FLOAT32_SUM * self.fewest_lanes
        return FLOAT64 if store.combine == "add" and dtype == FLOAT32 and not short else dtype


def _crosses_lanes(load: Load, store: Store) -> bool:
    same_lane = load.view == store.view and not load.args and not store.combine and store.view.shape[-1] != 1
    return load.view.buffer is store.view.buffer and not same_lane


def _reads_along_rows(sweeps: Sequence[Sweep]) -> bool:
    """Whether accesses coalesce when neighbouring threads take neighbouring columns, and not rows."""
    views = [view for sweep in sweeps for view in sweep.views() if view.strides[-1] != 0]
    return not any(view.strides[-1] != 1 and view.strides[-2:-1] == (1,) for view in views)


def with_locals_within(kernel: RowKernel, room: int) -> RowKernel:
    """Locals that do not fit in so many bytes become temporaries."""
    moved = {}
    for local in sorted(_locals(kernel), key=_bytes):
        room -= _bytes(local)
        if room < 0:
            moved[local] = Buffer("temporary", local.dtype, local.size * sizes.product(kernel.rows))

    def placed(view: View) -> View:
        if view.buffer not in moved:
            return view
        strides = (*contiguous_strides((*kernel.rows, view.buffer.size))[:-1], view.strides[-1])
        return view._replace(buffer=moved[view.buffer]).laid_out(view.shape, strides)

    return RowKernel(kernel.rows, [sweep.with_views(placed) for sweep in kernel.sweeps], kernel.sources)


def split_long_rows(items: Sequence[Item]) -> list[Item]:
    """A kernel of one long row would run on one block. As a kernel for each sweep and each sum, it runs on all.

    This is not for the body of a loop, where a sweep may write what it reads.
    """
    return [part for item in items for part in (_parts(item) if isinstance(item, RowKernel) else [item])]


def _is_long(sweep: Sweep) -> bool:
    return not isinstance(sweep.width, int) or sweep.width > tuning.LONG_ROW


def _parts(kernel: RowKernel) -> Iterator[Item]:
    if kernel.rows or not any(map(_is_long, kernel.sweeps)):
        yield kernel
        return
    for sweep in with_locals_within(kernel, 0).sweeps:
        sums = [store for store in sweep.stores if store.combine and _is_long(sweep)]
        rest = [store for store in sweep.stores if store not in sums]
        yield RowKernel((), [Sweep(sweep.width, sweep.ops, rest)], kernel.sources)
        yield from (as_column_reduction(kernel, sweep, store) for store in sums)
