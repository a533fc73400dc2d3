"""The 64-bit words that a generated function reads its addresses and sizes from."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.primitives.elementwise import Failure
from graphc.program.memory import Buffer, View
from graphc.program.program import Loop
from graphc_kernels.cpu.ir import I64, POINTER, Function, Type, Value

_SPARE_BYTES = 256  # the widest vector


class Address(NamedTuple):
    """Of the element `offset` of a buffer that is not a window."""

    buffer: Buffer
    offset: Dim = 0

    @staticmethod
    def of(view: View) -> "Address":
        whole = view.resolved()
        return Address(whole.buffer, whole.offset)


# A Failure stands for the address of a record: the address of the status word, then a value and a limit.
# The first check that fails fills in its record, and points the status word to it.
Argument: TypeAlias = Dim | Address | Failure


def room_for(local: Buffer) -> int:
    """Bytes: whole cache lines, with a vector to spare."""
    return (sizes.typical(local.size) * local.dtype.itemsize + _SPARE_BYTES + 63) // 64 * 64


class KernelArgs:
    """Reads each word once, as the function starts. So kernels that differ only in them share their code."""

    def __init__(self, function: Function, loop: Loop | None) -> None:
        self.function = function
        self.loop = loop  # the innermost one around the kernel
        self.values: dict[Argument, Value] = {}
        self.counters: dict[str, Value] = {}  # of a loop that the function runs itself
        self.locals: dict[Buffer, Value] = {}

    def read(self, word: Argument) -> Value:
        if word not in self.values:
            f = self.function
            body, f.lines = f.lines, f.entry
            type = POINTER if isinstance(word, Address | Failure) else I64
            self.values[word] = f.load(type, f.parameters[0] + 8 * len(self.values))
            f.lines = body
        return self.values[word]

    def size(self, dim: Dim) -> Value:
        dim, moved = self._by_counters(dim)
        return (self.function.constant(I64, dim) if isinstance(dim, int) else self.read(dim)) + moved

    def _by_counters(self, dim: Dim, scale: int = 1) -> tuple[Dim, Value | int]:
        """`dim` with the function's own counters at 0, and `scale` times what they add to it."""
        moved: Value | int = 0
        for name, counter in sorted(self.counters.items()):
            factor, dim = sizes.split_multiples(dim, sizes.named(name))
            if factor != 0:
                moved = counter * self.size(factor * scale) + moved
        return dim, moved

    def start(self, view: View) -> Value:
        """The address of a view's first element. Views of one buffer share a word where they can."""
        buffer, itemsize = view.buffer, view.buffer.dtype.itemsize
        if buffer.role == "local":
            if buffer not in self.locals:
                self.locals[buffer] = self.function.reserve(Type("i8"), room_for(buffer))
            return self.locals[buffer] + self.size(view.offset * itemsize)
        fixed = sizes.terms(view.offset).get((), 0)
        offset, moved = self._by_counters(buffer.start + view.offset - fixed, itemsize)
        return self.read(Address(buffer.root, offset)) + fixed * itemsize + moved

    def row_start(self, view: View, position: Sequence[Value]) -> Value:
        """The address of the row at `position`."""
        return self._moved(self.start(view), view, position, view.buffer.dtype.itemsize)

    def first_index(self, view: View, position: Sequence[Value]) -> Value:
        """The value of an index op at the start of the row at `position`."""
        return self._moved(self.size(view.offset), view, position, 1)

    def _moved(self, start: Value, view: View, position: Sequence[Value], scale: int) -> Value:
        for index, stride in zip(position, view.strides):
            if stride != 0:
                start = start + index * self.size(stride * scale)
        return start
