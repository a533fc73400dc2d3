"""Aborting the whole job when one rank fails. Left alone, the others would wait for it for ever."""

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


class _Hook:
    def __init__(self, end: Callable[[], None]) -> None:
        earlier = sys.excepthook
        self.show: Callable[..., Any] = earlier.show if isinstance(earlier, _Hook) else earlier
        self.end = end

    def __call__(self, *details: Any) -> None:
        try:
            self.show(*details)
        finally:
            self.end()


def after_uncaught_exception(end: Callable[[], None]) -> None:
    """Call `end` once the traceback is shown, in place of any earlier such function."""
    sys.excepthook = _Hook(end)


def watch_start() -> None:
    """Make a rank that fails before MPI starts die by a signal, since MPICH's mpiexec overlooks a plain exit."""

    def end() -> None:
        let_output_arrive()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    if "PMI_RANK" in os.environ:
        after_uncaught_exception(end)
