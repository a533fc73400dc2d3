"""What lowering needs to know to write in place: which values are still wanted, and which memory is a table's own."""

from collections import Counter
from collections.abc import Iterable, Sequence

from graphc.compiler.schedule import Region
from graphc.graph import sizes, walk
from graphc.graph.tensor import Tensor
from graphc.primitives.lookups import PUT, writes_behind
from graphc.primitives.views import RESHAPE
from graphc.program.expressions import Expr
from graphc.program.memory import Buffer, View
from graphc.program.sweeps import Load


class Liveness:
    """The values of one block that have been lowered, and that a later item or the block's `exports` still read."""

    def __init__(self, items: Sequence[Tensor | Region], exports: Iterable[Tensor]) -> None:
        self._uses = Counter([*exports, *(x for item in items for x in item.inputs)])
        self.live: dict[Tensor, None] = {}

    def consume(self, item: Tensor | Region) -> None:
        for x in item.inputs:
            self._uses[x] -= 1
            if not self._uses[x]:
                self.live.pop(x, None)

    def produce(self, item: Tensor | Region) -> None:
        self.live |= dict.fromkeys(item.results if isinstance(item, Region) else [item])


def writes_to(table: Tensor, following: Tensor) -> dict[Tensor, View] | None:
    """If `following` is `table` after some writes: each of those, with the view of the table's memory that it needs."""
    base, path = writes_behind(following)
    whole = View.whole(Buffer("temporary", table.dtype, table.size), table.shape)
    view: View | None = whole
    writes = {}
    for step in path if base is table else ():
        if view is not None and step.op is PUT:
            writes[step] = view
        elif view is not None:
            view = view.reshaped(step.shape) if step.op is RESHAPE else view.permuted(step.attrs["axes"])
    return writes if writes and view == whole else None


def is_whole(view: View) -> bool:
    """Whether a view has each element of its buffer once."""
    forwards = all(
        size == 1 or (stride != 0 and sizes.is_nonnegative(stride)) for size, stride in zip(view.shape, view.strides)
    )
    return forwards and sizes.product(view.shape) == view.buffer.size


def reads_buffer(expr: Expr, buffer: Buffer) -> bool:
    parts = walk.postorder([expr], lambda part: part.args)
    return any(isinstance(part.op, Load) and part.op.view.buffer.root is buffer.root for part in parts)
