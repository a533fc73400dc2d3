"""What the launcher that started this process says about the job."""

import os
from collections.abc import Mapping

from graphc.errors import GraphcError

# Those of Open MPI, of MVAPICH, and of MPICH's Hydra, Intel MPI and Slurm's PMI-2.
_COUNTS = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")
# Slurm numbers its own steps from here on: a batch script's, and the shell of `salloc`.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def require_match(size: int, library: str, environment: Mapping[str, str] = os.environ) -> None:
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
