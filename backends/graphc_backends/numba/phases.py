"""Grouping a Program's kernels into phases: runs that threads can share by rows without waiting for each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from graphc.graph import sizes
from graphc.program import arena
from graphc.program.independence import RowGroup
from graphc.program.memory import Buffer, View
from graphc.program.program import Item, Loop, Product, accesses, kernels, row_shape
from graphc_kernels.cpu.target import Target
from graphc_kernels.cpu.tiles import Tiling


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


def is_transposed(product: Product) -> bool:
    """Such as a weight's gradient: deep, and with both operands large."""
    return len(product.out.shape) == 2 and product.a.strides[-1] != 1 and product.a.strides[-2] == 1


def _writes(items: Sequence[Item]) -> set[Buffer]:
    return {access.view.buffer.root for item in items for access in accesses(item) if access.writes}


class Phases:
    """The phases of the top level and of each loop's body."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.pack_of: dict[Product, Pack] = {}
        self.inside: dict[Loop, list[Phase]] = {}

    def split(self, items: Sequence[Item]) -> list[Phase]:
        phases: list[Phase] = []
        packs: dict[View, Pack] = {}
        for item in items:
            new = self._new_packs(item, packs)
            if isinstance(item, Loop):
                self.inside[item] = self.split(item.body)
            last = phases[-1] if phases else None
            fresh = last is None or last.group is None or any(p.source.buffer in last.group.written for p in new)
            if last is None or last.group is None or fresh or not _can_share(item) or not last.group.admit(item):
                phases.append(Phase([], _new_group(item)))
            phases[-1].items.append(item)
            phases[-1].packs += new
        return phases

    def _new_packs(self, item: Item, packs: dict[View, Pack]) -> list[Pack]:
        """Each operand is packed at the outermost level where it is known."""
        known = len(packs)
        for product, steps in _products(item, set()):
            source, repeated = product.b.resolved(), product is not item
            varies = repeated and (sizes.names(source.offset) & steps or source.buffer in _writes([item]))
            if product in self.pack_of or varies or len(source.shape) > 2 or (is_transposed(product) and not repeated):
                continue
            pack = packs.setdefault(source, Pack(source, self._room_for(source), [], False))
            pack.users.append(product)
            pack.repeated |= repeated
            self.pack_of[product] = pack
        return list(packs.values())[known:]

    def _room_for(self, source: View) -> Buffer:
        lanes, (depth, columns) = Tiling(self.target, source.buffer.dtype).lanes, source.shape
        return Buffer("temporary", source.buffer.dtype, depth * ((columns + lanes - 1) // lanes * lanes))

    def buffers(self, phase: Phase) -> list[Buffer]:
        """All that a phase needs at once. Threads may be at different items of it, so none can be reused inside."""
        packs = [self.pack_of[k] for k in kernels(phase.items) if isinstance(k, Product) and k in self.pack_of]
        return [*arena.buffers_of(phase.items), *(pack.packed for pack in packs)]

    def packs_within(self, item: Item) -> bool:
        """Whether a loop packs in its body. All threads would write the copy, so they cannot each run it."""
        phases = self.inside[item] if isinstance(item, Loop) else []
        return any(phase.packs or any(map(self.packs_within, phase.items)) for phase in phases)


def _products(item: Item, steps: set[str]) -> Iterator[tuple[Product, set[str]]]:
    if isinstance(item, Product):
        yield item, steps
    elif isinstance(item, Loop):
        for inner in item.body:
            yield from _products(inner, steps | {item.step, item.parity})


def _can_share(item: Item) -> bool:
    if isinstance(item, Product):
        return not is_transposed(item)
    return item.batch is not None if isinstance(item, Loop) else True


def _new_group(item: Item) -> RowGroup | None:
    rows = item.batch if isinstance(item, Loop) else sizes.product(row_shape(item))
    if rows is None or not _can_share(item):
        return None
    group = RowGroup(rows)
    return group if group.admit(item) else None
