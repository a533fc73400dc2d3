"""Row kernels, in the form that suits their shape."""

from collections.abc import Sequence

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.program.program import RowKernel
from graphc.program.sweeps import Sweep
from graphc_kernels.cpu import ir, transposes, tuning
from graphc_kernels.cpu.ir import Value
from graphc_kernels.cpu.kernel_args import KernelArgs, room_for, stretches
from graphc_kernels.cpu.narrow import across_rows
from graphc_kernels.cpu.sweep import SweepWriter
from graphc_kernels.cpu.target import Target


def _as_one_row(kernel: RowKernel) -> Sweep | None:
    """Plain elementwise work on contiguous rows needs no row loop, and wastes no lanes on short rows."""
    count = sizes.product(kernel.rows) * kernel.sweeps[0].width
    return kernel.sweeps[0].reshaped((count,)) if kernel.is_plain and kernel.rows and count != 1 else None


def write_rows(args: KernelArgs, target: Target, kernel: RowKernel) -> Dim:
    """Write the body of the kernel's function, and return its number of units of work."""
    _, begin, end, _ = args.function.parameters
    if (flat := _as_one_row(kernel)) is not None:
        SweepWriter(args, target, flat, []).write(begin, end)
        return flat.width
    with stretches(args, begin, end, kernel.rows) as (outer, first, last):
        if (turned := across_rows(kernel)) is not None:
            SweepWriter(args, target, turned, outer).write(first, last)
        elif transposes.read_across(kernel):
            transposes.write_in_squares(args, target, kernel, outer, first, last)
        else:
            _write_sweeps(args, target, kernel, outer, first, last)
    return sizes.product(kernel.rows)


def _write_sweeps(
    args: KernelArgs, target: Target, kernel: RowKernel, outer: Sequence[Value], first: Value, last: Value
) -> None:
    """The sweeps of each row in turn, or of each block of rows if they are short.

    In a short row, a sweep mostly waits for the reduction of the one before. Those of several rows overlap.
    """
    f, sweeps = args.function, [sweep for sweep in kernel.sweeps if sweep.stores]
    buffers = dict.fromkeys(view.buffer for sweep in sweeps for view in sweep.views() if view.buffer.role == "local")
    short = all(isinstance(sweep.width, int) and sweep.width <= tuning.ROW_BLOCK_WIDTH for sweep in sweeps)
    fits = tuning.ROW_BLOCK * sum(map(room_for, buffers)) <= tuning.ROW_BLOCK_BYTES
    if not (kernel.rows and len(sweeps) != 1 and short and fits):
        with f.loop(first, last) as row:
            for sweep in sweeps:
                SweepWriter(args, target, sweep, [*outer, row][: len(kernel.rows)]).write()
        return
    rooms = {buffer: f.reserve(ir.Type("i8"), tuning.ROW_BLOCK * room_for(buffer)) for buffer in buffers}
    with f.loop(first, last, tuning.ROW_BLOCK) as top:
        for sweep in sweeps:
            with f.loop(top, (top + tuning.ROW_BLOCK).at_most(last)) as row:
                args.locals = {buffer: room + (row - top) * room_for(buffer) for buffer, room in rooms.items()}
                SweepWriter(args, target, sweep, [*outer, row]).write()
