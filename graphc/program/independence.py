"""Which work can be cut into rows that never touch each other. Threads and GPU blocks both rely on it."""

from collections.abc import Sequence

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.program.hazards import Touch, Touches
from graphc.program.memory import Buffer, View, row_pitch
from graphc.program.program import Item, Loop, RowKernel, kernels


class RowGroup:
    """Kernels that can run one after another on any range of `rows`, without waiting for other ranges."""

    def __init__(self, rows: Dim) -> None:
        self.rows = rows
        self.touched = Touches()  # partitioned by the pitch of their rows
        self.pitches: dict[Buffer, Dim | None] = {}  # a buffer that the group writes has only one

    def admit(self, item: Item) -> bool:
        """Add `item` if the group stays independent."""
        counts = (sizes.product(kernel.row_shape) for kernel in item.kernels())
        if any(sizes.split_multiples(count, self.rows)[1] != 0 for count in counts):
            return False
        accesses = [
            (view.buffer.root, writes, row_pitch(view.resolved(), lead, self.rows) if lead else None)
            for view, lead, writes in item.accesses()
            if view.buffer.role != "local"
        ]
        new = {Touch(*access) for access in accesses}
        if self.touched.race_with(new) or Touches(new).race_with(new):
            return False
        self.touched.add(new)
        self.pitches |= {buffer: pitch for buffer, _, pitch in accesses}
        return True


def find_batch(loop: Loop) -> None:
    """Set `loop.batch`, if there is one. Kernels are rearranged to have it as their first axis."""
    candidates = [size for view, _ in loop.carries for size in view.shape[:-1] or view.shape]
    candidates += [size for kernel in kernels(loop.body) for size in kernel.row_shape[:1]]
    for size in list(dict.fromkeys(size for size in candidates if size != 1))[:4]:
        for body in (loop.body, _with_first(loop.body, size)):
            group = RowGroup(size)
            if all(map(group.admit, body)):
                loop.batch, loop.body = size, body
                return


def _with_first(body: Sequence[Item], size: Dim) -> list[Item]:
    return [_batch_first(_batch_in_rows(item, size), size) if isinstance(item, RowKernel) else item for item in body]


def _batch_in_rows(kernel: RowKernel, size: Dim) -> RowKernel:
    """An elementwise kernel whose sweep runs along the batch, transposed so that the batch is its first axis."""
    if not (kernel.is_plain and kernel.rows) or kernel.sweeps[0].width != size or size in kernel.rows:
        return kernel
    last = len(kernel.rows)
    sweep = kernel.sweeps[0].with_views(lambda view: view.permuted([last, *range(last)]), kernel.rows[-1])
    return RowKernel((size, *kernel.rows[:-1]), [sweep], kernel.sources)


def _batch_first(kernel: RowKernel, size: Dim) -> RowKernel:
    """The kernel with the batch moved from the last of its row axes to the first, as for (time, batch, width)."""
    outer, rest = sizes.split_multiples(kernel.rows[-1], size) if kernel.rows else (0, 1)
    if rest != 0 or kernel.rows[0] == size:
        return kernel

    def moved(view: View) -> View:
        *others, step, along = view.strides
        return view.laid_out((size, *kernel.rows[:-1], outer, view.shape[-1]), (step, *others, step * size, along))

    return RowKernel(
        (size, *kernel.rows[:-1], outer), [sweep.with_views(moved) for sweep in kernel.sweeps], kernel.sources
    )
