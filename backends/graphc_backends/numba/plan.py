"""The plan for one binding of the named sizes: which calls to make, and how threads share them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphc.graph import sizes
from graphc.program.memory import Buffer
from graphc.program.program import HostCall, Item, Loop, Product
from graphc_backends.numba import costs, opcodes
from graphc_backends.numba.assembler import Assembler
from graphc_backends.numba.phases import Pack, Phase
from graphc_backends.numba.product_calls import Invocation, ProductCalls
from graphc_kernels.cpu import tuning

if TYPE_CHECKING:
    from graphc_backends.numba.code import Code


class PlanWriter:
    def __init__(self, code: Code, bound: Mapping[str, int], threads: int, timers: Mapping[object, int]) -> None:
        self.code, self.threads = code, threads
        self.value = functools.cache(lambda dim: sizes.evaluate(dim, bound))
        self.out = Assembler(code, self.value, timers)
        self.products = ProductCalls(code, self.value, threads)
        self.resized: dict[Buffer, int] = {}

    def write(self) -> tuple[list[int], dict[Buffer, int], int]:
        """The plan, each buffer's offset in the arena, and the arena's size."""
        self.phases(self.code.compute)
        self.out.gate()
        self.phases(self.code.commit)
        offsets, size = self.code.lifetimes.place(self.value, self.resized)
        return self.out.finish(offsets), offsets, size

    def give_each_thread(self, phase: Phase, rows: int, grain: int, tasks: int) -> None:
        """Privatise the buffers that only this phase uses: each thread reuses room for one task, which stays cached."""
        most = math.ceil(math.ceil(rows / grain) / tasks) * grain
        for buffer, pitch in phase.private.items():
            size, row = (self.value(dim) * buffer.dtype.itemsize for dim in (buffer.size, pitch))
            if size == rows * row or size <= tuning.CACHED_BYTES:
                gap = tuning.PRIVATE_GAP_BYTES
                each = ((most * row if size == rows * row else size) // gap + 2) * gap
                self.out.moved[buffer] = [(opcodes.THREAD, each), (opcodes.BEGIN, -row)]
                self.resized[buffer] = each * min(tasks, self.threads)

    def phases(self, phases: Sequence[Phase]) -> None:
        for phase in map(self.after_parts, phases):
            for pack in filter(self.products.is_packed, phase.packs):
                self.pack(pack)
            rows, grain, tasks = self.row_tasks(phase)
            if tasks > 1:
                self.give_each_thread(phase, rows, grain, tasks)
            if tasks:
                with self.out.shared(rows, grain, tasks, self.threads):
                    self.items(phase.items, rows if tasks > 1 else 1)
            else:
                self.items(phase.items)

    def after_parts(self, phase: Phase) -> Phase:
        """If the first item is best as a split reduction, plan its pieces, and put their total in its place."""
        first, *rest = phase.items
        parts = self.code.phases.parts.get(first)
        # This choice changes the order of a sum, so it must not depend on how many threads the plan uses.
        if not parts or not costs.split_pays(first, self.code.threads, self.value):
            return phase
        self.items(parts[:-1])
        return dataclasses.replace(phase, items=[parts[-1], *rest])

    def cycles(self, items: Sequence[Item]) -> int:
        return sum(costs.cycles(self.code.cost(item), self.value) for item in items)

    def cycles_alone(self, items: Sequence[Item]) -> int:
        """The estimated time if each kernel is shared out on its own, with a barrier after it at every step."""
        return sum(
            self.value(item.length) * self.cycles_alone(item.body)
            if item.body
            else costs.cycles_when_shared(self.cycles([item]), self.threads)
            for item in items
        )

    def row_tasks(self, phase: Phase) -> tuple[int, int, int]:
        """The rows, grain and tasks of a phase. With no tasks, each item is better shared out on its own."""
        if phase.group is None or any(map(self.code.phases.packs_within, phase.items)):
            return 0, 0, 0
        rows, work = self.value(phase.group.rows), self.cycles(phase.items)
        threads = costs.useful_threads(work, self.threads)
        products = [product for item in phase.items for product in item.products() if not product.is_batched]
        if not products:
            return rows, 1, 0 if rows < threads else costs.task_count(work, threads, rows)
        each = max(1, min(self.value(product.out.shape[0]) for product in products) // rows)  # such as a sample's steps
        if not (threads := self.threads_by_rows(phase.items, products, rows, each)):
            return 0, 0, 0
        if any(item.body for item in phase.items):
            return rows, 1, threads
        least_rows = math.ceil(tuning.TILES_PER_TASK * tuning.MR / each)
        most = threads if rows * each <= tuning.FEW_ROWS * threads else rows // least_rows
        tasks = costs.task_count(work, threads, most)
        return rows, tuning.MR if tasks > threads and each == 1 else 1, tasks

    def threads_by_rows(self, items: Sequence[Item], products: Sequence[Product], rows: int, each: int) -> int:
        """How many threads should share `rows`, of `each` rows of a product. 0 if the items do better on their own."""
        work, weights = self.cycles(items), sum(map(self.products.weight_bytes, products))
        threads = costs.useful_threads(work, self.threads)
        # Every thread reads all the weights. Outside a loop it may also have to pack them.
        tiles = tuning.TILES_PER_TASK_IN_LOOP if any(item.body for item in items) else tuning.TILES_PER_TASK
        least = tiles * tuning.MR if weights > tuning.CACHED_BYTES else 2
        if threads == 1 or rows >= threads * least:
            return threads
        share = max(math.ceil(rows / threads), least / each)
        return min(threads, math.ceil(rows / share)) if work * share < rows * self.cycles_alone(items) else 0

    def items(self, items: Sequence[Item], rows: int | None = None) -> None:
        """Plan each item: as part of a phase that is cut into `rows`, or else shared out on its own."""
        for item in items:
            match item:
                case Loop() if rows is not None:
                    with self.out.repeated(item):
                        self.items(item.body, rows)
                case Loop() if item in self.code.routines:
                    function, arguments, steps = self.routine(item)
                    self.out.call(item.body[0], function, arguments, steps, steps * tuning.SCALAR_STEP_CYCLES)
                case Loop():
                    with self.out.repeated(item):
                        self.phases(self.code.phases.inside[item])
                case Product():
                    blocks = costs.least_blocks(self.cycles([item]), self.threads) if rows is None else None
                    self.kernel(item, self.products.multiply(item, blocks), rows, math.inf)
                case HostCall():
                    callback = self.code.callbacks[item]
                    self.out.call(item, callback.address, callback.arguments, 1, tuning.HOST_CALL_CYCLES)
                case _:
                    self.kernel(item, self.routine(item), rows, self.threads)

    def kernel(self, kernel: Item, invocation: Invocation, rows: int | None, most_tasks: float) -> None:
        function, arguments, units = invocation
        if rows is not None:
            self.out.call(kernel, function, arguments, units // rows, self.cycles([kernel]))
            return
        grain = tuning.GRAIN if units > tuning.GRAIN_FROM_UNITS * self.threads else 1
        work = self.cycles([kernel])
        tasks = costs.task_count(work, self.threads, int(min(units // grain, most_tasks)))
        self.share_out(kernel, invocation, work, grain, tasks)

    def share_out(self, owner: object, invocation: Invocation, work: int, grain: int, tasks: int) -> None:
        function, arguments, units = invocation
        with self.out.shared(units, grain, tasks, self.threads):
            self.out.call(owner, function, arguments, 1 if tasks > 1 else units, work)

    def routine(self, kernel: Item) -> Invocation:
        routine = self.code.routines[kernel]
        return self.code.library.address(routine.name), routine.arguments, self.value(routine.units)

    def pack(self, pack: Pack) -> None:
        _, _, panels = invocation = self.products.pack(pack)
        work = self.value(sizes.product(pack.source.shape)) // 4
        self.share_out(pack, invocation, work, 1, min(panels, costs.useful_threads(work, self.threads)))
