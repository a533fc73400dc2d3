"""Starting real MPI jobs on this machine.

They use the `test` extra's MPICH. Those marked for Open MPI run if GRAPHC_OPENMPI names the prefix of an installation.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

HUNG_SECONDS = 240


class Mpi(NamedTuple):
    launcher: tuple  # the command
    library: tuple = ()  # pairs of environment variables that make mpi4py load it


MPICH = Mpi((shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])),))
_PREFIX = os.environ.get("GRAPHC_OPENMPI")
_ON_ONE_MACHINE = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_mpi_yield_when_idle": "1"}
OPEN_MPI = Mpi(
    (f"{_PREFIX}/bin/mpiexec", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    (("MPI4PY_LIBMPI", f"{_PREFIX}/lib/libmpi.so.40"), *_ON_ONE_MACHINE.items()),
)
needs_open_mpi = pytest.mark.skipif(not _PREFIX, reason="GRAPHC_OPENMPI is not set")


def case_names(ranks):
    """Read from the text, because importing the cases would start MPI in this process. The emulator needs g++."""
    found = re.findall(r"^def (on_((?:\d_)+)\w+)", Path(__file__).with_name("mpi_cases.py").read_text(), re.M)
    return [name for name, counts in found if str(ranks) in counts and ("card" not in name or shutil.which("g++"))]


@contextmanager
def started(ranks, *arguments, mpi=MPICH):
    assert mpi.launcher[0], "the tests need mpiexec, which the `test` extra installs"
    command = [*mpi.launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | dict(mpi.library) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, **options) as job:
        try:
            yield job
        finally:
            job.terminate()


def run(ranks, *arguments, mpi=MPICH):
    """The exit status and all that the ranks printed. A job that hangs raises."""
    with started(ranks, *arguments, mpi=mpi) as job:
        output = job.communicate(timeout=HUNG_SECONDS)[0]
    return job.returncode, output


def succeed(ranks, *arguments, mpi=MPICH):
    status, output = run(ranks, *arguments, mpi=mpi)
    assert status == 0, output
    return output
