"""Calls from the middle of a plan back into Python."""

import ctypes
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphc.graph.dtypes import Array
from graphc.program.arguments import Address, Argument
from graphc.program.memory import View
from graphc.program.program import HostCall
from graphc_backends.numba import opcodes
from graphc_backends.numba.pool import shared_pool

_ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64), *[ctypes.c_int64] * 3)


class Callback:
    """Looks like a kernel to the scheduler. `fail` gets any exception, which cannot pass through native code."""

    def __init__(self, call: HostCall, failed: Callable[[], Any], fail: Callable[[BaseException], None]) -> None:
        self.views = [*call.inputs, *call.outputs]
        self.words: list[Argument] = [word for view in self.views for word in (Address.of(view), *view.shape)]

        def run(words: Any, *_: int) -> None:
            try:
                arrays = self._arrays(iter(words[: len(self.words)]))
                inputs, outputs = [array.copy() for array in arrays[: len(call.inputs)]], arrays[len(call.inputs) :]
                registers = shared_pool().workspaces[0][: opcodes.REGISTERS]
                saved = registers.copy()  # the function may call another compiled one
                try:
                    results = [0] * len(outputs) if failed() else call.function([y.shape for y in outputs], *inputs)
                    for output, result in zip(outputs, results):
                        output[...] = result
                finally:
                    registers[:] = saved
            except BaseException as error:
                fail(error)

        self._thunk = _ENTRY_POINT(run)
        self.address = ctypes.cast(self._thunk, ctypes.c_void_p).value or 0

    def _arrays(self, words: Iterator[int]) -> list[Array]:
        return [_array_at(next(words), [next(words) for _ in view.shape], view) for view in self.views]


def _array_at(address: int, shape: list[int], view: View) -> Array:
    dtype = view.buffer.dtype
    raw = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(raw))
