"""A loop's body as stages of a persistent kernel, and where the blocks that share rows must wait for each other."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphc.graph import sizes
from graphc.program.hazards import Touch, Touches
from graphc.program.memory import Buffer, View
from graphc.program.program import ColumnKernel, Item, Loop, Product, RowKernel
from graphc.program.sweeps import Sweep
from graphc_kernels.cuda.columns import column_work
from graphc_kernels.cuda.module import Work
from graphc_kernels.cuda.rows import is_plain, product_as_rows, row_work


@dataclass(eq=False)
class ByRows:
    """Work whose rows are dealt out to the blocks of a group."""

    work: Work


@dataclass(eq=False)
class ByColumns:
    """A plain sweep, of which each block does the columns that it owns."""

    sweep: Sweep
    period: int


@dataclass(eq=False)
class ByWeights:
    """A product with constant weights, of which each block keeps the columns that it owns."""

    product: Product
    period: int


Stage: TypeAlias = ByRows | ByColumns | ByWeights


def staged_products(loop: Loop) -> list[Product]:
    """The products whose weights can stay on chip: a matrix of literal size that is the same in every step."""
    written = {access.view.buffer.root for access in loop.accesses() if access.writes}
    return [
        product
        for product in loop.products()
        if len(product.b.shape) == 2
        and all(isinstance(size, int) and size for size in product.b.shape)
        and product.b.buffer.root not in written
        and not sizes.names(product.b.resolved().offset) & {loop.step, loop.parity}
    ]


def stages_of(loop: Loop, period: int | None) -> list[Stage]:
    """The body as stages, in which a block owns the same part of every `period` columns.

    In a gated cell that gives it all the gates of its hidden units.
    """
    staged = staged_products(loop)
    stages = (stage for kernel in loop.body for stage in _stages(loop, kernel, staged, period))
    return [stage for stage in stages if not isinstance(stage, ByRows) or stage.work.units != 0]


def _stages(loop: Loop, kernel: Item, staged: Sequence[Product], period: int | None) -> Sequence[Stage]:
    match kernel:
        case Product() if kernel in staged:
            columns = sizes.typical(kernel.b.shape[1])
            return [ByWeights(kernel, period if period and columns % period == 0 else columns)]
        case Product():
            return [ByRows(row_work(product_as_rows(kernel)))]
        case ColumnKernel():
            return [] if 0 in kernel.target.shape else [ByRows(column_work(kernel, 0))]
        case RowKernel():
            sweeps = plain_sweeps(loop, kernel)
            if period and sweeps and all(_is_multiple(sweep.width, period) for sweep in sweeps):
                return [ByColumns(sweep, period) for sweep in sweeps]
            return [ByRows(row_work(kernel))]
    raise TypeError(f"a persistent kernel cannot hold a {kernel.kind}")


def plain_sweeps(loop: Loop, kernel: Item) -> list[Sweep]:
    """The kernel's sweeps if they are plain. Without a batch, a column is taken as the row that it came from."""
    sweeps = [sweep for sweep in kernel.sweeps if sweep.stores] if is_plain(kernel) else []
    lone = (sizes.product(kernel.row_shape),)
    return [(loop.batch is None and sweep.width == 1 and sweep.reshaped(lone)) or sweep for sweep in sweeps]


def _is_multiple(dim: sizes.Dim, period: int) -> bool:
    return isinstance(dim, int) and dim > 0 and dim % period == 0


def _column_partition(view: View, period: int) -> Hashable:
    aligned = all(
        all(factor % period == 0 for factor in sizes.terms(dim).values()) for dim in (view.offset, *view.strides[:-1])
    )
    return period if aligned and view.strides[-1] == 1 else None


def _accesses(loop: Loop, stage: Stage) -> Iterator[tuple[Buffer, bool, Hashable]]:
    """Each buffer, whether it is written, and how its elements are partitioned among the blocks."""
    if isinstance(stage, ByWeights):
        product = stage.product
        yield product.a.buffer, False, None
        yield product.out.buffer, True, _column_partition(product.out, stage.period)
    elif isinstance(stage, ByColumns):
        for op in stage.sweep.loads():
            yield op.view.buffer, False, None if op.args else _column_partition(op.view, stage.period)
        for store in stage.sweep.stores:
            yield store.view.buffer, True, _column_partition(store.view, stage.period)
    else:
        kernel = stage.work.kernel
        for view, _, writes in kernel.accesses():
            if view.buffer.role != "local":
                yield view.buffer, writes, "rows" if has_whole_rows(loop, stage) else None


def has_whole_rows(loop: Loop, stage: ByRows) -> bool:
    """Whether blocks get whole rows of the batch. Otherwise they get equal runs of the stage's units."""
    return loop.batch is not None and stage.work.kernel.row_shape[:1] == (loop.batch,)


def _place(loop: Loop, buffer: Buffer, step: int) -> Hashable:
    """What a buffer stands for in a step. A carry is taken to alternate between two places, which is the worst case."""
    for read, written in loop.carries:
        if buffer in (read.buffer, written.buffer):
            return buffer.root, (step + (buffer is written.buffer)) % 2
    return (buffer, step) if loop.step in sizes.names(buffer.start) else buffer


def barriers(loop: Loop, stages: Sequence[Stage]) -> set[Stage]:
    """The stages before which a block group needs a barrier, because a block touches what another has touched."""
    accesses = {stage: set(_accesses(loop, stage)) for stage in stages}
    before, touched = set[Stage](), Touches()
    for step in range(3):  # enough for a carry to come back to its first place
        for stage in stages:
            new = [Touch(_place(loop, buffer, step), writes, part) for buffer, writes, part in accesses[stage]]
            if stage in before or touched.race_with(new):
                before.add(stage)
                touched = Touches()
            touched.add(new)
    return before
