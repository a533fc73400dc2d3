"""Column kernels: reductions and scatters across rows."""

from collections.abc import Sequence

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.primitives.reductions import identity
from graphc.program.memory import Buffer, View
from graphc.program.program import ColumnKernel
from graphc.program.sweeps import Constant, Load, Op, Store, Sweep
from graphc_kernels.cpu import tuning
from graphc_kernels.cpu.ir import Value
from graphc_kernels.cpu.kernel_args import KernelArgs, runs, stretches, unravel
from graphc_kernels.cpu.sweep import SweepWriter
from graphc_kernels.cpu.target import Target


def write_columns(args: KernelArgs, target: Target, kernel: ColumnKernel) -> Dim:
    """Write the body of the kernel's function, and return its number of units of work.

    A unit is a run of columns at one kept position. Neighbouring units are done together, row by row.
    """
    f, width = args.function, kernel.sweep.width
    _, begin, end, _ = f.parameters
    units = (width + tuning.COLUMNS_PER_UNIT - 1) // tuning.COLUMNS_PER_UNIT
    reduced, sweep = kernel.flattened()
    sums, dtype, (store,) = kernel.target, kernel.target.buffer.dtype, sweep.stores
    start = Constant(0 if kernel.in_place else identity(kernel.combine, dtype), dtype)
    if store.shift is None and isinstance(width, int) and width <= tuning.WIDEST_LOCAL_SUM:
        row = View.whole(Buffer("local", dtype, width), (width,))
        sums, sweep = (
            row.broadcast(sums.shape),
            Sweep(width, sweep.ops, [store._replace(view=row.broadcast(store.view.shape))]),
        )
    with runs(f, begin, end, args.size(units)) as (kept, first, last):
        limits = first * tuning.COLUMNS_PER_UNIT, (last * tuning.COLUMNS_PER_UNIT).at_most(args.size(width))
        columns: Sequence[Value] = () if units == 1 else limits
        position = unravel(args, kept, kernel.kept)
        if not kernel.in_place:
            with f.loop(0, args.size(sums.shape[-2])) as place:
                SweepWriter(args, target, _filling(sums, start), [*position, place]).write(*columns)
        every = stretches(args, args.size(0), args.size(sizes.product(reduced)), reduced)
        with every as (outer, start_row, stop_row), f.loop(start_row, stop_row) as index:
            inner = [*outer, index][: len(reduced)]
            SweepWriter(args, target, sweep, position + inner, accumulates=True).write(*columns)
        if sums is not kernel.target:
            copy = _filling(kernel.target, Load(sums))
            SweepWriter(args, target, copy, [*position, args.size(0)]).write(*columns)
    return sizes.product(kernel.kept) * units


def _filling(view: View, value: Op) -> Sweep:
    return Sweep(view.shape[-1], [value], [Store(view, 0)])
