"""The executor: it gives each call a context, moves arrays in and out, and makes the one native call."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphc.graph.dtypes import Array
from graphc.program.memory import View
from graphc.program.program import Kernel
from graphc.runtime import memory
from graphc.runtime.backend import Compilation, Run
from graphc_backends.contexts import Contexts
from graphc_backends.numba import listing, opcodes
from graphc_backends.numba.autotuner import ThreadAutotuner
from graphc_backends.numba.code import Code
from graphc_backends.numba.context import Context, Places
from graphc_backends.numba.plan import PlanWriter
from graphc_backends.numba.pool import shared_pool, thread_count
from graphc_kernels.cpu import tuning


class Executor:
    precisions = ("float32", "bfloat16")

    def __init__(self, step: Compilation) -> None:
        self.code = Code(step.program, thread_count(step.threads), step.precision)
        self.variables = list(step.program.variables)
        self.updated = list(step.updates)
        self.contexts = Contexts(functools.partial(Context, self.code.records))
        shared_pool()

    def bind(self, sizes: Mapping[str, int]) -> Run:
        writer = PlanWriter(self.code, sizes, self.code.threads, {})
        call = Call(self, writer)
        if call.threads == 1:
            return call
        short = writer.cycles(self.code.program.compute) < tuning.SHORT_STEP_CYCLES
        return ThreadAutotuner(call, lambda: Call(self, PlanWriter(self.code, sizes, 1, {})), short)

    def timed(self, sizes: Mapping[str, int]) -> tuple[Run, Callable[[], dict[Kernel, int]]]:
        """A call that times itself, and a way to read each kernel's total so far, in clock ticks."""
        owners = self.code.phases.work_for(self.code.program)
        ticks = np.zeros((len(owners), 8), np.int64)  # a cache line each
        timers = {part: ticks[i].ctypes.data for i, parts in enumerate(owners.values()) for part in parts}
        call = Call(self, PlanWriter(self.code, sizes, self.code.threads, timers))
        return call, lambda: dict(zip(owners, ticks[:, 0].tolist()))

    def plan(self, **sizes: int) -> str:
        """The plan for these named sizes, as text."""
        writer = PlanWriter(self.code, sizes, self.code.threads, {})
        return listing.as_text(writer.write()[0], writer.out.owners)

    def source(self) -> str:
        """The LLVM IR of the row and column kernels."""
        return self.code.text


class Call:
    """Calls for one binding of the named sizes."""

    def __init__(self, executor: Executor, writer: PlanWriter) -> None:
        self.executor, code = executor, executor.code
        views = [*code.program.inputs, *code.program.outputs]
        self.shapes = {view: tuple(map(writer.value, view.shape)) for view in views}
        nbytes = {view: writer.value(view.buffer.size) * view.buffer.dtype.itemsize for view in views}
        large = [view for view in views if nbytes[view] > tuning.COPIED_BYTES]
        self.registers = dict(zip(large, range(opcodes.FIRST_ARRAY, opcodes.FIRST_LOOP)))
        writer.out.arrays = {view.buffer: register for view, register in self.registers.items()}
        words, self.offsets, self.size = writer.write()
        memory.require_memory(self.size)
        self.plan = np.array(words, np.int64)
        self.address, self.threads = self.plan.ctypes.data, writer.out.threads

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        executor, pool = self.executor, shared_pool()
        if self.threads > pool.threads:
            pool.grow(self.threads)
        context = executor.contexts.take(self.size)
        try:
            inputs, outputs = context.places.get(self) or self._place(context)
            registers = context.registers
            registers[opcodes.POOL], registers[opcodes.ENTRY_PLAN] = pool.address, self.address
            for (place, register), array in zip(inputs, arrays):
                if not (register and self._can_read_in_place(array)):
                    place[...] = array
                    array = place
                if register:
                    registers[register] = array.ctypes.data
            results = []
            for place, register in outputs:
                results.append(np.empty_like(place) if register else place)
                if register:
                    registers[register] = results[-1].ctypes.data
            for variable in executor.variables:
                if variable.fetch is not None:
                    variable.current()
            for variable in executor.updated:  # beforehand, since Ctrl-C may come straight after the commit
                variable.version += 1
            if status := pool.enter(context.address):
                context.raise_failure(status)
            if executor.code.callbacks:  # meanwhile, a device may have taken the old values for that version
                for variable in executor.updated:
                    variable.version += 1
            return [result.copy() if result.base is not None else result for result in results]
        finally:
            executor.contexts.free.append(context)

    def _place(self, context: Context) -> tuple[Places, Places]:
        def place(view: View) -> tuple[Array, int]:
            array = np.ndarray(self.shapes[view], view.buffer.dtype, context.arena, self.offsets[view.buffer])
            return array, self.registers.get(view, 0)

        program = self.executor.code.program
        places = context.places[self] = list(map(place, program.inputs)), list(map(place, program.outputs))
        return places

    @staticmethod
    def _can_read_in_place(array: Array) -> bool:
        return bool(array.flags.c_contiguous and array.flags.aligned)
