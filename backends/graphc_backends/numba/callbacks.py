"""Host calls as the scheduler sees them: Python objects, or adapters for Numba functions."""

import ctypes
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphc.graph.dtypes import Array
from graphc.program.arguments import Address, Argument
from graphc.program.memory import View
from graphc.program.program import HostCall
from graphc_backends.numba import opcodes


class Callback:
    """What a plan needs for one host call: an opcode, the address of a function, and that function's arguments."""

    def __init__(self, call: HostCall) -> None:
        self.arguments: list[Argument] = [
            each for view in (*call.inputs, *call.outputs) for each in (Address.of(view), *view.shape)
        ]
        if call.function.is_jitted and (adapter := _adapter_for(call)):
            self._python = functools.partial(_finish, call, len(self.arguments))
            self.opcode, self.address = opcodes.CALL_BACK, adapter
            self.arguments.append(id(self._python))
        else:
            self._python = functools.partial(_call_python, call, len(self.arguments))
            self.opcode, self.address = opcodes.CALL_PYTHON, id(self._python)


def _adapter_for(call: HostCall) -> int | None:
    from graphc_backends.numba import jitted  # importing Numba takes longer than a warm compile

    return jitted.adapter_for(call)


def _call_python(call: HostCall, count: int, arguments: Array) -> None:
    inputs, outputs = _arrays(call, arguments[:count].tolist())
    _store(outputs, call.function([y.shape for y in outputs], *(x.copy() for x in inputs)))


def _finish(call: HostCall, count: int, address: int, returned: Any, exception: BaseException | None) -> None:
    """Take over from an adapter: raise the function's exception, or check and store what it has returned."""
    if exception is not None:
        call.function.annotate(exception)
        raise exception
    _, outputs = _arrays(call, (ctypes.c_int64 * count).from_address(address))
    _store(outputs, call.function.checked(returned, [y.shape for y in outputs]))


def _store(outputs: Sequence[Array], results: Sequence[Array]) -> None:
    for output, result in zip(outputs, results):
        output[...] = result


def _arrays(call: HostCall, arguments: Iterable[int]) -> tuple[list[Array], list[Array]]:
    """The inputs and the outputs, where they lie."""
    rest = iter(arguments)
    arrays = [_array_at(next(rest), [next(rest) for _ in x.shape], x) for x in (*call.inputs, *call.outputs)]
    return arrays[: len(call.inputs)], arrays[len(call.inputs) :]


def _array_at(address: int, shape: list[int], view: View) -> Array:
    dtype = view.buffer.dtype
    raw = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(raw))
