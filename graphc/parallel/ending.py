"""Ending the whole job when one rank fails. Left alone, the others would wait for it for ever."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_GRACE_SECONDS = 0.5


def let_output_arrive() -> None:
    """The launcher drops what it has not yet passed on, and another rank may be about to print the cause."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    time.sleep(_GRACE_SECONDS)


def after_uncaught_exception(end: Callable[[], None]) -> None:
    show = sys.excepthook

    def hook(*details: Any) -> None:
        try:
            show(*details)
        finally:
            end()

    sys.excepthook = hook


def watch_start() -> None:
    """MPICH's mpiexec overlooks a rank that exits before it has started MPI, but not one that a signal ends."""

    def end() -> None:
        if "mpi4py.MPI" not in sys.modules:
            let_output_arrive()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    if "PMI_RANK" in os.environ:
        after_uncaught_exception(end)
