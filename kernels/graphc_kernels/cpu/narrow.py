"""Rows of a few columns would leave most lanes idle, so they are unrolled, and each lane takes a row."""

from graphc.graph import sizes
from graphc.program.expressions import Numbering
from graphc.program.memory import Buffer, View
from graphc.program.program import RowKernel
from graphc.program.sweeps import Op, Store, Strided, Sweep
from graphc_kernels.cpu import tuning
from graphc_kernels.cpu.access import interleaved
from graphc_kernels.math import in_basic_ops


def across_rows(kernel: RowKernel) -> Sweep | None:
    """All the kernel's work as one plain sweep along the last axis of its rows, if that is the quicker."""
    narrow = all(sweep.width in range(tuning.NARROW_ROW + 1) for sweep in kernel.sweeps)
    if not narrow or not kernel.rows or sizes.typical(kernel.rows[-1]) < tuning.NARROW_ROW:
        return None
    sweeps = [in_basic_ops(sweep) for sweep in kernel.sweeps if sweep.stores]
    if sum(int(sweep.width) * len(sweep.ops) for sweep in sweeps) > tuning.NARROW_ROW_OPS:
        return None
    ops, written = Numbering(), dict[View, int]()
    for sweep in sweeps:
        earlier = {view.buffer for view in written}
        if not all(_unroll(sweep, column, ops, written, earlier) for column in range(int(sweep.width))):
            return None
    stores = [Store(view, value) for view, value in written.items() if view.buffer.role != "local"]
    turned = Sweep(kernel.rows[-1], ops.ops, stores)
    in_memory = set(turned.views()) - {op.view for op in turned.indices()}
    near = (view.strides[-1] in (0, 1, *tuning.SHORT_STRIDES) for view in in_memory)
    stored = [store.view for store in stores]
    scattered = {view for view in stored if view.strides[-1] != 1} - interleaved(stored).keys()
    return turned if all(near) and not scattered else None


def _unroll(sweep: Sweep, column: int, ops: Numbering, written: dict[View, int], earlier: set[Buffer]) -> bool:
    """Add one column's ops and results. It fails if what an `earlier` sweep wrote cannot be found among them."""

    def at_column(view: View) -> View:
        return view.laid_out(view.shape[:-1], view.strides[:-1], column * view.strides[-1])

    moved: list[int] = []
    for op in sweep.ops:
        op = op.with_args(tuple(moved[arg] for arg in op.args))
        if not isinstance(op, Strided):
            moved.append(ops.add(op))
        elif op.view.buffer not in earlier:
            moved.append(ops.add(op.with_view(at_column(op.view))))
        elif at_column(op.view) in written:
            moved.append(written[at_column(op.view)])
        else:
            return False
    for store in sweep.stores:
        view, value = at_column(store.view), moved[store.value]
        if store.combine and column:
            value = ops.add(Op(store.combine, view.buffer.dtype, (written[view], value)))
        written[view] = value
    return True
