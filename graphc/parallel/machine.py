"""How the ranks on one machine divide its cores and its GPUs."""

import functools
import os
from typing import NamedTuple

from graphc.parallel import cuda_devices
from graphc.parallel.world import world
from graphc.runtime import cores


class Placement(NamedTuple):
    local_rank: int
    threads: int


@functools.cache
def placement() -> Placement:
    from mpi4py import MPI

    world().barrier("the division of the cores")
    local = world().comm.Split_type(MPI.COMM_TYPE_SHARED)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    sharing = sum(not own.isdisjoint(other) for other in local.allgather(own))  # ranks whose affinity overlaps ours
    return Placement(local.rank, max(1, cores.count() // sharing))


def claim(backend: str, threads: int) -> None:
    """Keep NumPy's BLAS to this rank's threads, and make its own CUDA device the current one."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(threads)
    if backend == "cupy":
        cuda_devices.take(placement().local_rank)
