"""Grouping a Program's kernels into phases: runs that threads can share by rows without waiting for each other."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from graphc.graph import sizes
from graphc.graph.dtypes import DType
from graphc.graph.sizes import Dim
from graphc.program import arena
from graphc.program.hazards import Footprint
from graphc.program.independence import RowGroup
from graphc.program.memory import Buffer, View
from graphc.program.program import Item, Kernel, Product, Program, kernels
from graphc_backends.numba import costs
from graphc_kernels.cpu import tuning
from graphc_kernels.cpu.tiles import Tiling


@dataclass(eq=False)
class Pack:
    """Copies the right operand of `users` into the order that tiles read."""

    source: View
    packed: Buffer
    users: list[Product]
    repeated: bool  # its users are in a loop, and it is made once before that loop


@dataclass(eq=False)
class Phase:
    """Items that threads run on ranges of the rows of `group`, after `packs`. With no group there is one item."""

    items: list[Item]
    group: RowGroup | None
    packs: list[Pack] = field(default_factory=list)
    private: dict[Buffer, Dim] = field(default_factory=dict)  # buffers that nothing else uses, and their row pitch


def is_transposed(product: Product) -> bool:
    """Whether A is stored transposed, as in a weight's gradient. Such a product is deep, with two large operands."""
    return not product.is_batched and product.a.strides[-1] != 1 and product.a.strides[-2] == 1


class Phases:
    """The phases of the top level and of each loop's body."""

    def __init__(self, program: Program, tiling: Callable[[DType], Tiling], threads: int) -> None:
        self.users = program.users()
        self.footprint = functools.cache(Footprint)
        self.tiling, self.threads = tiling, threads
        self.pack_of: dict[Item, Pack] = {}
        self.loops = [loop for item in program.items for loop in item.loops()]
        self.transposed = {product for item in program.items for product in item.products() if is_transposed(product)}
        self.inside: dict[Item, list[Phase]] = {}  # the phases of each loop's body
        self.parts: dict[Item, list[Kernel]] = {}  # a phase's first item as a split reduction

    def split(self, items: Sequence[Item], by_rows: bool = False) -> list[Phase]:
        """The phases of `items`. `by_rows` says that a loop around them may instead run whole, on a range of rows."""
        packs: dict[View, Pack] = {}
        needs = {}
        for item in items:
            needs[item], written = self._packs_for(item, packs), self.footprint(item).writes
            packs = {source: pack for source, pack in packs.items() if source.buffer not in written}  # now stale
        done: set[Pack] = set()
        for loop in filter(set(self.loops).__contains__, items):
            self.inside[loop] = self.split(loop.body, by_rows or loop.independent_rows is not None)
        phases, waiting = [], deque(items)
        while waiting:
            phase = self._grow(waiting)
            if not by_rows:  # a split changes the rounding, which must not depend on how the loop is run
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
        phase, overtaken = Phase([first], self._new_group(first)), list[Item]()
        while phase.group is not None and waiting and len(overtaken) <= tuning.MOST_OVERTAKEN:
            item = waiting.popleft()
            ready = not any(self.footprint(item).must_follow(self.footprint(each)) for each in overtaken)
            if ready and self._rows_of(item) is not None and phase.group.admit(item):
                phase.items.append(item)
            else:
                overtaken.append(item)
        waiting.extendleft(reversed(overtaken))
        return phase

    def _rows_of(self, item: Item) -> Dim | None:
        """The rows by which threads may share an item. A transposed product is shared by blocks instead."""
        return None if item in self.transposed else item.independent_rows

    def _new_group(self, item: Item) -> RowGroup | None:
        if (rows := self._rows_of(item)) is None:
            return None
        group = RowGroup(rows)
        return group if group.admit(item) else None

    def _offer_parts(self, phase: Phase) -> None:
        first = phase.items[0]
        pack = self.pack_of.get(first)
        if pack and pack.repeated:  # parts would not use the packed copy
            return
        if phase.group is None or costs.applies_deep_weights(first):
            self.parts[first] = costs.in_parts(first, self.threads)

    def _private(self, phase: Phase) -> dict[Buffer, Dim]:
        own, group = set(kernels(phase.items)), phase.group
        return {
            buffer: pitch
            for buffer, pitch in (group.pitches.items() if group else ())
            if buffer.role == "temporary" and self.users[buffer] <= own and pitch is not None
        }

    def _packs_for(self, item: Item, packs: dict[View, Pack]) -> list[Pack]:
        """The packs to make before `item`. Each operand is packed outside all the loops in which it is constant."""
        needed, loops = [], item.loops()
        if loops and loops[0].is_branch:  # it packs only if it is taken
            return []
        steps = {counter for loop in loops for counter in (loop.step, loop.parity)}
        for product in item.products():
            source, repeated = product.b.resolved(), product is not item
            varies = repeated and (sizes.names(source.offset) & steps or source.buffer in self.footprint(item).writes)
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
        """The buffers that a phase keeps alive throughout, since its threads may be at different items."""
        packs = [self.pack_of[k] for k in kernels(phase.items) if k in self.pack_of]
        parts = [part for kernel in kernels(phase.items) for part in self.parts.get(kernel, ())]
        return [*arena.buffers_of([*phase.items, *parts]), *(pack.packed for pack in packs)]

    def work_for(self, program: Program) -> dict[Kernel, list[object]]:
        """For profiling: the pieces and packs whose time counts towards each kernel."""
        every = kernels(program.items)
        work: dict[Kernel, list[object]] = {kernel: [kernel, *self.parts.get(kernel, ())] for kernel in every}
        for pack in dict.fromkeys(self.pack_of.values()):
            work[pack.users[0]].append(pack)
        return work

    def packs_within(self, item: Item) -> bool:
        """Whether a loop packs in its body. All threads would write the copy, so they cannot each run it."""
        phases = self.inside.get(item, [])
        return any(phase.packs or any(map(self.packs_within, phase.items)) for phase in phases)
