"""The ranks of the job: waiting for each other, and noticing when one has failed or left."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from graphc.errors import GraphcError
from graphc.graph.dtypes import Array
from graphc.parallel import abort

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")

_SPIN_SECONDS = 2e-3
_NAP_SECONDS = 1e-4
_EXIT = "the end of its program"

# Those of Open MPI, of MVAPICH, and of MPICH's Hydra, Intel MPI and Slurm's PMI-2.
_COUNTS = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")
# Slurm numbers its own steps from here on: a batch script's, and the shell of `salloc`.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class World:
    """Every collective follows a `barrier`, so that ranks which are out of step raise instead of hanging."""

    def __init__(self, comm: Intracomm) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.broken: str | None = None  # why no further exchange can work
        self._exit_notices = comm.Dup()  # says that a rank has left; between rank 0 and each other
        self._departed = False

    def wait(self, ready: Callable[[], T | None]) -> T:
        """Poll until there is a result. MPI's own waits hold a core, and Ctrl-C cannot reach them."""
        self._require_whole()
        began = time.perf_counter()
        try:
            while not (result := ready()):
                if time.perf_counter() - began < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(_NAP_SECONDS)
        except BaseException as error:
            self.broken = self.broken or f"rank {self.rank} broke off an exchange: {error!r}"
            raise
        return result

    def barrier(self, place: str, value: float = 0.0, failure: Exception | None = None) -> Array:
        """Wait until all ranks are at `place`, and return each one's value. If any brings a failure, all raise."""
        return self.compare(place, (value, 0, 0), failure)[:, 0]

    def compare(self, place: str, values: tuple[float, float, float], failure: Exception | None = None) -> Array:
        """As `barrier`, with a row of values for each rank. Rows have one length, so that any two barriers match."""
        self._require_whole()
        own = np.array([zlib.crc32(place.encode()), failure is not None, *values], np.float64)
        table = np.empty((self.size, len(own)))
        self.wait(self.comm.Iallgather(own, table).Test)
        if (table[:, :2] != (own[0], 0)).any():
            self._raise_together(place, failure)
        return table[:, 2:]

    def _raise_together(self, place: str, failure: Exception | None) -> None:
        places, causes = zip(*self.comm.allgather((place, failure and f"{type(failure).__name__}: {failure}")))
        for rank, other in enumerate(places):
            if other != place:
                self.broken = f"rank {self.rank} is at {place}, but rank {rank} is at {other}"
        if failure is not None:
            raise failure
        self._require_whole()
        raise next(GraphcError(f"rank {rank} failed with {cause}") for rank, cause in enumerate(causes) if cause)

    @contextmanager
    def together(self, place: str) -> Iterator[None]:
        """Ranks leave this block together, and all raise if one does."""
        try:
            yield
        except Exception as error:
            self.barrier(place, failure=error)
        self.barrier(place)

    def fail(self, cause: str) -> None:
        self.broken = cause
        self._require_whole()

    def _require_whole(self) -> None:
        if self.broken:
            raise GraphcError(self.broken)

    def depart(self) -> None:
        """Tell whoever may be waiting for a message from this rank that none will come."""
        if not self._departed:
            self._departed = True
            for rank in self._partners():
                self._exit_notices.Isend(b"", rank).Free()

    def has_departed(self, rank: int) -> bool:
        return self._exit_notices.Iprobe(rank)

    def _partners(self) -> range:
        return range(1, self.size) if self.rank == 0 else range(1)

    def leave(self) -> None:
        from mpi4py import MPI

        if MPI.Is_finalized():
            return
        try:
            self.depart()
            self.barrier(_EXIT)
        except (GraphcError, KeyboardInterrupt):
            self.abort()
        for rank in self._partners():
            self._exit_notices.Recv(bytearray(), rank)

    def abort(self) -> None:
        print(f"rank {self.rank} of {self.size} is ending the job", file=sys.stderr)
        abort.let_output_arrive()
        self.comm.Abort(1)


@functools.cache
def world() -> World:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise GraphcError(
            f"parallel training needs graphc's `mpi` extra and an MPI, such as `pip install mpich`: {error}"
        ) from None
    require_launcher_match(MPI.COMM_WORLD.size, MPI.get_vendor()[0])
    joined = World(MPI.COMM_WORLD.Dup())
    if joined.size > 1:
        abort.after_uncaught_exception(joined.abort)
        atexit.register(joined.leave)
    return joined


def require_launcher_match(size: int, library: str, environment: Mapping[str, str] = os.environ) -> None:
    """Raise unless the launcher started `size` processes. A foreign one leaves each alone, as rank 0 of 1."""
    if (claim := _contradiction(size, environment)) is not None:
        raise GraphcError(
            f"the launcher says {claim}={environment[claim]}, but the MPI library ({library}) sees {size} "
            f"process{'es' * (size > 1)}, so they do not belong together. Use that library's own mpiexec, or srun with "
            "the --mpi it was built for, or point MPI4PY_LIBMPI at the launcher's library. To run each process by "
            f"itself on purpose, unset {claim}"
        )


def _contradiction(size: int, environment: Mapping[str, str]) -> str | None:
    """The variable that does not fit `size`, if there is one."""
    numbers = {name: int(value) for name, value in environment.items() if value.isdecimal()}
    if "SLURM_PTY_PORT" in environment:  # the shell of `srun --pty`, whose other tasks do not run this script
        numbers.pop("SLURM_STEP_NUM_TASKS", None)
        if "MPI_LOCALNRANKS" not in environment:  # unless Hydra has set it since, this too is srun's
            numbers.pop("PMI_SIZE", None)
    if counts := {numbers[name]: name for name in _COUNTS if name in numbers}:
        # One launcher may have started another, so any count that fits will do, unless it leaves this process alone.
        return None if size in counts and (size > 1 or max(counts) == 1) else counts[max(counts)]
    if numbers.get("PMIX_RANK", 0) >= size:  # PMIx tells a process only its rank
        return "PMIX_RANK"
    by_srun = numbers.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP) < _FIRST_SPECIAL_STEP
    if by_srun and size == 1 and numbers.get("SLURM_STEP_NUM_TASKS", 1) > 1:
        return "SLURM_STEP_NUM_TASKS"
    return None
