"""Fusion: each new sweep joins an earlier kernel where the rows agree, and values pass on in registers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from graphc.graph import sizes
from graphc.graph.context import Source
from graphc.graph.sizes import Shape
from graphc.program import tuning
from graphc.program.expressions import Numbering
from graphc.program.hazards import Footprint
from graphc.program.memory import Buffer, View, row_pitch
from graphc.program.program import Item, RowKernel
from graphc.program.sweeps import Load, Store, Sweep


@dataclass(eq=False)
class _Draft:
    """A row kernel that can still grow."""

    kernel: RowKernel
    numberings: list[Numbering] = field(default_factory=list)
    stores: dict[Buffer, list[tuple[int, Store]]] = field(default_factory=lambda: defaultdict(list))
    read: set[Buffer] = field(default_factory=set)

    def earliest_place(self, sweep: Sweep) -> int | None:
        """The first sweep that `sweep` could be part of; None if it needs the work of other rows."""
        place = 0
        for load in sweep.loads():
            written = self.stores.get(load.view.buffer, ())
            if (source := self._source(load)) is not None:
                place = max(place, source[0])
            elif written:
                if not self._stays_in_row(load, [store.view for _, store in written]):
                    return None
                place = max(place, 1 + max(position for position, _ in written))
        return place

    def _source(self, load: Load) -> tuple[int, Store] | None:
        """The sweep and store that write exactly what `load` reads."""
        written = () if load.args else self.stores.get(load.view.buffer, ())
        return next((pair for pair in written if pair[1].view == load.view and not pair[1].combine), None)

    def _stays_in_row(self, load: Load, written: Sequence[View]) -> bool:
        rows = self.kernel.rows
        if not rows or load.args:
            return not rows
        pitches = {row_pitch(view, len(rows), sizes.product(rows)) for view in (load.view, *written)}
        return len(pitches) == 1 and None not in pitches

    def take(self, sweep: Sweep, earliest: int, source: Source) -> None:
        """Merge `sweep` into the first of its width from `earliest` on. Loads of what that one stores are elided."""
        sweeps = self.kernel.sweeps
        place = next((i for i in range(earliest, len(sweeps)) if sweeps[i].width == sweep.width), len(sweeps))
        if place == len(sweeps):
            self.numberings.append(Numbering())
            sweeps.append(Sweep(sweep.width, self.numberings[place].ops, []))
        moved: list[int] = []
        for op in sweep.ops:
            origin = self._source(op) if isinstance(op, Load) else None
            if origin is not None and origin[0] == place:
                moved.append(origin[1].value)
            else:
                moved.append(self.numberings[place].add(op.with_args(tuple(moved[arg] for arg in op.args))))
        for store in sweep.stores:
            sweeps[place].stores.append(store._replace(value=moved[store.value]))
            self.stores[store.view.buffer].append((place, sweeps[place].stores[-1]))
        self.read |= {load.view.buffer for load in sweep.loads()}
        self.kernel.sources.add(source)


class Block:
    """The items of a Program, or of one loop's body, as they are made.

    Every element is written once, so a sweep may move up to any place after the writers of what it reads.
    The exception is a write in place, which no sweep that touches its buffer may pass.
    """

    def __init__(self, in_loop: bool = False) -> None:
        self.in_loop = in_loop
        self.items: list[Item] = []
        self.drafts: dict[int, _Draft] = {}
        self.last_writer: dict[Buffer, int] = {}
        self.last_overwriter: dict[Buffer, int] = {}

    def append(self, item: Item) -> None:
        self.items.append(item)
        for access in item.accesses():
            if access.writes:
                self.last_writer[access.view.buffer] = self.last_writer[access.view.buffer.root] = len(self.items) - 1
        if item.in_place:
            self.last_overwriter |= dict.fromkeys(Footprint(item).writes, len(self.items) - 1)

    def add(self, sweep: Sweep, source: Source) -> None:
        """Fuse `sweep` with its last producer, or else with a recent kernel, or else start a kernel with it."""
        needed = max((self.last_writer.get(load.view.buffer, -1) for load in sweep.loads()), default=-1)
        needed = max(needed, *(self.last_overwriter.get(view.buffer.root, -1) for view in sweep.views()))
        later = range(max(needed + 1, len(self.items) - tuning.FUSION_WINDOW, 0), len(self.items))
        for position in (needed, *later):
            if position in self.drafts and self._join(position, sweep, source, position == needed):
                return
        shape = sweep.stores[0].view.shape
        self.drafts[len(self.items)] = _Draft(RowKernel(tuple(size for size in shape[:-1] if size != 1), [], set()))
        self.items.append(self.drafts[len(self.items)].kernel)
        joined = self._join(len(self.items) - 1, sweep, source, True)
        assert joined

    def _join(self, position: int, sweep: Sweep, source: Source, related: bool) -> bool:
        draft = self.drafts[position]
        size = sum(each.size for each in draft.kernel.sweeps)
        fitted = _over_rows(sweep, draft.kernel.rows)
        if fitted is None or (size and size + len(sweep.ops) > tuning.MAX_KERNEL_OPS):
            return False
        widths = (sizes.typical(each.width) for each in [fitted, *draft.kernel.sweeps])
        small = not draft.kernel.rows and max(widths) <= tuning.SMALL_SINGLE_ROW
        shares = any(load.view.buffer in draft.read for load in sweep.loads() if any(load.view.strides))
        shares |= sweep.stores[0].view.buffer in draft.stores  # the parts of a concatenation
        earliest = draft.earliest_place(fitted) if related or shares or small or self.in_loop else None
        if earliest is None:
            return False
        draft.take(fitted, earliest, source)
        for store in sweep.stores:
            buffer = store.view.buffer
            self.last_writer[buffer] = max(position, self.last_writer.get(buffer, -1))
        return True


def _over_rows(sweep: Sweep, rows: Shape) -> Sweep | None:
    """`sweep` with exactly these rows. Unless it reduces, its width may change to suit."""
    shape = sweep.stores[0].view.shape
    width, rest = sizes.split_multiples(sizes.product(shape), sizes.product(rows))
    if rest != 0 or (width != sweep.width and (sweep.stores[0].combine or (width != 1 and sweep.width != 1))):
        return None
    return sweep if shape == (*rows, width) else sweep.reshaped((*rows, width))
