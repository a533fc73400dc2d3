"""Data-parallel training, in real MPI processes. Most checks are in mpi_cases.py, where every rank runs them."""

import functools
import random
import subprocess
import sys

import mpi_jobs
import pytest
import step_graphs

from graphc.parallel.asynchronous import Leases


@functools.cache
def shared_job(ranks):
    return mpi_jobs.run(ranks, "mpi_cases.py")


@pytest.mark.parametrize(("ranks", "name"), [(n, name) for n in (1, 2, 3) for name in mpi_jobs.case_names(n)])
def test_case(ranks, name):
    if f"passed {name}\n" not in shared_job(ranks)[1]:  # an earlier case may have ended that job
        assert f"passed {name}\n" in mpi_jobs.succeed(ranks, "mpi_cases.py", name)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_job_ends_cleanly(ranks):
    status, output = shared_job(ranks)
    assert status == 0 and all(line.startswith("passed") for line in output.splitlines()), output


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_one_process_s_results_or_refuse(ranks):
    output = mpi_jobs.succeed(ranks, "-W", "error", "mpi_exact.py")
    assert output.split()[1::2] == [*step_graphs.EXACT, *step_graphs.MIXING]


@pytest.mark.parametrize(
    ("mode", "how", "culprit", "cause"),
    [
        ("sync", "early", 1, "the data is not on this machine"),
        ("sync", "raise", 1, "a fault of the script's own"),
        ("sync", "kill", 1, "signal 9"),
        ("sync", "leave", 1, "rank 1 is at the end of its program"),
        ("async", "raise", 2, "a fault of the script's own"),
        ("async", "leave", 0, "the server, rank 0, stopped"),
        ("async", "leave", 2, "rank 2 stopped"),
        ("async", "break", 2, "rank 2 stopped"),
    ],
)
def test_one_failing_rank_ends_the_job_with_the_cause(mode, how, culprit, cause):
    status, output = mpi_jobs.run(2 if mode == "sync" else 3, "mpi_failures.py", mode, how, culprit)
    assert status != 0 and cause in output, output


@pytest.mark.parametrize("limit", [0, 1, 3, 8])
def test_no_order_of_arrival_passes_the_staleness_limit_or_blocks(limit):
    rng, leases, fetched, version, ages = random.Random(0), Leases(limit), {}, 0, set()
    for _ in range(3000):
        idle = [worker for worker in range(5) if worker not in fetched and leases.can_lend()]
        worker = rng.choice(idle + leases.due())
        if worker in fetched:
            ages.add(version - fetched.pop(worker))
            leases.settle(worker)
            version += 1
        else:
            fetched[worker] = version
            leases.lend(worker)
    assert max(ages) == limit


def test_mpi_is_loaded_only_when_used_and_its_absence_is_explained():
    code = """
import sys, graphc as gx
assert "graphc.parallel" not in sys.modules and gx.parallel.compile and "mpi4py" not in sys.modules
sys.modules["mpi4py"] = None
gx.parallel.rank()
"""
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "GraphcError: parallel training needs graphc's `mpi` extra" in errors
