"""The plan for one binding of the named sizes: which calls to make, and how threads share them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.program.memory import Buffer
from graphc.program.program import HostCall, Item, Loop, Product, kernels
from graphc_backends.numba import costs, partials
from graphc_backends.numba import layout as at
from graphc_backends.numba.assembler import Assembler
from graphc_backends.numba.phases import Pack, Phase
from graphc_kernels.cpu.products import Method, Operands
from graphc_kernels.cpu.tiles import TILE_ROWS
from graphc_kernels.cpu.words import Address, Word

if TYPE_CHECKING:
    from graphc_backends.numba.code import Code

_FEW_ROWS = 96  # up to this many each, threads do better to pack an operand for themselves, as they go
_PAGE = 4096  # a gap this wide keeps one core's prefetcher from taking lines that another is writing
_CACHED_WEIGHTS = 768 * 1024  # bytes


class PlanWriter:
    def __init__(self, code: Code, bound: Mapping[str, int], threads: int, timers: Mapping[object, int]) -> None:
        self.code, self.threads = code, threads
        self.value = functools.cache(lambda dim: sizes.evaluate(dim, bound))
        self.out = Assembler(code, self.value, timers)
        self.resized: dict[Buffer, int] = {}

    def write(self) -> tuple[list[int], dict[Buffer, int], int]:
        """The plan, each buffer's offset in the arena, and the arena's size."""
        self.phases(self.code.compute)
        self.out.gate()
        self.phases(self.code.commit)
        offsets, size = self.code.lifetimes.place(self.value, self.resized)
        return self.out.finish(offsets), offsets, size

    def give_each_thread(self, phase: Phase, rows: int, grain: int, tasks: int) -> None:
        """What only this phase uses needs room for one task on each thread. That room stays in its cache."""
        most = math.ceil(math.ceil(rows / grain) / tasks) * grain
        for buffer, pitch in phase.private.items():
            size, row = (self.value(dim) * buffer.dtype.itemsize for dim in (buffer.size, pitch))
            if size == rows * row or size <= _CACHED_WEIGHTS:
                each = ((most * row if size == rows * row else size) // _PAGE + 2) * _PAGE
                self.out.moved[buffer] = [(at.THREAD, each), (at.BEGIN, -row)]
                self.resized[buffer] = each * min(tasks, self.threads)

    def phases(self, phases: Sequence[Phase]) -> None:
        for phase in map(self.after_parts, phases):
            for pack in filter(self.is_packed, phase.packs):
                self.pack(pack)
            rows, grain, tasks = self.row_tasks(phase)
            if tasks > 1:
                self.give_each_thread(phase, rows, grain, tasks)
            if tasks:
                with self.out.shared(rows, grain, tasks, self.threads):
                    self.by_rows(phase.items, rows if tasks > 1 else 1)
            else:
                for item in phase.items:
                    self.alone(item)

    def after_parts(self, phase: Phase) -> Phase:
        """If its first item is best cut along its sum, do the parts, and give the phase that adds them up."""
        first, *rest = phase.items
        parts = self.code.phases.parts.get(first)
        # This choice changes the order of a sum, so it must not depend on how many threads the plan uses.
        if not parts or not partials.is_worthwhile(first, self.code.threads, self.value):
            return phase
        for part in parts[:-1]:
            self.alone(part)
        return dataclasses.replace(phase, items=[parts[-1], *rest])

    def cycles(self, items: Sequence[Item]) -> int:
        return sum(costs.cycles(self.code.cost(item), self.value) for item in items)

    def cycles_alone(self, items: Sequence[Item]) -> int:
        """If each kernel is shared out on its own, at every step."""
        return sum(
            self.value(item.length) * self.cycles_alone(item.body)
            if isinstance(item, Loop)
            else costs.cycles_when_shared(self.cycles([item]), self.threads)
            for item in items
        )

    def row_tasks(self, phase: Phase) -> tuple[int, int, int]:
        """How a phase is cut into rows. No tasks means that its items do better on their own."""
        if phase.group is None or any(map(self.code.phases.packs_within, phase.items)):
            return 0, 0, 0
        rows, work = self.value(phase.group.rows), self.cycles(phase.items)
        threads = costs.useful_threads(work, self.threads)
        products = [k for k in kernels(phase.items) if isinstance(k, Product) and len(k.out.shape) == 2]
        if not products:
            return rows, 1, 0 if rows < threads else costs.task_count(work, threads, rows)
        weights = sum(map(self.weight_bytes, products))
        least = 3 * TILE_ROWS if weights > _CACHED_WEIGHTS else 2  # every thread reads all the weights
        if threads > 1 and rows < threads * least:
            if work * least >= rows * self.cycles_alone(phase.items):
                return 0, 0, 0
            threads = min(threads, math.ceil(rows / least))
        if any(isinstance(item, Loop) for item in phase.items):
            return rows, 1, threads
        tasks = costs.task_count(work, threads, threads if rows <= _FEW_ROWS * threads else rows // (8 * TILE_ROWS))
        return rows, TILE_ROWS if tasks > threads else 1, tasks

    def by_rows(self, items: Sequence[Item], rows: int) -> None:
        for item in items:
            if isinstance(item, Loop):
                with self.out.repeated(item):
                    self.by_rows(item.body, rows)
            else:
                function, words, units = self.routine(item)
                self.out.call(item, function, words, units // rows)

    def alone(self, item: Item) -> None:
        if isinstance(item, Loop) and item in self.code.routines:
            self.out.call(item.body[0], *self.routine(item))
            return
        if isinstance(item, Loop):
            with self.out.repeated(item):
                self.phases(self.code.phases.inside[item])
            return
        work = self.cycles([item])
        function, words, units = self.routine(item, costs.useful_threads(work, self.threads))
        grain = 16 if units > 256 * self.threads else 1  # threads should not share a cache line
        most = units // grain if isinstance(item, Product) else min(units // grain, self.threads)
        self.spread(item, function, words, units, grain, costs.task_count(work, self.threads, most))

    def spread(self, owner: object, function: int, words: Sequence[Word], units: int, grain: int, tasks: int) -> None:
        with self.out.shared(units, grain, tasks, self.threads):
            self.out.call(owner, function, words, 1 if tasks > 1 else units)

    def routine(self, kernel: Item, threads: int | None = None) -> tuple[int, Sequence[Word], int]:
        """A function, its words and its units of work. A product's units are rows, or else blocks for `threads`."""
        if isinstance(kernel, Product):
            return self.product(kernel, threads)
        if isinstance(kernel, HostCall):
            return self.code.callbacks[kernel].address, self.code.callbacks[kernel].words, 1
        routine = self.code.routines[kernel]
        return self.code.library.address(routine.name), routine.words, self.value(routine.units)

    def is_packed(self, pack: Pack) -> bool:
        rows = sum(self.value(product.out.shape[0]) for product in pack.users)
        return pack.repeated or rows > _FEW_ROWS * self.threads

    def pack(self, pack: Pack) -> None:
        source, dtype = pack.source, pack.packed.dtype
        depth, columns = map(self.value, source.shape)
        panel = self.code.tiling(dtype).panel_for(columns)
        steps = [stride * dtype.itemsize for stride in source.strides]
        words: list[Word] = [Address(pack.packed), Address.of(source), *steps, depth, columns, panel]
        panels = math.ceil(columns / panel)
        tasks = min(panels, costs.useful_threads(depth * columns // 4, self.threads))
        self.spread(pack, self.code.products(dtype).address("pack"), words, panels, 1, tasks)

    def product(self, product: Product, threads: int | None) -> tuple[int, Sequence[Word], int]:
        a, b, dtype = product.a, product.b, product.out.buffer.dtype
        *batch, rows, columns = map(self.value, product.out.shape)
        elements, (method, right) = math.prod(batch), self.right_operand(product)
        height, width, units = 0, 0, rows
        panel = self.code.tiling(dtype).panel_for(columns)
        if not rows * columns * elements:
            units = 0
        elif batch or threads:
            blocks = math.ceil((threads or 1) / elements)
            height, width = costs.product_blocks(rows, columns, panel, blocks) if blocks > 1 else (rows, columns)
            units = elements * math.ceil(rows / height) * math.ceil(columns / width)
        addresses = Address.of(a), right, Address.of(product.out)
        a_strides, b_strides = ([stride * dtype.itemsize for stride in view.strides] for view in (a, b))
        (a_row, a_step), (b_step, b_column) = a_strides[-2:], b_strides[-2:]
        sized = rows, a.shape[-1], columns, panel, int(method), self.backwards(product), height, width, len(batch)
        words: list[Word] = [*Operands[Word](*addresses, a_row, a_step, b_step, b_column, *sized)]
        words += [word for axis in reversed(list(zip(batch, a_strides, b_strides))) for word in axis]
        return self.code.products(dtype).address("multiply"), words, units

    def right_operand(self, product: Product) -> tuple[Method, Address]:
        """One row is summed in its own order, so that choice must not depend on how many threads the plan uses."""
        pack, method = self.code.phases.pack_of.get(product), self.unpacked_method(product)
        if pack is not None and (pack.repeated or (self.is_packed(pack) and method is Method.from_unpacked)):
            return Method.from_packed, Address(pack.packed)
        return method, Address.of(product.b)

    def unpacked_method(self, product: Product) -> Method:
        a, b, tiling = product.a, product.b, self.code.tiling(product.out.buffer.dtype)
        if self.value(a.shape[-2]) != 1 or tiling.paired:
            return Method.from_unpacked
        if b.strides[-1] == 1 and self.value(b.shape[-1]) > tiling.columns:  # or else a tile reads it in order
            return Method.by_rows
        return Method.by_columns if b.strides[-2] == a.strides[-1] == 1 else Method.from_unpacked

    def backwards(self, product: Product) -> Dim:
        """A loop's only weights, if they outgrow the cache, are read to and fro: each step starts on what is in it."""
        loop = self.code.loop_around.get(product)
        if loop is None or sum(isinstance(kernel, Product) for kernel in kernels([loop])) > 1:
            return 0
        return sizes.named(loop.parity) if self.weight_bytes(product) > _CACHED_WEIGHTS else 0

    def weight_bytes(self, product: Product) -> int:
        return self.value(sizes.product(product.b.shape)) * product.b.buffer.dtype.itemsize
