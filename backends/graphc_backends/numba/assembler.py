"""Writing a plan's instructions, in the form that `opcodes` describes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from graphc.errors import GraphcError
from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.primitives.elementwise import Failure
from graphc.program.arguments import Address, Argument, split_by_counters
from graphc.program.memory import Buffer
from graphc.program.program import HostCall, Loop
from graphc_backends.numba import opcodes
from graphc_kernels.cpu.tuning import SLICE_CYCLES

if TYPE_CHECKING:
    from graphc_backends.numba.code import Code

_COUNTER = re.compile(r"#(step|parity)\d+")


@functools.lru_cache(maxsize=65536)
def _by_counter(dim: Dim) -> tuple[Dim, list[tuple[int, Dim]]]:
    """The part of `dim` that is fixed during a call, and the factor of each loop register."""
    fixed, factors = split_by_counters(dim, filter(_COUNTER.fullmatch, sizes.names(dim)))
    return fixed, [(_register(name), factor) for name, factor in factors]


def _register(counter: str) -> int:
    is_parity = counter.startswith("#parity")
    depth = int(counter.removeprefix("#parity" if is_parity else "#step"))
    if opcodes.FIRST_LOOP + 2 * depth >= opcodes.REGISTERS:
        raise GraphcError(f"scans can be nested at most {depth} deep")
    return opcodes.FIRST_LOOP + 2 * depth + is_parity


class Assembler:
    """`timers` has the address at which to add up the time of each kernel that is being profiled."""

    def __init__(self, code: Code, value: Callable[[Dim], int], timers: Mapping[object, int]) -> None:
        self.code, self.value, self.timers = code, value, timers
        self.words: list[int] = []
        self.owners: dict[int, object] = {}  # the work of the call at each position
        self.threads = 1  # the most that any phase uses
        self._rows = 1  # of the phase that is being written
        self.arrays: dict[Buffer, int] = {}  # the register for each input or output that is not in the arena
        self.moved: dict[Buffer, list[tuple[int, int]]] = {}  # further registers, with factors, in an address
        self._in_arena: list[tuple[int, Buffer]] = []  # the words that still lack their buffer's offset

    def gate(self) -> None:
        self.words.append(opcodes.GATE)

    def finish(self, offsets: Mapping[Buffer, int]) -> list[int]:
        for position, buffer in self._in_arena:
            self.words[position] += offsets[buffer]
        return [*self.words, opcodes.STOP]

    @contextmanager
    def shared(self, rows: int, grain: int, tasks: int, threads: int) -> Iterator[None]:
        """The calls written inside are run on ranges of `rows`. With one task, they are simply run."""
        start = len(self.words)
        if tasks > 1:
            self.threads = max(self.threads, min(tasks, threads))
            self.words += [opcodes.PHASE, rows, grain, tasks, min(tasks, threads), 0]
            self._rows = rows
        yield
        if tasks > 1:
            self.words.append(opcodes.STOP)
            self.words[start + opcodes.PHASE_END], self._rows = len(self.words), 1

    @contextmanager
    def repeated(self, loop: Loop) -> Iterator[None]:
        first, last = (0, self.value(loop.length) - 1)[:: -1 if loop.reverse else 1]
        self.words += [opcodes.LOOP, _register(loop.step), first]
        body = len(self.words)
        if loop.running is not None:
            self._invocation([opcodes.LEAVE, 0, 0, 0, 0, 0], [Address.of(loop.running)])
        yield
        self.words += [opcodes.REPEAT, _register(loop.step), last, -1 if loop.reverse else 1, body]
        if loop.running is not None:
            self.words[body + opcodes.FUNCTION] = len(self.words)

    def call(self, owner: object, function: int, arguments: Sequence[Argument], units: int, cycles: int) -> None:
        """`units` are for each row of the phase, and `cycles` is an estimate for all the rows."""
        if units:
            self.owners[len(self.words)], timer = owner, self.timers.get(owner, 0)
            kind = opcodes.CALL_SLICED if timer or cycles > SLICE_CYCLES else opcodes.CALL
            kind = self.code.callbacks[owner].opcode if isinstance(owner, HostCall) else kind
            slice_units = max(1, units * self._rows * SLICE_CYCLES // max(cycles, SLICE_CYCLES))
            self._invocation([kind, function, units, slice_units, min(cycles, SLICE_CYCLES), timer], arguments)

    def _invocation(self, fields: Sequence[int], arguments: Sequence[Argument]) -> None:
        """An instruction that has arguments. `fields` are those before their count."""
        if len(arguments) > opcodes.SCRATCH - opcodes.CALL_WORDS:
            raise GraphcError(f"one op has too many operands: their addresses and sizes take {len(arguments)} words")
        values, patches = [], []
        for i, argument in enumerate(arguments):
            value, terms = self.linear(argument)
            values.append(value)
            if isinstance(argument, Address) and (opcodes.ARENA, 1) in terms:
                self._in_arena.append((len(self.words) + opcodes.CALL_LENGTH + i, argument.buffer))
            patches += [number for register, factor in terms for number in (i, register, factor)]
        self.words += [*fields, len(values), len(patches) // opcodes.PATCH_LENGTH]
        self.words += values + patches

    def linear(self, argument: Argument) -> tuple[int, list[tuple[int, int]]]:
        """An argument as a number plus multiples of registers."""
        if isinstance(argument, int):
            return argument, []
        if isinstance(argument, Failure):
            return 8 * self.code.records[argument], [(opcodes.CALLER, 1)]
        if isinstance(argument, Address):
            buffer, itemsize = argument.buffer, argument.buffer.dtype.itemsize
            offset, terms = self.linear(argument.offset)
            terms = [(counter, factor * itemsize) for counter, factor in terms]
            if buffer in self.code.arrays:
                return self.code.arrays[buffer].ctypes.data + offset * itemsize, terms
            return offset * itemsize, [*terms, (self.arrays.get(buffer, opcodes.ARENA), 1), *self.moved.get(buffer, ())]
        fixed, factors = _by_counter(argument)
        return self.value(fixed), [(register, self.value(factor)) for register, factor in factors]
