"""Running a job on this machine."""

import os
import shutil
import subprocess
import sys

from graphc.errors import GraphcError


def mpiexec(ranks: int, module: str, *arguments: object) -> str:
    """What `python -m module` printed, with one thread for each rank."""
    launcher = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    if launcher is None:
        raise GraphcError("there is no mpiexec: `pip install mpich` brings one")
    command = [launcher, "-n", str(ranks), sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    job = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment)
    if job.returncode:
        raise GraphcError(f"{' '.join(command)} failed:\n{job.stdout}{job.stderr}")
    return job.stdout
