"""Reductions and scatters across rows. Each element has one writer and a fixed order, so they are repeatable.

Tall inputs are cut into chunks of rows, each with a result of its own, and a second kernel combines those.
"""

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.primitives.reductions import identity
from graphc.program.memory import Buffer, View
from graphc.program.program import ColumnKernel
from graphc.program.split_reductions import partial_results
from graphc.program.sweeps import Store, Sweep
from graphc_kernels.cuda import tuning
from graphc_kernels.cuda.elements import Element, combined
from graphc_kernels.cuda.scalars import TYPES, literal
from graphc_kernels.cuda.target import THREADS, WARP
from graphc_kernels.cuda.writer import Writer


def column_work(kernel: ColumnKernel, threads: int) -> "Reduction | Scatter":
    """The kernel as work for about `threads` threads. With 0, its rows are not cut into chunks."""
    return (Scatter if kernel.scatters else Reduction)(kernel, threads)


def _between_one_and(wanted: Dim, limit: Dim) -> Dim:
    return 1 + sizes.clamp(sizes.smaller(wanted, limit) - 1)


class _Chunked:
    """`partial` has a leading axis of chunks. `total` combines them. A single one goes straight to the target."""

    scratch_bytes = 0

    def __init__(self, kernel: ColumnKernel, chunks: Dim) -> None:
        self.kernel, self.chunks, self.store = kernel, chunks, kernel.sweep.stores[0]
        self.rows, self.size = sizes.product(kernel.reduced), sizes.product(kernel.target.shape)
        dtype = kernel.target.buffer.dtype
        self.identity = literal(0 if kernel.in_place else identity(kernel.combine, dtype), dtype)
        self.partial, self.total = partial_results(kernel, chunks)
        self.reduced, self.sweep = kernel.flattened()

    def declare_result(self, w: Writer) -> View:
        """This chunk's result, laid out as the target."""
        target = self.kernel.target
        start = "&" + w.element(target.laid_out((), ()), [])
        if self.chunks != 1:
            start = f"{w.size(self.chunks)} == 1 ? {start} : &{w.element(self.partial, ['chunk', '0'])}"
        w.line(f"auto* const result = {start};")
        result = Buffer("local", target.buffer.dtype, self.size)
        w.locals[result] = "result"
        return target._replace(buffer=result, offset=0)


class Reduction(_Chunked):
    """A thread for each column of each chunk. Chunks interleave, so narrow rows are still read in order."""

    grain = THREADS

    def __init__(self, kernel: ColumnKernel, threads: int) -> None:
        columns = sizes.product(kernel.target.shape)
        rows = sizes.product(kernel.reduced)
        chunks = _between_one_and(threads // columns, rows // tuning.ROWS_PER_REDUCED_CHUNK) if threads else 1
        super().__init__(kernel, chunks)
        self.units = columns * self.chunks

    def write(self, w: Writer) -> None:
        with w.scope("for (i64 unit = first + thread(); unit < last; unit += THREADS)"):
            *kept, chunk, column = w.unravel("unit", (*self.kernel.kept, self.chunks, self.sweep.width), "i")
            w.line(f"const i64 chunk = {chunk};")
            dtype = self.store.view.buffer.dtype
            type = "double" if self.store.combine == "add" and dtype.kind == "f" else TYPES[dtype]
            w.line(f"{type} sum = {self.identity};")
            w.line("#pragma unroll 4")
            with w.scope(f"for (i64 row = chunk; row < {w.size(self.rows)}; row += {w.size(self.chunks)})"):
                element = Element(w, self.sweep, [*kept, *w.unravel("row", self.reduced, "r"), column])
                w.line(combined(self.store, "sum", f"({type})v{element.stores[0].value}"))
            w.line(f"{w.element(self.declare_result(w), [*kept, '0', column])} = sum;")


class Scatter(_Chunked):
    """A warp owns a tile of columns in one class of the places. It looks through its chunk for rows that go there."""

    grain = THREADS // WARP

    def __init__(self, kernel: ColumnKernel, threads: int) -> None:
        rows, self.places = sizes.product(kernel.reduced), kernel.target.shape[-2]
        self.tiles = (kernel.sweep.width + tuning.SCATTERED_COLUMNS - 1) // tuning.SCATTERED_COLUMNS
        tiles = sizes.product(kernel.kept) * self.tiles
        # The chunks' results never take more room than the rows that are scattered.
        wanted = sizes.smaller(rows // tuning.ROWS_PER_SCATTERED_CHUNK, rows // self.places)
        chunks = _between_one_and(wanted, tuning.MOST_SCATTERED_CHUNKS) if threads and not kernel.in_place else 1
        super().__init__(kernel, chunks)
        self.classes = _between_one_and(threads // WARP // tiles // chunks, self.places) if threads else 1
        self.shape = (*kernel.kept, chunks, self.classes, self.tiles)
        self.units = sizes.product(self.shape)

    def write(self, w: Writer) -> None:
        with w.scope(f"for (i64 unit = first + thread() / {WARP}; unit < last; unit += THREADS / {WARP})"):
            *kept, chunk, own, tile = w.unravel("unit", self.shape, "i")
            w.line(f"const i64 chunk = {chunk}, lane = thread() % {WARP};")
            width = tuning.SCATTERED_COLUMNS
            w.line(f"const i64 stop = least<i64>(({tile} + 1) * {width}, {w.size(self.sweep.width)});")
            columns = f"for (i64 j = {tile} * {width} + lane; j < stop; j += {WARP})"
            result, classes = self.declare_result(w), w.size(self.classes)
            if not self.kernel.in_place:
                with w.scope(f"for (i64 place = {own}; place < {w.size(self.places)}; place += {classes})"):
                    w.line(f"{columns} {w.element(result, [*kept, 'place', 'j'])} = {self.identity};")
            rows, stride = w.size(self.rows), w.size(self.chunks * WARP)
            with w.scope(f"for (i64 start = chunk * {WARP}; start < {rows}; start += {stride})"):
                w.line("bool mine = false;")
                with w.scope(f"if (start + lane < {rows})"):
                    position = [*kept, *w.unravel("(start + lane)", self.reduced, "r"), "0"]
                    shift = Element(w, _only_shift(self.sweep), position).stores[0].value
                    pitch = w.size(result.strides[-2] or 1)
                    w.line(f"mine = (u64)v{shift} / {pitch} % {classes} == {own};")
                with w.scope("for (u32 found = ballot(mine); found; found &= found - 1)"):
                    position = w.unravel("(start + lowest_bit(found))", self.reduced, "r")
                    with w.scope(columns):
                        (store,) = Element(w, self.sweep, [*kept, *position, "j"]).stores
                        place = w.element(result, [*kept, "0", "j"], f"v{store.shift}")
                        w.line(combined(store, place, f"v{store.value}"))


def _only_shift(sweep: Sweep) -> Sweep:
    """The ops up to the scatter's shift, which is the same for all columns. The C compiler drops unused ones."""
    (store,) = sweep.stores
    assert store.shift is not None
    return Sweep(sweep.width, sweep.ops[: store.shift + 1], [Store(store.view, store.shift)])
