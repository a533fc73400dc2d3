"""Grouping a Program's kernels into phases: runs that threads can share by rows without waiting for each other."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from graphc.graph import sizes
from graphc.graph.dtypes import DType
from graphc.graph.sizes import Dim
from graphc.program import arena
from graphc.program.independence import RowGroup
from graphc.program.memory import Buffer, View
from graphc.program.program import (
    ColumnKernel,
    HostCall,
    Item,
    Kernel,
    Loop,
    Product,
    Program,
    accesses,
    kernels,
    row_shape,
    users_of,
)
from graphc_backends.numba import partials
from graphc_kernels.cpu.tiles import Tiling

_MOST_OVERTAKEN = 4


@dataclass(eq=False)
class Pack:
    """Copies the right operand of `users` into the order that tiles read."""

    source: View
    packed: Buffer
    users: list[Product]
    repeated: bool  # they are in a loop that it is outside of


@dataclass(eq=False)
class Phase:
    """`packs` come first. Without a `group`, the one item chooses how it is shared."""

    items: list[Item]
    group: RowGroup | None
    packs: list[Pack] = field(default_factory=list)
    private: dict[Buffer, Dim] = field(default_factory=dict)  # what nothing else uses, with the pitch of its rows


def is_transposed(product: Product) -> bool:
    """Such as a weight's gradient: deep, and with both operands large."""
    return len(product.out.shape) == 2 and product.a.strides[-1] != 1 and product.a.strides[-2] == 1


def _writes(items: Sequence[Item]) -> set[Buffer]:
    return {access.view.buffer.root for item in items for access in accesses(item) if access.writes}


class Phases:
    """The phases of the top level and of each loop's body."""

    def __init__(self, program: Program, tiling: Callable[[DType], Tiling], threads: int) -> None:
        self.users = users_of(program)
        self.tiling, self.threads = tiling, threads
        self.pack_of: dict[Product, Pack] = {}
        self.inside: dict[Loop, list[Phase]] = {}
        self.parts: dict[Item, list[Kernel]] = {}  # another way to run the first item of a phase

    def split(self, items: Sequence[Item], by_rows: bool = False) -> list[Phase]:
        """`by_rows` says that a loop around the items may instead be run whole, on a range of rows."""
        packs: dict[View, Pack] = {}
        needs = {}
        for item in items:
            needs[item], written = self._packs_for(item, packs), _writes([item])
            packs = {source: pack for source, pack in packs.items() if source.buffer not in written}  # now stale
        done: set[Pack] = set()
        for loop in (item for item in items if isinstance(item, Loop)):
            self.inside[loop] = self.split(loop.body, by_rows or loop.batch is not None)
        phases, waiting = [], deque(items)
        while waiting:
            phase = self._grow(waiting)
            if not by_rows:  # both ways to run a loop must sum alike
                self._offer_parts(phase)
            operands = dict.fromkeys(pack for item in phase.items for pack in needs[item])
            phase.packs = [pack for pack in operands if pack not in done]
            done.update(operands)
            phase.private = self._private(phase)
            phases.append(phase)
        return phases

    def _grow(self, waiting: deque[Item]) -> Phase:
        """A phase from the first item and those that can join it, which may overtake a few that cannot."""
        first = waiting.popleft()
        phase, overtaken = Phase([first], _new_group(first)), list[Item]()
        unknown: set[Buffer] = set()
        while phase.group is not None and waiting and len(overtaken) <= _MOST_OVERTAKEN:
            item = waiting.popleft()
            ready = unknown.isdisjoint(access.view.buffer.root for access in accesses(item))
            if ready and _can_share(item) and phase.group.admit(item):
                phase.items.append(item)
            else:
                overtaken.append(item)
                unknown |= _writes([item])
        waiting.extendleft(reversed(overtaken))
        return phase

    def _offer_parts(self, phase: Phase) -> None:
        first = phase.items[0]
        pack = self.pack_of.get(first) if isinstance(first, Product) else None
        if isinstance(first, Loop) or (pack and pack.repeated):  # parts would not use the packed copy
            return
        if phase.group is None or partials.applies_deep_weights(first):
            self.parts[first] = partials.in_parts(first, self.threads)

    def _private(self, phase: Phase) -> dict[Buffer, Dim]:
        own, group = set(kernels(phase.items)), phase.group
        return {
            buffer: pitch
            for buffer, pitches in (group.pitches.items() if group else ())
            for pitch in pitches
            if buffer.role == "temporary" and self.users[buffer] <= own and pitch is not None
        }

    def _packs_for(self, item: Item, packs: dict[View, Pack]) -> list[Pack]:
        """Each operand is packed at the outermost level where it is known."""
        needed = []
        for product, steps in _products(item, set()):
            source, repeated = product.b.resolved(), product is not item
            varies = repeated and (sizes.names(source.offset) & steps or source.buffer in _writes([item]))
            if product in self.pack_of or varies or len(source.shape) > 2 or (is_transposed(product) and not repeated):
                continue
            pack = packs.setdefault(source, Pack(source, self._room_for(source), [], False))
            pack.users.append(product)
            pack.repeated |= repeated
            self.pack_of[product] = pack
            needed.append(pack)
        return needed

    def _room_for(self, source: View) -> Buffer:
        tiling, (depth, columns) = self.tiling(source.buffer.dtype), source.shape
        steps, vectors = (depth + tiling.group - 1) // tiling.group, (columns + tiling.lanes - 1) // tiling.lanes
        return Buffer("temporary", source.buffer.dtype, steps * vectors * tiling.lanes)

    def buffers(self, phase: Phase) -> list[Buffer]:
        """All that a phase needs at once. Threads may be at different items of it, so none can be reused inside."""
        packs = [self.pack_of[k] for k in kernels(phase.items) if isinstance(k, Product) and k in self.pack_of]
        parts = [part for kernel in kernels(phase.items) for part in self.parts.get(kernel, ())]
        return [*arena.buffers_of([*phase.items, *parts]), *(pack.packed for pack in packs)]

    def work_for(self, program: Program) -> dict[Kernel, list[object]]:
        """All that may run on behalf of each kernel."""
        every = kernels([*program.compute, *program.commit])
        work: dict[Kernel, list[object]] = {kernel: [kernel, *self.parts.get(kernel, ())] for kernel in every}
        for pack in dict.fromkeys(self.pack_of.values()):
            work[pack.users[0]].append(pack)
        return work

    def packs_within(self, item: Item) -> bool:
        """Whether a loop packs in its body. All threads would write the copy, so they cannot each run it."""
        phases = self.inside[item] if isinstance(item, Loop) else []
        return any(phase.packs or any(map(self.packs_within, phase.items)) for phase in phases)


def _products(item: Item, steps: set[str]) -> Iterator[tuple[Product, set[str]]]:
    if isinstance(item, Product):
        yield item, steps
    elif isinstance(item, Loop) and (steps or not item.is_branch):  # a lone branch packs only if it is taken
        for inner in item.body:
            yield from _products(inner, steps | {item.step, item.parity})


def _can_share(item: Item) -> bool:
    if isinstance(item, Product):
        return not is_transposed(item)
    if isinstance(item, ColumnKernel):
        return bool(item.kept) and not item.in_place
    return item.batch is not None if isinstance(item, Loop) else not isinstance(item, HostCall)


def _new_group(item: Item) -> RowGroup | None:
    rows = item.batch if isinstance(item, Loop) else sizes.product(row_shape(item))
    if rows is None or not _can_share(item):
        return None
    group = RowGroup(rows)
    return group if group.admit(item) else None
