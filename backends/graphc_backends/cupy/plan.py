"""The commands of a step, for one binding of the named sizes and one place of each buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import GraphcError
from graphc.graph import sizes
from graphc.graph.dtypes import Array
from graphc.graph.sizes import Dim
from graphc.primitives.elementwise import Failure
from graphc.program.arguments import Address, split_by_counters
from graphc.program.memory import Buffer
from graphc.program.program import HostCall
from graphc_backends.cupy import tiers
from graphc_backends.cupy.code import Code, Group, Node, Repeat
from graphc_backends.cupy.device import Clear, Command, Gemm, Launch, Operand
from graphc_backends.cupy.gemm import LibraryProduct
from graphc_kernels.cuda import tuning
from graphc_kernels.cuda.persistent import GROUP_ROWS, STEPS
from graphc_kernels.cuda.target import blocks_of
from graphc_kernels.cuda.writer import LaunchArgument, Setting

_LARGEST_SIDE = 2**31 - 1  # of a matrix, for cuBLAS

Counters = Mapping[str, int]
Vet = Callable[[Repeat, Counters], None]


class Pause(NamedTuple):
    """For a call to Python, with the address and shape of each of its inputs and then of its results."""

    call: HostCall
    places: list[tuple[int, tuple[int, ...]]]


Action = Command | Pause


class _Arguments:
    """Arguments as numbers: a start, plus multiples of the loop counters."""

    def __init__(self, plan: Plan, arguments: Sequence[LaunchArgument], settings: Mapping[Setting, int]) -> None:
        self.start = np.zeros(len(arguments), np.int64)
        self.factors: dict[str, Array] = {}
        for i, argument in enumerate(arguments):
            if isinstance(argument, Setting | Failure):
                self.start[i] = settings[argument] if isinstance(argument, Setting) else plan.failures[argument]
                continue
            address, scale, dim = 0, 1, argument
            if isinstance(dim, Address):
                address, scale, dim = plan.addresses[dim.buffer], dim.buffer.dtype.itemsize, dim.offset
            fixed, factors = split_by_counters(dim, plan.counters)
            self.start[i] = address + scale * plan.value(fixed)
            for name, factor in factors:
                self.factors.setdefault(name, np.zeros(len(arguments), np.int64))[i] = scale * plan.value(factor)

    def at(self, counters: Counters) -> Array:
        return sum((factor * counters[name] for name, factor in self.factors.items()), self.start)


class Plan:
    def __init__(
        self,
        code: Code,
        kernels: Mapping[str, Any],
        value: Callable[[Dim], int],
        addresses: Mapping[Buffer, int],
        holds: Callable[[int], bool],
    ) -> None:
        """`holds` reads the bool at an address, once all the commands so far have run."""
        self.holds = holds
        self.code, self.kernels, self.value, self.addresses = code, kernels, value, addresses
        self.failures = {failure: number for number, failure in enumerate(code.failures, 1)}
        self.counters = list({name for each in code.repeats for name in (each.loop.step, each.loop.parity)})
        self.too_wide = {
            each for each in code.repeats if each.kernel and not tiers.pays(each, each.kernel, code.target, value)
        }
        self._makers: dict[Node, Callable[[Counters], list[Action]]] = {}

    def is_persistent(self, repeat: Repeat) -> bool:
        return not repeat.obstacle and repeat not in self.too_wide

    @property
    def needs_host(self) -> bool:
        """Whether the commands depend on conditions that only the call gives, so that they cannot be captured."""
        return any(each.loop.running and not self.is_persistent(each) for each in self.code.repeats)

    def count(self, nodes: Sequence[Node]) -> int:
        """About how many commands the nodes come to."""
        unrolled = [node for node in nodes if isinstance(node, Repeat) and not self.is_persistent(node)]
        return len(nodes) + sum(self.value(each.loop.length) * self.count(each.body) for each in unrolled)

    def actions(self, nodes: Sequence[Node], counters: Counters, vet: Vet | None = None) -> Iterator[Action]:
        """`vet` is called just before each persistent kernel, and may give it an obstacle."""
        for node in nodes:
            if not isinstance(node, Repeat):
                if node not in self._makers:
                    self._makers[node] = self._maker(node)
                yield from self._makers[node](counters)
                continue
            if vet and self.is_persistent(node):
                vet(node, counters)
            if self.is_persistent(node):
                yield from self.persistent(node, counters)
            else:
                yield from self.unrolled(node, counters, vet=vet)

    def unrolled(
        self, repeat: Repeat, counters: Counters, steps: int | None = None, vet: Vet | None = None
    ) -> Iterator[Action]:
        """With `steps`, only the first that the loop takes."""
        loop = repeat.loop
        flag = loop.running and _Arguments(self, [Address.of(loop.running)], {})
        for step in range(self.value(loop.length))[:: -1 if loop.reverse else 1][:steps]:
            inner = {**counters, loop.step: step, loop.parity: step % 2}
            if flag and not self.holds(int(flag.at(inner)[0])):
                return
            yield from self.actions(repeat.body, inner, vet)

    def persistent(self, repeat: Repeat, counters: Counters, steps: int | None = None) -> Iterator[Command]:
        """With `steps`, only the first that the loop takes."""
        kernel, routine = repeat.kernel, repeat.routine
        assert kernel and routine
        block_groups, rows = tiers.block_groups(kernel, self.code.target, self.value)
        length = self.value(repeat.loop.length)
        settings = {STEPS: min(steps or length, length), GROUP_ROWS: rows}
        arguments = _Arguments(self, routine.arguments, settings).at(counters)
        if kernel.barriers:
            yield Clear(self.addresses[kernel.counters], self.bytes_of(kernel.counters))
        blocks = block_groups * kernel.group_size
        yield Launch(self.kernels[routine.name], blocks, routine.shared_bytes, arguments, bool(kernel.barriers))

    def bytes_of(self, buffer: Buffer) -> int:
        return self.value(buffer.size) * buffer.dtype.itemsize

    def _maker(self, node: Group | LibraryProduct | HostCall) -> Callable[[Counters], list[Action]]:
        if isinstance(node, Group):
            return self._group(node)
        if isinstance(node, LibraryProduct):
            return self._product(node)
        views = [*node.inputs, *node.outputs]
        arguments = _Arguments(self, list(map(Address.of, views)), {})
        shapes = [tuple(map(self.value, x.shape)) for x in views]
        return lambda counters: [Pause(node, list(zip(arguments.at(counters).tolist(), shapes)))]

    def _group(self, group: Group) -> Callable[[Counters], list[Action]]:
        settings: dict[Setting, int] = {}
        blocks, most = 0, self.code.target.processors * tuning.BLOCKS_PER_PROCESSOR
        for part, work in enumerate(group.works):
            units = self.value(work.units)
            share = work.grain * max(1, blocks_of(units, work.grain * most))
            blocks += blocks_of(units, share)
            settings |= {Setting("share", part): share, Setting("end", part): blocks}
        routine = group.routine
        arguments, kernel = _Arguments(self, routine.arguments, settings), self.kernels[routine.name]
        return lambda counters: [Launch(kernel, blocks, routine.shared_bytes, arguments.at(counters))] if blocks else []

    def _product(self, node: LibraryProduct) -> Callable[[Counters], list[Action]]:
        """Row-major `out = a @ b` is column-major `out' = b' a'`."""
        matrices, dtype = (node.b, node.a, node.out), node.out.view.buffer.dtype
        rows, columns = map(self.value, node.out.view.shape[-2:])
        batch, depth = self.value(sizes.product(node.out.view.shape[:-2])), self.value(node.a.view.shape[-1])
        layouts = [(x.transposed, self.value(x.leading), self.value(x.batch_stride)) for x in matrices]
        if max(rows, columns, depth, batch, *(leading for _, leading, _ in layouts)) > _LARGEST_SIDE:
            raise GraphcError(f"a matrix product has a side of more than {_LARGEST_SIDE:,}: use a smaller batch")
        arguments = _Arguments(self, [Address.of(x.view) for x in matrices], {})
        size = batch * rows * columns * dtype.itemsize

        def make(counters: Counters) -> list[Action]:
            a, b, c = (Operand(address, *layout) for address, layout in zip(arguments.at(counters).tolist(), layouts))
            if not size or not depth:
                return [Clear(c.address, size)] if size else []
            return [Gemm(columns, rows, depth, batch, a, b, c, dtype, self.code.precision)]

        return make
