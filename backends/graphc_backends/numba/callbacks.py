"""Calls from the middle of a plan back into Python."""

import ctypes
import math
from collections.abc import Iterator

import numpy as np

from graphc.graph.dtypes import Array
from graphc.program.arguments import Address, Argument
from graphc.program.memory import View
from graphc.program.program import HostCall
from graphc_backends.numba import opcodes


class Callback:
    """The scheduler calls this object with the GIL, and an exception in it fails the running call.

    Native code would have the opcode CALL_BACK, and report a failure as kernels do, through a Failure in its `arguments`.
    """

    opcode = opcodes.CALL_PYTHON

    def __init__(self, call: HostCall) -> None:
        self.call, self.views = call, [*call.inputs, *call.outputs]
        self.arguments: list[Argument] = [each for view in self.views for each in (Address.of(view), *view.shape)]
        self.address = id(self)

    def __call__(self, arguments: Array) -> None:
        arrays, count = self._arrays(iter(arguments[: len(self.arguments)].tolist())), len(self.call.inputs)
        inputs, outputs = [array.copy() for array in arrays[:count]], arrays[count:]
        for output, result in zip(outputs, self.call.function([y.shape for y in outputs], *inputs)):
            output[...] = result

    def _arrays(self, arguments: Iterator[int]) -> list[Array]:
        return [_array_at(next(arguments), [next(arguments) for _ in view.shape], view) for view in self.views]


def _array_at(address: int, shape: list[int], view: View) -> Array:
    dtype = view.buffer.dtype
    raw = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(raw))
