"""A kernel of one long row would run on one block. As a kernel for each sweep and each sum, it runs on all."""

from collections.abc import Iterator, Sequence

from graphc.program.program import Item, RowKernel
from graphc.program.split_reductions import as_column_reduction
from graphc.program.sweeps import Sweep
from graphc_kernels.cuda.rows import with_locals_within

_LONG = 16384


def split(items: Sequence[Item]) -> list[Item]:
    """Not for the body of a loop, where a sweep may write what it reads."""
    return [part for item in items for part in (_parts(item) if isinstance(item, RowKernel) else [item])]


def _is_long(sweep: Sweep) -> bool:
    return not isinstance(sweep.width, int) or sweep.width > _LONG


def _parts(kernel: RowKernel) -> Iterator[Item]:
    if kernel.rows or not any(map(_is_long, kernel.sweeps)):
        yield kernel
        return
    for sweep in with_locals_within(kernel, 0).sweeps:
        sums = [store for store in sweep.stores if store.combine and _is_long(sweep)]
        rest = [store for store in sweep.stores if store not in sums]
        yield RowKernel((), [Sweep(sweep.width, sweep.ops, rest)], kernel.sources)
        yield from (as_column_reduction(kernel, sweep, store) for store in sums)
