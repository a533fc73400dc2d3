"""A real GPU, through CuPy."""

import functools
import gc
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from graphc.errors import GraphcError
from graphc.graph.dtypes import Array, DType
from graphc.runtime import memory
from graphc_backends.cupy import cublas, nvrtc
from graphc_backends.cupy.device import Command, Gemm, Launch, Memory
from graphc_kernels.cuda.target import THREADS, Target

P = ParamSpec("P")
R = TypeVar("R")

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def _on_device(method: Callable[Concatenate["CudaDevice", P], R]) -> Callable[Concatenate["CudaDevice", P], R]:
    """Each thread has a current device of its own, and a forked child has none."""

    @functools.wraps(method)
    def wrapped(self: "CudaDevice", /, *args: P.args, **kwargs: P.kwargs) -> R:
        if os.getpid() != self.process:
            raise GraphcError("CUDA cannot be used in a forked child: start processes with the 'spawn' method")
        try:
            with self.lock, self.device:
                return method(self, *args, **kwargs)
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            raise GraphcError(f"the GPU ({self.name}) reported {error}") from error

    return wrapped


class CudaDevice:
    def __init__(self, number: int) -> None:
        """`number` is that of the current device."""
        self.device, self.process = cupy.cuda.Device(number), os.getpid()
        self.lock = threading.RLock()
        self.name: str = runtime.getDeviceProperties(self.device.id)["name"].decode()
        facts = self.device.attributes
        self.target = Target(
            int(self.device.compute_capability),
            facts["MultiProcessorCount"],
            facts["MaxSharedMemoryPerBlockOptin"],
            bool(facts["CooperativeLaunch"]),
        )
        self.fingerprint = f"{self.name} {self.target} driver {runtime.driverGetVersion()} NVRTC {nvrtc.version()}"
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.cublas = cublas.Cublas(self.stream.ptr, self.allocate(cublas.WORKSPACE_BYTES))

    @_on_device
    def load(self, text: str, shared_bytes: dict[str, int]) -> dict[str, Any]:
        module = cupy.cuda.Module()  # not RawModule, which would add options of its own to the compilation
        module.load(nvrtc.cached_image(text, self.target.architecture))
        kernels = {name: module.get_function(name) for name in shared_bytes}
        for name, size in shared_bytes.items():
            driver.funcSetAttribute(kernels[name].ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size)
        return kernels

    @_on_device
    def resident_blocks(self, kernel: Any, shared_bytes: int) -> int:
        each: int = driver.occupancyMaxActiveBlocksPerMultiprocessor(kernel.ptr, THREADS, shared_bytes)
        return each * self.target.processors

    @_on_device
    def allocate(self, size: int) -> Memory:
        """Not from CuPy's pool, so an arena that has been outgrown goes back to the driver."""
        if size > runtime.memGetInfo()[0]:
            cupy.get_default_memory_pool().free_all_blocks()
        free = runtime.memGetInfo()[0]
        try:
            block = cupy.cuda.Memory(max(size, 1)) if size <= free else None
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            block = None
        if block is None:
            raise memory.too_large(size, f"the GPU ({self.name}) has {free / 2**30:,.1f} GiB free")
        return Memory(block.ptr, size, block)

    @_on_device
    def staging(self, size: int) -> Array:
        """Not from CuPy's pool either."""
        return np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0), np.uint8, size)

    @_on_device
    def upload(self, address: int, array: Array) -> None:
        runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, self.stream.ptr)

    @_on_device
    def download(self, array: Array, address: int) -> None:
        runtime.memcpyAsync(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr)
        self.stream.synchronize()

    @_on_device
    def wait(self) -> None:
        self.stream.synchronize()

    @_on_device
    def run(self, command: Command) -> None:
        if isinstance(command, Launch):
            struct = command.arguments.view(np.dtype((np.void, command.arguments.nbytes)))  # one element goes by value
            kernel, blocks, shared_bytes, _, cooperative = command
            kernel((blocks,), (THREADS,), (struct,), shared_bytes, self.stream, cooperative)
        elif isinstance(command, Gemm):
            self.cublas.gemm(command)
        else:
            runtime.memsetAsync(command.address, 0, command.size, self.stream.ptr)

    @_on_device
    def capture(self, commands: Sequence[Command]) -> Callable[[], None]:
        # cuBLAS loads its kernels on first use. Products write only values that the graph will write again.
        for gemm in {each[:4] + each[7:]: each for each in commands if isinstance(each, Gemm)}.values():
            self.run(gemm)
        self.stream.synchronize()
        collecting = gc.isenabled()
        gc.disable()  # freeing memory or a module would spoil the capture
        self.stream.begin_capture()
        try:
            for command in commands:
                self.run(command)
        finally:
            if collecting:
                gc.enable()
            graph = self.stream.end_capture()
        return functools.partial(self._replay, graph)

    @_on_device
    def _replay(self, graph: Any) -> None:
        graph.launch(self.stream)

    @_on_device
    def adopt(self, value: Any) -> Any:
        return value if isinstance(value, cupy.ndarray) else cupy.from_dlpack(value)

    @_on_device
    def copy_in(self, address: int, array: Any) -> None:
        if array.device.id != self.device.id:
            raise GraphcError(f"an input is on GPU {array.device.id}, but its function is on GPU {self.device.id}")
        dense = cupy.ascontiguousarray(array)
        self._copy(address, dense.data.ptr, dense.nbytes)
        if dense is not array:
            self.stream.synchronize()  # before the pool hands its memory to another stream

    @_on_device
    def copy_out(self, address: int, shape: tuple[int, ...], dtype: DType) -> Any:
        try:
            array = cupy.empty(shape, dtype)
        except cupy.cuda.memory.OutOfMemoryError:
            raise memory.too_large(int(np.prod(shape)) * dtype.itemsize, "the GPU has no room for a result") from None
        self._copy(array.data.ptr, address, array.nbytes)
        return array

    def _copy(self, to: int, source: int, size: int) -> None:
        """After whatever the caller has queued on the current stream."""
        if size:
            self.stream.wait_event(cupy.cuda.get_current_stream().record())
            runtime.memcpyAsync(to, source, size, runtime.memcpyDeviceToDevice, self.stream.ptr)


_cuda_device = functools.cache(CudaDevice)


def current_device() -> CudaDevice:
    runtime.getDeviceCount()  # raises without a driver or a card
    return _cuda_device(runtime.getDevice())
