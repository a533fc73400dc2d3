"""How a generated function reads its arguments: an array of 64-bit numbers, and a flat range of work.

A Failure is passed as the address of a record: the address of the call's status, then a value and a limit.
The first check that fails fills in its record, and points the status to it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphc.graph import sizes
from graphc.graph.sizes import Dim, Shape
from graphc.primitives.elementwise import Failure
from graphc.program.arguments import Address, Argument, base_address, split_by_counters
from graphc.program.memory import Buffer, View
from graphc.program.program import Loop
from graphc_kernels.cpu.ir import I64, POINTER, Function, Type, Value

_SPARE_BYTES = 256  # the widest vector


def room_for(local: Buffer) -> int:
    """The bytes of stack for a local: whole cache lines, and a vector to spare so that accesses need no mask."""
    return (sizes.typical(local.size) * local.dtype.itemsize + _SPARE_BYTES + 63) // 64 * 64


class KernelArgs:
    """Reads each argument once, as the function starts. So kernels that differ only in them share their code."""

    def __init__(self, function: Function, loop: Loop | None) -> None:
        self.function = function
        self.loop = loop  # the innermost one around the kernel
        self.values: dict[Argument, Value] = {}
        self.counters: dict[str, Value] = {}  # of a loop that the function runs itself
        self.locals: dict[Buffer, Value] = {}

    def read(self, argument: Argument) -> Value:
        if argument not in self.values:
            f = self.function
            body, f.lines = f.lines, f.entry
            type = POINTER if isinstance(argument, Address | Failure) else I64
            self.values[argument] = f.load(type, f.parameters[0] + 8 * len(self.values))
            f.lines = body
        return self.values[argument]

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
        """The address of a view's first element. Views of one buffer share an argument where they can."""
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


def unravel(args: KernelArgs, flat: Value, shape: Shape) -> list[Value]:
    """The position in `shape` of the element `flat`."""
    position = []
    for size in shape[:0:-1]:
        position.append(flat % args.size(size))
        flat = flat // args.size(size)
    return [flat, *position[::-1]][: len(shape)]


@contextmanager
def runs(f: Function, begin: Value, end: Value, size: Value) -> Iterator[tuple[Value, Value, Value]]:
    """A flat range, as one run (outer index, first, last) for each multiple of `size` that it covers."""
    with f.loop(begin // size, end.blocks_of(size)) as outer:
        yield outer, (begin - outer * size).at_least(0), (end - outer * size).at_most(size)


@contextmanager
def stretches(args: KernelArgs, begin: Value, end: Value, shape: Shape) -> Iterator[tuple[list[Value], Value, Value]]:
    """A flat range of `shape`, as runs along its last axis: the position on the others, the first and the last."""
    if len(shape) < 2:
        yield [], begin, end
        return
    with args.function.when(begin < end), runs(args.function, begin, end, args.size(shape[-1])) as (outer, *run):
        yield unravel(args, outer, shape[:-1]), run[0], run[1]
