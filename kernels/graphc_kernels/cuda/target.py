"""What the code generator knows about a GPU."""

from typing import NamedTuple

THREADS = 256  # in every block. With one block to a processor, each thread may have all 255 registers.
WARP = 32
RESERVED_SHARED_BYTES = 128  # at the start of shared memory, for reductions across warps


class Target(NamedTuple):
    architecture: int  # 90 for compute capability 9.0
    processors: int
    shared_bytes: int  # the most that one block can have
    cooperative: bool = True  # whether a launch can ask for all its blocks to be resident at once

    @property
    def has_tensor_cores(self) -> bool:
        """For TF32 and bfloat16."""
        return self.architecture >= 80


def power_of_two_above(count: int) -> int:
    """The least one that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def blocks_of(count: int, size: int) -> int:
    return -(-count // size)
