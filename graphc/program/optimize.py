"""After fusion: values that only one kernel sees stop going through memory, and rows get their simplest form."""

from collections import defaultdict
from collections.abc import Sequence

from graphc.graph import sizes
from graphc.program import tuning
from graphc.program.independence import find_batch
from graphc.program.memory import Buffer, View, row_pitch
from graphc.program.program import Program, RowKernel, kernels
from graphc.program.sweeps import Sweep


def optimize(program: Program) -> None:
    users = program.users()
    for kernel in kernels(program.items):
        if isinstance(kernel, RowKernel):
            buffers = dict.fromkeys(store.view.buffer for sweep in kernel.sweeps for store in sweep.stores)
            private = [buffer for buffer in buffers if buffer.role == "temporary" and len(users[buffer]) == 1]
            _drop_unread(kernel, set(private))
            _make_local(kernel, private)
            _simplify_rows(kernel)
    for loop in reversed([loop for item in program.compute for loop in item.loops()]):  # inner loops first
        if not loop.is_branch:
            find_batch(loop)


def _drop_unread(kernel: RowKernel, private: set[Buffer]) -> None:
    read = {load.view.buffer for sweep in kernel.sweeps for load in sweep.loads()}
    for sweep in kernel.sweeps:
        sweep.stores = [
            store for store in sweep.stores if store.view.buffer in read or store.view.buffer not in private
        ]


def _make_local(kernel: RowKernel, private: Sequence[Buffer]) -> None:
    """A buffer that later sweeps read needs room for only one row, which stays in the nearest cache."""
    views: dict[Buffer, list[View]] = defaultdict(list)
    for access in kernel.accesses():
        views[access.view.buffer].append(access.view)
    lead, room = len(kernel.rows), tuning.LOCAL_BYTES
    for buffer in filter(views.__contains__, private):
        pitches = (
            {row_pitch(view, lead, sizes.product(kernel.rows)) for view in views[buffer]} if lead else {buffer.size}
        )
        pitch = pitches.pop()
        whole = isinstance(pitch, int) and not pitches and pitch * sizes.product(kernel.rows) == buffer.size
        if whole and isinstance(pitch, int) and pitch * buffer.dtype.itemsize <= room:
            buffer.role, buffer.size = "local", pitch
            room -= pitch * buffer.dtype.itemsize

    def localised(view: View) -> View:
        return view._replace(strides=(0,) * lead + view.strides[lead:]) if view.buffer.role == "local" else view

    kernel.sweeps = [sweep.with_views(localised) for sweep in kernel.sweeps]


def _simplify_rows(kernel: RowKernel) -> None:
    """Merge the row axes if possible. A single row becomes rows of one element, which threads can share."""
    plain = kernel.is_plain
    if plain and not kernel.rows and kernel.sweeps[0].width != 1:
        _try_shape(kernel, (kernel.sweeps[0].width,), [1])
    elif len(kernel.rows) > 1:
        widths = [sweep.width for sweep in kernel.sweeps]
        if not _try_shape(kernel, (sizes.product(kernel.rows),), widths) and plain and widths == [1]:
            _try_shape(kernel, kernel.rows[:-1], kernel.rows[-1:])


def _try_shape(kernel: RowKernel, rows: sizes.Shape, widths: Sequence[sizes.Dim]) -> bool:
    changed: list[Sweep] = []
    for sweep, width in zip(kernel.sweeps, widths):
        if (new := sweep.reshaped((*rows, width))) is None:
            return False
        changed.append(new)
    kernel.rows, kernel.sweeps = rows, changed
    return True
