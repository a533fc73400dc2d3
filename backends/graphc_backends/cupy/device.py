"""All that the executor asks of a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import RLock
from typing import Any, NamedTuple, Protocol, TypeAlias

from graphc.graph.dtypes import Array, DType
from graphc_kernels.cuda.target import Target


class Memory(NamedTuple):
    """Lasts as long as `owner`."""

    address: int
    size: int
    owner: object


class Launch(NamedTuple):
    """`arguments` go to the kernel as one struct. All blocks of a `cooperative` launch are resident at once."""

    kernel: Any
    blocks: int
    shared_bytes: int
    arguments: Array
    cooperative: bool = False


class Operand(NamedTuple):
    """A column-major matrix, as cuBLAS takes it. `leading` and `batch_stride` count elements."""

    address: int
    transposed: bool
    leading: int
    batch_stride: int


class Gemm(NamedTuple):
    """c (m x n) = a (m x k) times b (k x n), `batch` times. No size is 0."""

    m: int
    n: int
    k: int
    batch: int
    a: Operand
    b: Operand
    c: Operand
    dtype: DType
    precision: str


class Clear(NamedTuple):
    address: int
    size: int


Command: TypeAlias = Launch | Gemm | Clear


class Device(Protocol):
    """Everything happens in the order in which it is asked for. Only `download` and `wait` wait for it.

    Each method holds `lock`, so threads take turns, and none adds to a graph that another is capturing.
    """

    lock: RLock
    name: str
    target: Target
    fingerprint: str  # of the card, its driver and the compiler

    def load(self, text: str, shared_bytes: dict[str, int]) -> dict[str, Any]:
        """Compile a module, and give its kernels by name. `shared_bytes` says what each will be launched with."""

    def resident_blocks(self, kernel: Any, shared_bytes: int) -> int:
        """How many blocks of a kernel the whole device can hold at once."""

    def allocate(self, size: int) -> Memory:
        """Raises a GraphcError if there is too little."""

    def staging(self, size: int) -> Array:
        """Bytes on the host that are quick to copy to and from."""

    def upload(self, address: int, array: Array) -> None:
        """The array is contiguous. Part of a staging area must not change until the device has been waited for."""

    def download(self, array: Array, address: int) -> None: ...

    def wait(self) -> None: ...

    def run(self, command: Command) -> None: ...

    def capture(self, commands: Sequence[Command]) -> Callable[[], None]:
        """A function that runs the commands as one graph. It keeps no memory alive."""

    def adopt(self, value: Any) -> Any:
        """An array that is on a GPU, by DLPack, as one of this device's own."""

    def copy_in(self, address: int, array: Any) -> None:
        """From one of the device's own arrays, with any strides."""

    def copy_out(self, address: int, shape: tuple[int, ...], dtype: DType) -> Any:
        """To a new array on the device."""
