"""Loops of scalar work, such as a running sum. A call for each step would take ten times as long as the step."""

from graphc.graph.sizes import Dim
from graphc.program.program import Loop, RowKernel
from graphc.program.sweeps import Load, Sweep
from graphc_kernels.cpu.ir import Cell, Value
from graphc_kernels.cpu.kernel_args import KernelArgs
from graphc_kernels.cpu.sweep import SweepWriter
from graphc_kernels.cpu.target import Target


def is_scalar(loop: Loop) -> bool:
    match loop:
        case Loop(body=[RowKernel(rows=(), sweeps=[Sweep(width=1)])], running=None):
            return True
    return False


def write_loop(args: KernelArgs, target: Target, loop: Loop) -> Dim:
    """The units of work are the steps, which must be run in order, so a long loop can stop between two ranges.

    What a step leaves for the next is stored as usual, but read from a register.
    """
    f, length, (sweep,) = args.function, args.size(loop.length), loop.body[0].sweeps

    def writer_at(count: Value) -> SweepWriter:
        step = length - 1 - count if loop.reverse else count
        args.counters = {loop.step: step, loop.parity: step & 1}
        return SweepWriter(args, target, sweep, [])

    _, begin, end, _ = f.parameters
    first = writer_at(begin)
    passed = _passed_on(loop, first.sweep)
    cells = {position: Cell(first.compute(first.sweep.ops[position])) for position in passed}
    with f.loop(begin, end) as count:
        writer = writer_at(count)
        writer.values = {position: cell.get() for position, cell in cells.items()}
        writer.write()
        for position, cell in cells.items():
            cell.set(writer.values[passed[position]])
    return loop.length


def _passed_on(loop: Loop, sweep: Sweep) -> dict[int, int]:
    """For each load of a carry or a total, the value that the next step finds there."""
    following = {read.buffer: written.buffer for read, written in loop.carries}
    stored = {store.view: store.value for store in sweep.stores}
    loads = {i: op.view for i, op in enumerate(sweep.ops) if isinstance(op, Load) and not op.args}
    places = {i: view._replace(buffer=following.get(view.buffer, view.buffer)) for i, view in loads.items()}
    return {i: stored[place] for i, place in places.items() if place in stored}
