"""Launchers that do not belong to the MPI library, and jobs under Open MPI."""

import mpi_jobs
import pytest
from mpi_jobs import MPICH, OPEN_MPI, Mpi, needs_open_mpi

import graphc as gx
from graphc.parallel.world import require_launcher_match

SRUN = {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
WHO = "-c", "import graphc as gx; print(f'I am {gx.parallel.rank()} of {gx.parallel.size()}')"


@pytest.mark.parametrize(
    ("size", "environment", "claim"),
    [
        (1, {"OMPI_COMM_WORLD_SIZE": "4", "PMIX_RANK": "0"}, "OMPI_COMM_WORLD_SIZE=4"),
        (1, {"PMI_SIZE": "2"}, "PMI_SIZE=2"),
        (2, {"PMI_SIZE": "4"}, "PMI_SIZE=4"),
        (1, {"MV2_COMM_WORLD_SIZE": "8"}, "MV2_COMM_WORLD_SIZE=8"),
        (1, {"PMIX_RANK": "1"}, "PMIX_RANK=1"),
        (1, SRUN, "SLURM_STEP_NUM_TASKS=4"),
        (1, SRUN | {"PMIX_RANK": "0"}, "SLURM_STEP_NUM_TASKS=4"),
        (1, SRUN | {"SLURM_PTY_PORT": "40000", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}, "PMI_SIZE=4"),
        (1, {"PMI_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "4"}, "OMPI_COMM_WORLD_SIZE=4"),
    ],
)
def test_a_launcher_whose_count_disagrees_is_refused(size, environment, claim):
    with pytest.raises(gx.GraphcError, match=rf"says {claim}, but the MPI library \(MPICH\) sees {size} process"):
        require_launcher_match(size, "MPICH", environment)


@pytest.mark.parametrize(
    ("size", "environment"),
    [
        (1, {}),
        (1, {"PMI_SIZE": ""}),
        (4, SRUN | {"PMIX_RANK": "3"}),
        (1, {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}),  # plain python in a batch script
        (1, SRUN | {"SLURM_STEP_ID": "4294967290"}),  # in the shell of salloc
        (1, SRUN | {"SLURM_PTY_PORT": "40000", "PMI_SIZE": "4"}),  # in that of srun --pty
        (1, SRUN | {"SLURM_STEP_NUM_TASKS": "1"}),
        (8, SRUN | {"OMPI_COMM_WORLD_SIZE": "8", "PMI_SIZE": "4"}),  # mpiexec starts its daemons with srun
        (1, SRUN | {"PMI_SIZE": "1"}),
    ],
)
def test_a_launcher_that_agrees_or_started_nothing_is_not(size, environment):
    require_launcher_match(size, "MPICH", environment)


@needs_open_mpi
@pytest.mark.parametrize(
    ("mpi", "cause"),
    [
        (Mpi(MPICH.launcher, OPEN_MPI.library), "says PMI_SIZE=2, but the MPI library (Open MPI) sees 1 process"),
        (Mpi(OPEN_MPI.launcher, MPICH.library), "PMI"),  # MPICH itself refuses to start
    ],
)
def test_no_process_of_a_foreign_launcher_takes_itself_for_the_job(mpi, cause):
    status, output = mpi_jobs.run(2, *WHO, mpi=mpi)
    assert status and cause in output and "I am 0" not in output, output


@needs_open_mpi
def test_open_mpi_gives_one_process_s_results():
    names = "ignored_labels", "metrics", "batch_norm", "recurrent", "contrastive"
    assert mpi_jobs.succeed(3, "mpi_exact.py", *names, mpi=OPEN_MPI).count("passed") == len(names)


@needs_open_mpi
def test_open_mpi_runs_every_mode():
    wanted = "error_between", "bfloat16", "top_k", "every_shard_once", "break_off", "divide_the_cores"
    names = [name for name in mpi_jobs.case_names(3) if any(part in name for part in wanted)]
    assert mpi_jobs.succeed(3, "mpi_cases.py", *names, mpi=OPEN_MPI).count("passed") == len(wanted)


@needs_open_mpi
@pytest.mark.parametrize(("how", "cause"), [("early", "the data is not on"), ("leave", "at the end of its program")])
def test_open_mpi_ends_a_job_with_the_cause(how, cause):
    status, output = mpi_jobs.run(2, "mpi_failures.py", "sync", how, 1, mpi=OPEN_MPI)
    assert status and cause in output, output
