"""Starting real MPI jobs on this machine."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
HUNG_SECONDS = 240


def case_names(ranks):
    """Read from the text, because importing the cases would start MPI in this process. The emulator needs g++."""
    found = re.findall(r"^def (on_((?:\d_)+)\w+)", Path(__file__).with_name("mpi_cases.py").read_text(), re.M)
    return [name for name, counts in found if str(ranks) in counts and ("card" not in name or shutil.which("g++"))]


@contextmanager
def started(ranks, *arguments):
    assert MPIEXEC, "the tests need mpiexec, which the `test` extra installs"
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, **options) as job:
        try:
            yield job
        finally:
            job.terminate()


def run(ranks, *arguments):
    """The exit status and all that the ranks printed. A job that hangs raises."""
    with started(ranks, *arguments) as job:
        output = job.communicate(timeout=HUNG_SECONDS)[0]
    return job.returncode, output


def succeed(ranks, *arguments):
    status, output = run(ranks, *arguments)
    assert status == 0, output
    return output
