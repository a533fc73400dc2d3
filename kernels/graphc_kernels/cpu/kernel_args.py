"""How a generated function reads its arguments, which are an array of 64-bit numbers.

A Failure is passed as the address of a record: the address of the call's status, then a value and a limit.
The first check that fails fills in its record, and points the status to it.
"""

from collections.abc import Sequence

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.primitives.elementwise import Failure
from graphc.program.arguments import Address, Argument, base_address, split_by_counters
from graphc.program.memory import Buffer, View
from graphc.program.program import Loop
from graphc_kernels.cpu.ir import I64, POINTER, Function, Type, Value

_SPARE_BYTES = 256  # the widest vector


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
        fixed, moved = self._by_counters(dim)
        return (self.function.constant(I64, fixed) if isinstance(fixed, int) else self.read(fixed)) + moved

    def _by_counters(self, dim: Dim) -> tuple[Dim, Value | int]:
        """`dim` with the function's own counters at 0, and what they add to it."""
        fixed, factors = split_by_counters(dim, self.counters)
        moved: Value | int = 0
        for name, factor in factors:
            moved = self.counters[name] * self.size(factor) + moved
        return fixed, moved

    def start(self, view: View) -> Value:
        """The address of a view's first element. Views of one buffer share a word where they can."""
        buffer, itemsize = view.buffer, view.buffer.dtype.itemsize
        if buffer.role == "local":
            if buffer not in self.locals:
                self.locals[buffer] = self.function.reserve(Type("i8"), room_for(buffer))
            return self.locals[buffer] + self.size(view.offset * itemsize)
        base, offset = base_address(view, self.counters)
        fixed, moved = self._by_counters(offset * itemsize)
        return self.read(base) + fixed + moved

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
