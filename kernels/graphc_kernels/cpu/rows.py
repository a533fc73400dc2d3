"""Row kernels, in the form that suits their shape."""

from collections.abc import Sequence

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.program.program import RowKernel
from graphc.program.sweeps import Sweep
from graphc_kernels.cpu import ir, transposes
from graphc_kernels.cpu.ir import Value
from graphc_kernels.cpu.kernel_args import KernelArgs, room_for
from graphc_kernels.cpu.narrow import across_rows
from graphc_kernels.cpu.ranges import stretches
from graphc_kernels.cpu.sweep import SweepWriter
from graphc_kernels.cpu.target import Target

_SHORT_ROW = 256
_BLOCK_ROWS = 4
_BLOCK_BYTES = 24 * 1024  # of locals, which must stay in the first cache


def _as_one_row(kernel: RowKernel) -> Sweep | None:
    """Plain elementwise work on contiguous rows needs no row loop, and wastes no lanes on short rows."""
    count = sizes.product(kernel.rows) * kernel.sweeps[0].width
    return kernel.sweeps[0].reshaped((count,)) if kernel.is_plain and kernel.rows and count != 1 else None


def write_rows(words: KernelArgs, target: Target, kernel: RowKernel) -> Dim:
    """Gives the number of units of work."""
    _, begin, end, _ = words.function.parameters
    if (flat := _as_one_row(kernel)) is not None:
        SweepWriter(words, target, flat, []).write(begin, end)
        return flat.width
    with stretches(words, begin, end, kernel.rows) as (outer, first, last):
        if (turned := across_rows(kernel)) is not None:
            SweepWriter(words, target, turned, outer).write(first, last)
        elif transposes.read_across(kernel):
            transposes.write_in_squares(words, target, kernel, outer, first, last)
        else:
            _write_sweeps(words, target, kernel, outer, first, last)
    return sizes.product(kernel.rows)


def _write_sweeps(
    words: KernelArgs, target: Target, kernel: RowKernel, outer: Sequence[Value], first: Value, last: Value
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
