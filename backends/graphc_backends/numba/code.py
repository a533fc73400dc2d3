"""Everything about a Program that does not depend on the named sizes: machine code, phases and lifetimes."""

import functools

import numpy as np

from graphc.graph.dtypes import DType
from graphc.graph.variable import Variable
from graphc.primitives.elementwise import Failure
from graphc.program import arena
from graphc.program.memory import Buffer
from graphc.program.program import HostCall, Item, Program, kernels
from graphc_backends.numba import costs
from graphc_backends.numba.callbacks import Callback
from graphc_backends.numba.context import record_positions
from graphc_backends.numba.native import Library
from graphc_backends.numba.phases import Phases
from graphc_kernels.cpu import products
from graphc_kernels.cpu.module import ModuleWriter, Routine
from graphc_kernels.cpu.scalar_loops import is_scalar
from graphc_kernels.cpu.target import host
from graphc_kernels.cpu.tiles import Tiling


class Code:
    def __init__(self, program: Program, threads: int, precision: str) -> None:
        self.program, self.threads, self.target = program, threads, host()
        self.tiling = functools.partial(Tiling.choose, self.target, precision=precision)
        self.kernels = list(kernels([*program.compute, *program.commit]))
        self.phases = Phases(program, self.tiling, threads)
        self.compute, self.commit = self.phases.split(program.compute), self.phases.split(program.commit)
        self.kernels += [part for parts in self.phases.parts.values() for part in parts]
        self.loop_around = {item: loop for loop in self.phases.loops for item in loop.body}
        scalar = list(filter(is_scalar, self.phases.loops))
        inlined = set(kernels(scalar))
        written = [k for k in self.kernels if k.sweeps and k not in inlined]
        writer = ModuleWriter(self.target)
        self.routines: dict[Item, Routine] = {
            item: writer.add(item, self.loop_around.get(item)) for item in (*written, *scalar)
        }
        self.text = writer.text()
        self.library = Library.of(self.text)
        # Look up all addresses now. LLVM has a lock, which would make a plan wait for another thread's compilation.
        for routine in self.routines.values():
            self.library.address(routine.name)
        for product in (product for kernel in self.kernels for product in kernel.products()):
            for name in ("pack", "multiply"):
                self.products(product.out.buffer.dtype).address(name)
        self.cost = functools.cache(costs.cost)
        first, last = ([view.buffer for view in views] for views in (program.inputs, program.outputs))
        self.lifetimes = arena.Lifetimes([first, *map(self.phases.buffers, [*self.compute, *self.commit]), last])
        used = {access.view.buffer for kernel in self.kernels for access in kernel.accesses()}
        self.arrays = {buffer: _array_of(buffer) for buffer in used if buffer.role in ("variable", "constant")}
        self.callbacks = {kernel: Callback(kernel) for kernel in self.kernels if isinstance(kernel, HostCall)}
        failures = dict.fromkeys(
            each for routine in self.routines.values() for each in routine.arguments if isinstance(each, Failure)
        )
        self.records = record_positions(failures)

    def products(self, dtype: DType) -> Library:
        return _product_library(self.tiling(dtype))


@functools.cache
def _product_library(tiling: Tiling) -> Library:
    return Library.of(products.module(tiling), shared=True)


def _array_of(buffer: Buffer) -> np.ndarray:
    tensor = buffer.tensor
    assert tensor is not None
    return tensor.host if isinstance(tensor, Variable) else np.ascontiguousarray(tensor.attrs["data"].array)
