"""Elementwise work that reads down the columns of an operand. Squares of it are turned over in registers."""

from collections.abc import Sequence

from graphc.graph.dtypes import BOOL
from graphc.program.memory import Buffer, View
from graphc.program.program import RowKernel
from graphc_kernels.cpu.ir import Type, Value
from graphc_kernels.cpu.kernel_args import KernelArgs
from graphc_kernels.cpu.sweep import SweepWriter, lanes_for
from graphc_kernels.cpu.target import Target


def read_across(kernel: RowKernel) -> list[View]:
    """The views whose neighbours in memory are in the next row, and not in the next column."""
    if not kernel.is_plain:
        return []
    (sweep,) = kernel.sweeps
    needed_in_place = {load.view for load in sweep.loads() if load.args} | {store.view for store in sweep.stores}
    views = dict.fromkeys(x.view for x in sweep.loads() if x.view not in needed_in_place and x.dtype != BOOL)
    return [view for view in views if view.strides[-2:-1] == (1,) and view.strides[-1] not in (0, 1)]


def write_in_squares(
    args: KernelArgs, target: Target, kernel: RowKernel, outer: Sequence[Value], first: Value, last: Value
) -> None:
    """The rows from `first` to `last` along the last row axis, at the position `outer` on the others."""
    f, (sweep,) = args.function, kernel.sweeps
    side, width = lanes_for(sweep, target), args.size(sweep.width)
    squares = {view: _square_for(view, side) for view in read_across(kernel)}
    rooms = {view: args.start(square) for view, square in squares.items()}
    staged = sweep.with_views(lambda view: squares.get(view, view))
    with f.loop(first, last, side) as top, f.loop(0, width, side) as left:
        for view, square in squares.items():
            itemsize = view.buffer.dtype.itemsize
            for i, row in enumerate(transposed(_columns(args, view, [*outer, top], left, last - top, side))):
                f.store(row, rooms[view] + i * side * itemsize)
            args.locals[square.buffer] = rooms[view] + (top * side + left) * -itemsize
        with f.loop(top, (top + side).at_most(last)) as row:
            SweepWriter(args, target, staged, [*outer, row]).write(left, (left + side).at_most(width))


def _square_for(view: View, side: int) -> View:
    strides = (*(0 for _ in view.shape[:-2]), side, 1)
    return View(Buffer("local", view.buffer.dtype, side * side), view.shape, strides)


def _columns(
    args: KernelArgs, view: View, position: Sequence[Value], left: Value, rows: Value, side: int
) -> list[Value]:
    """`side` columns from `left` on, down from `position`. Past the last column, it is repeated."""
    f, itemsize = args.function, view.buffer.dtype.itemsize
    start, last, pitch = args.row_start(view, position), args.size(view.shape[-1] - 1), view.strides[-1] * itemsize
    places = [start + (left + i).at_most(last) * args.size(pitch) for i in range(side)]
    for place in places:
        f.prefetch(place + side * itemsize, 2)
    return [f.load(Type.of(view.buffer.dtype, side), place, f.first_lanes(rows, side)) for place in places]


def transposed(rows: list[Value]) -> list[Value]:
    """Interleaving the two halves of a square, log2(n) times over, transposes it."""
    f, n = rows[0].function, len(rows)
    low, high = ([start + i // 2 + i % 2 * n for i in range(n)] for start in (0, n // 2))
    for _ in range(n.bit_length() - 1):
        rows = [f.shuffle(rows[i], rows[i + n // 2], order) for i in range(n // 2) for order in (low, high)]
    return rows
