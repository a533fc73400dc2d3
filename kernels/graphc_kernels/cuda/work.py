"""A kernel of the Program as work that a block can do any range of."""

from typing import Protocol

from graphc.graph.sizes import Dim
from graphc.program.program import ColumnKernel, RowKernel
from graphc_kernels.cuda.writer import Writer


class Work(Protocol):
    """Each row of the kernel is an equal run of `units`. It takes `grain` of them to keep a block busy."""

    @property
    def kernel(self) -> RowKernel | ColumnKernel: ...

    units: Dim
    grain: int
    scratch_bytes: int

    def write(self, w: Writer) -> None:
        """Code for all threads of a block, which does the units from `first` to `last`.

        No block gets more than `share` units, and `scratch` points to shared memory.
        """
