"""A job that would train for ever, but for one rank: `mpiexec -n 2 python mpi_failures.py MODE HOW RANK`."""

import itertools
import os
import signal
import sys

import numpy as np

import graphc as gx

mode, how, culprit = sys.argv[1:]
if how == "early" and os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == culprit:
    raise FileNotFoundError("the data is not on this machine")

x, w = gx.input("x", ("batch", 2)), gx.param(np.ones(2))
loss = gx.mean(gx.square(x @ w))
step = gx.parallel.compile([x], loss, gx.optim.SGD(0.01).minimize(loss), backend="numpy", mode=mode)
for number in step.steps(10**12) if how == "break" else itertools.count():
    step(np.ones((4, 2)))
    if number == 3 and gx.parallel.rank() == int(culprit):
        if how == "raise":
            raise ValueError("a fault of the script's own")
        if how == "kill":
            signal.raise_signal(signal.SIGKILL)
        break
