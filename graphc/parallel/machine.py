"""How the ranks on one machine divide its cores and its cards."""

import functools
import os
from typing import NamedTuple

from graphc.parallel import cuda_devices
from graphc.parallel.world import world
from graphc.runtime import cores


class Seat(NamedTuple):
    local_rank: int
    threads: int


@functools.cache
def seat() -> Seat:
    from mpi4py import MPI

    world().meet("the division of the cores")
    local = world().comm.Split_type(MPI.COMM_TYPE_SHARED)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    rivals = sum(not own.isdisjoint(other) for other in local.allgather(own))  # a launcher may have bound them apart
    return Seat(local.rank, max(1, cores.count() // rivals))


def claim(backend: str, threads: int) -> None:
    """Keep NumPy's BLAS to this rank's threads, and make its own card the current one."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(threads)
    if backend == "cupy":
        cuda_devices.take(seat().local_rank)
