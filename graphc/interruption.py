"""Handling Ctrl-C, a scheduler's SIGTERM and a hang-up, where there is something to save or to clean up."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def handled(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Inside, every signal that asks the process to stop goes to `handler`. Only the main thread can take them."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def deferred() -> Iterator[list[int]]:
    """The signals only join the list. So do repeats, since launchers such as `timeout` send each twice."""
    received: list[int] = []
    with handled(lambda number, _: received.append(number)):
        yield received
