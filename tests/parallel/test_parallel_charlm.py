"""`mpiexec -n 2 graphc charlm train --parallel ...`"""

import os
import re
import signal
import time
from pathlib import Path

import mpi_jobs
import numpy as np
import pytest
import safetensors.numpy

import charlm_helpers as tiny
from graphc.charlm.run import Checkpoint

SETTINGS = tiny.TINY | {"batch": 3}  # so that two ranks' shards differ


def command(out, *extra, **settings):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (SETTINGS | settings).items()]
    file = tiny.write(out.with_suffix(".txt"))
    return ["-m", "graphc", "charlm", "train", file, "--out", out, "--backend=numpy", *options, *extra]


def saved_step(out):
    return Checkpoint.find(out, "last").facts["step"] if (out / "last.safetensors").exists() else 0


def wait_for_training(job, out):
    while saved_step(out) < 4:
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.05)


def test_two_ranks_match_one_process_and_go_on_from_its_checkpoint(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    tiny.train(one, steps=35, **SETTINGS)
    tiny.train(two, steps=5, **SETTINGS)
    output = mpi_jobs.succeed(2, *command(two, "--resume", parallel="sync", steps=35))
    assert output.count("characters to train on") == output.count("best validation loss") == 1
    np.testing.assert_allclose(tiny.history(two), tiny.history(one), 1e-3)
    expected, found = (safetensors.numpy.load_file(out / "last.safetensors") for out in (one, two))
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 1e-3, 1e-3, err_msg=name)


@pytest.mark.skipif(not Path("/proc/self/task", str(os.getpid()), "children").exists(), reason="finds ranks in /proc")
def test_a_killed_rank_ends_the_job_which_resumes_as_if_unbroken(tmp_path):
    def children(pid):
        return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    broken, whole, settings = tmp_path / "broken", tmp_path / "whole", {"parallel": "sync", "dropout": 0.2}
    with mpi_jobs.started(2, *command(broken, steps=10**9, checkpoint_every=2, **settings)) as job:
        wait_for_training(job, broken)
        os.kill(children(children(job.pid)[0])[-1], signal.SIGKILL)
        assert "signal 9" in job.communicate(timeout=mpi_jobs.HUNG_SECONDS)[0] and job.returncode
    total = saved_step(broken) + 5
    mpi_jobs.succeed(2, *command(broken, "--resume", steps=total, **settings))
    mpi_jobs.succeed(2, *command(whole, steps=total, **settings))
    assert tiny.bits(broken) == tiny.bits(whole) and tiny.history(broken) == tiny.history(whole)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {"parallel": "sync", "exchange_every": 3, "compress": "top-k"}), (3, {"parallel": "async", "staleness": 2})],
)
def test_ctrl_c_saves_and_the_run_goes_on_to_learn(tmp_path, ranks, settings):
    out = tmp_path / "run"
    with mpi_jobs.started(ranks, *command(out, steps=10**9, checkpoint_every=4, **settings)) as job:
        wait_for_training(job, out)
        job.send_signal(signal.SIGINT)
        output = job.communicate(timeout=mpi_jobs.HUNG_SECONDS)[0]
    assert re.findall(r"interrupted and saved at step (\d+)", output) == [str(saved_step(out))], output
    total = saved_step(out) + 150
    mpi_jobs.succeed(ranks, *command(out, "--resume", steps=total, **settings))
    rows = tiny.rows(out)
    assert [row["step"] for row in rows] == list(range(1, total + 1))
    assert rows[-1]["val_loss"] < rows[0]["train_loss"] / 3 and rows[-1]["bytes_sent"] > 0


def test_a_failure_that_only_rank_0_meets_ends_the_job(tmp_path):
    (tmp_path / "run" / "metrics.jsonl").mkdir(parents=True)
    status, output = mpi_jobs.run(2, *command(tmp_path / "run", parallel="sync"))
    assert status and "metrics.jsonl: Is a directory" in output and "Traceback" not in output, output


@pytest.mark.parametrize(
    ("ranks", "settings", "cause"),
    [
        (1, {"compress": "top-k"}, "need --parallel"),
        (1, {"parallel": "async"}, "needs a server and a worker"),
        (2, {"parallel": "sync", "batch": 1}, "cannot be divided among 2 ranks"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, ranks, settings, cause):
    status, output = mpi_jobs.run(ranks, *command(tmp_path / "run", **settings))
    assert status and cause in output and not (tmp_path / "run").exists(), output
