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
        for product in (product for kernel in self.kernels for product in kernel.products()):
            self.products(product.out.buffer.dtype)
        self.cost = functools.cache(costs.cost)
        first, last = ([view.buffer for view in views] for views in (program.inputs, program.outputs))
        self.lifetimes = arena.Lifetimes([first, *map(self.phases.buffers, [*self.compute, *self.commit]), last])
        used = {access.view.buffer for kernel in self.kernels for access in kernel.accesses()}
        self.arrays = {buffer: _array_of(buffer) for buffer in used if buffer.role in ("variable", "constant")}
        self._prepare_checks()
        calls = [kernel for kernel in self.kernels if isinstance(kernel, HostCall)]
        self.callbacks = {call: Callback(call, self.status.any, self._fail) for call in calls}

    def products(self, dtype: DType) -> Library:
        return _product_library(self.tiling(dtype))

    def _prepare_checks(self) -> None:
        words = (word for routine in self.routines.values() for word in routine.words)
        failures = dict.fromkeys(word for word in words if isinstance(word, Failure))
        self.status = np.zeros(1, np.int64)
        self._raised: list[BaseException] = []
        self._records = {failure: np.array([self.status.ctypes.data, 0, 0], np.int64) for failure in failures}

    def record_address(self, failure: Failure) -> int:
        address: int = self._records[failure].ctypes.data
        return address

    def _fail(self, error: BaseException) -> None:
        self.status[0], self._raised[:] = 1, [error]

    def failure(self) -> BaseException:
        """What a callback raised, or else the error for the check that the status word points to."""
        if self._raised:
            return self._raised.pop()
        failure = next(each for each in self._records if self.record_address(each) == self.status[0])
        return failure.exception(*self._records[failure][1:])


@functools.cache
def _product_library(tiling: Tiling) -> Library:
    return Library.of(products.module(tiling), shared=True)


def _array_of(buffer: Buffer) -> np.ndarray:
    tensor = buffer.tensor
    assert tensor is not None
    return tensor.host if isinstance(tensor, Variable) else np.ascontiguousarray(tensor.attrs["data"].array)
