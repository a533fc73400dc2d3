"""Engines for the harness's tests. They are imported by its worker processes."""

import os
from pathlib import Path

import numpy as np

from graphc.cli.bench.worker import Job


def descent(rate=0.1, megabytes=0, log=None, name="", period=1):
    """Gradient descent on x², which notes in `log` each start and each step."""

    def note(text):
        if log:
            with open(log, "a") as file:
                print(name, text, file=file)

    def build():
        entry = Path(os.environ["GRAPHC_CACHE_DIR"], "entry")
        note(f"start {'warm' if entry.exists() else 'cold'} {os.getpid()}")
        entry.touch()
        np.ones(megabytes * 10**6, np.uint8)
        print("chatter that must not reach the harness")
        x = 1.0

        def step(index):
            nonlocal x
            note(f"step {index}")
            loss, x = x * x, x - rate * 2 * x
            return loss

        return step

    return Job(build, period)


def cores():
    return Job(lambda: lambda index: len(os.sched_getaffinity(0)))


def dying():
    return Job(lambda: os._exit(3))


def raising():
    return Job(lambda: 1 / 0)
