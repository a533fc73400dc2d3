"""The executor's Device, on the host."""

import bisect
import ctypes
import math
import threading
import weakref
from collections import Counter
from typing import NamedTuple

import numpy as np

from emulator import compiler
from graphc.runtime import memory
from graphc_backends.cupy.device import Gemm, Launch, Memory
from graphc_kernels.cuda.target import THREADS, Target

H100 = Target(90, 132, 227 * 1024)
SMALL = Target(90, 8, 64 * 1024)  # small problems already give its blocks several rows, and its loops teams

_MARGIN = 256
_POISON = 255  # NaN, or -1
_FAULTS = {1: "threads waited at a barrier that others never reached", 2: "a block wrote past its shared memory"}


class DeviceArray(np.ndarray):
    """Stands for a CuPy array."""

    def __dlpack_device__(self):
        return 2, 0


class Kernel(NamedTuple):
    address: int
    argument_bytes: int
    shared_bytes: int


def rounded(x, precision):
    """To the nearest number with the precision's digits."""
    dropped = {"tf32": 13, "bfloat16": 16}.get(precision)
    if dropped is None or x.dtype != np.float32:
        return x
    bits = (np.array(x).view(np.uint32) + np.uint32(1 << dropped - 1)) >> dropped << dropped
    return np.where(np.isfinite(x), bits.view(np.float32), x)


def _in_turn(method):
    def locked(self, *arguments):
        with self.lock:
            return method(self, *arguments)

    return locked


class Emulator:
    """`edit` changes each module's text before it is compiled. `counts` tallies what the device was asked to do."""

    name = "emulator"
    lock = threading.RLock()  # all emulators share one runtime

    def __init__(self, target=SMALL, capacity=4 << 30, edit=lambda text: text):
        self.target, self.capacity, self.edit = target, capacity, edit
        self.fingerprint = f"emulator {target}"
        self.counts = Counter()
        self.starts, self.blocks = [], weakref.WeakValueDictionary()
        self.backwards = False

    def load(self, text, shared_bytes):
        assert max(shared_bytes.values(), default=0) <= self.target.shared_bytes
        library = compiler.module(self.edit(text)) if shared_bytes else None
        return {
            name: Kernel(
                ctypes.cast(getattr(library, name), ctypes.c_void_p).value,
                ctypes.c_int.in_dll(library, f"{name}_bytes").value,
                size,
            )
            for name, size in shared_bytes.items()
        }

    def resident_blocks(self, kernel, shared_bytes):
        return self.target.processors

    @_in_turn
    def allocate(self, size):
        free = self.capacity - sum(block.size for block in self.blocks.values())
        if size > free:
            raise memory.too_large(size, f"the GPU ({self.name}) has {free / 2**30:,.1f} GiB free")
        block = np.full(size + 2 * _MARGIN, _POISON, np.uint8)
        address = block.ctypes.data + _MARGIN
        self.blocks[address] = block
        self.starts = sorted(self.blocks)
        return Memory(address, size, block)

    @_in_turn
    def _bytes(self, address, size):
        """Memory that must lie in one live allocation, whose margins must be untouched."""
        places = (self.starts[i] for i in range(bisect.bisect(self.starts, address) - 1, -1, -1))
        start = next(place for place in places if place in self.blocks)
        block = self.blocks[start]
        assert address + size <= start + block.size - 2 * _MARGIN, "outside any allocation"
        assert block[:_MARGIN].min() == block[-_MARGIN:].min() == _POISON, "a kernel wrote outside an allocation"
        return block[_MARGIN + address - start :][:size]

    def _array(self, address, shape, dtype):
        return self._bytes(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def staging(self, size):
        return np.full(size, _POISON, np.uint8)

    def upload(self, address, array):
        assert array.flags.c_contiguous
        self.counts["uploaded"] += array.nbytes
        self._array(address, array.shape, array.dtype)[...] = array

    def download(self, array, address):
        assert array.flags.c_contiguous
        self.counts["downloaded"] += array.nbytes
        array[...] = self._array(address, array.shape, array.dtype)

    def wait(self):
        pass

    @_in_turn
    def run(self, command):
        self.counts[type(command).__name__] += 1
        if isinstance(command, Launch):
            self._launch(*command)
        elif isinstance(command, Gemm):
            self._gemm(command)
        else:
            self._bytes(command.address, command.size)[...] = 0

    def _launch(self, kernel, blocks, shared_bytes, arguments, cooperative):
        assert arguments.dtype == np.int64 and arguments.nbytes == kernel.argument_bytes <= 32764
        assert blocks > 0 and shared_bytes <= kernel.shared_bytes
        assert not cooperative or blocks <= self.resident_blocks(kernel, shared_bytes)
        self.backwards = not self.backwards
        shape = blocks, THREADS, shared_bytes, cooperative, self.backwards
        fault = compiler.runtime().launch(kernel.address, arguments.ctypes.data, *shape)
        assert not fault, _FAULTS[fault]

    def _matrices(self, gemm, operand, rows, columns):
        """With cuBLAS's own demands on the arguments."""
        height, width = (columns, rows) if operand.transposed else (rows, columns)
        assert min(height, width) > 0 and operand.leading >= height and operand.batch_stride >= 0
        shape, strides = np.array([gemm.batch, height, width]), np.array([operand.batch_stride, 1, operand.leading])
        flat = self._array(operand.address, (1 + int((shape - 1) @ strides),), gemm.dtype)
        stack = np.lib.stride_tricks.as_strided(flat, shape, strides * gemm.dtype.itemsize)
        return stack.mT if operand.transposed else stack

    def _gemm(self, gemm):
        a, b = self._matrices(gemm, gemm.a, gemm.m, gemm.k), self._matrices(gemm, gemm.b, gemm.k, gemm.n)
        c = self._matrices(gemm, gemm.c, gemm.m, gemm.n)
        assert not gemm.c.transposed and not np.shares_memory(c, a) and not np.shares_memory(c, b)
        with np.errstate(all="ignore"):
            c[...] = rounded(a, gemm.precision) @ rounded(b, gemm.precision)

    def capture(self, commands):
        """Arguments are frozen, as they are in a real graph."""
        frozen = [
            each._replace(arguments=each.arguments.copy()) if isinstance(each, Launch) else each for each in commands
        ]
        self.counts["captured"] += 1

        def replay():
            self.counts["replayed"] += 1
            for command in frozen:
                self.run(command)

        return replay

    def adopt(self, value):
        return value.view(DeviceArray)

    def copy_in(self, address, array):
        self._array(address, array.shape, array.dtype)[...] = array

    def copy_out(self, address, shape, dtype):
        return self._array(address, shape, dtype).copy().view(DeviceArray)
