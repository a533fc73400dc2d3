"""Data-parallel training on MPI. mpi4py is imported, and MPI started, at the first use."""

from graphc.parallel import abort
from graphc.parallel.api import compile, rank, share, size, threads
from graphc.parallel.function import ParallelFunction
from graphc.parallel.options import Exchange

__all__ = ["Exchange", "ParallelFunction", "compile", "rank", "share", "size", "threads"]

abort.watch_start()
