"""`python -m benchmarks.calls`: calls from several threads, pickling, Ctrl-C, and memory coming back."""

import copy
import multiprocessing
import pickle
import resource
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import graphc as gx
from graphc.cli.bench import table

Row = tuple[str, str]

_WIDTH = 128
_DATA = np.ones((50, 32, _WIDTH), np.float32)
_ENDLESS = 10**15  # steps


def _seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _lstm(training: bool, threads: int | None = None) -> gx.Function:
    xs, cell = gx.input("xs", ("time", "batch", _WIDTH)), gx.nn.LSTMCell(_WIDTH, _WIDTH)
    loss = gx.square(gx.scan(cell, cell.initial(xs.shape[1]), xs)[1] - xs).mean()
    return gx.compile([xs], loss, gx.optim.Adam().minimize(loss) if training else None, threads=threads)


def _loop(shape: tuple[int, ...], threads: int | None = None) -> gx.Function:
    """It takes the number of steps."""
    n, w = gx.size("n"), gx.param(np.eye(_WIDTH))
    first = gx.param(np.ones(shape))
    last, _ = gx.scan(lambda h, _: (gx.tanh(h @ w if shape else h), None), first, length=n)
    return gx.compile([n], last, threads=threads)


def _speedup(functions: list[gx.Function]) -> str:
    def repeat(function: gx.Function) -> None:
        for _ in range(100):
            function(_DATA)

    with ThreadPoolExecutor(len(functions)) as pool:
        ratios = [
            _seconds(lambda: list(map(repeat, functions))) / _seconds(lambda: list(pool.map(repeat, functions)))
            for _ in range(5)
        ]
    return f"{statistics.median(ratios):.2f}x"


def concurrency() -> Iterator[Row]:
    yield "two one-thread callers, each training its own LSTM", _speedup([_lstm(True, 1), _lstm(True, 1)])
    yield "two one-thread callers of one LSTM without updates", _speedup([_lstm(False, 1)] * 2)
    x = gx.input("x", ())
    short, long = gx.compile([x], x + 1), threading.Thread(target=_loop((), 1), args=(50_000_000,))
    short(1)
    long.start()
    time.sleep(0.1)
    yield "`x + 1` during another thread's long call", f"{_seconds(lambda: short(1)) * 1e3:.2f} ms"
    long.join()


def pickling() -> Iterator[Row]:
    step = _lstm(True)
    yield "pickle an LSTM's training step", f"{_seconds(lambda: pickle.dumps(step)) * 1e3:.0f} ms"
    yield "deep-copy it, which compiles it again", f"{_seconds(lambda: copy.deepcopy(step)) * 1e3:.0f} ms"
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            same = pool.apply(step, (_DATA,)) == step(_DATA)
        yield f"its result in a `{method}` pool", "the same bits" if same else "different"


def interruption() -> Iterator[Row]:
    """A timer stands in for the keyboard."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for name, shape in [("a scalar loop", ()), ("a loop of kernels", (1, _WIDTH)), ("a parallel loop", (256, _WIDTH))]:
        function, delay = _loop(shape), 0.31
        start = time.perf_counter()
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            function(_ENDLESS)
        except KeyboardInterrupt:
            yield f"from Ctrl-C to the end of {name}", f"{(time.perf_counter() - start - delay) * 1e3:.0f} ms"


def _resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def memory() -> Iterator[Row]:
    step, large = _lstm(True), np.ones((400, 256, _WIDTH), np.float32)
    step(_DATA)
    before = _resident_megabytes()
    step(large)
    yield "memory held after a large call", f"{_resident_megabytes() - before:.0f} MB"
    for _ in range(64):
        step(_DATA)
    yield "and after 64 small ones", f"{max(_resident_megabytes() - before, 0):.0f} MB"


def main() -> None:
    rows = (row for measure in (concurrency, pickling, interruption, memory) for row in measure())
    print(table.markdown([{"measurement": name, "result": result} for name, result in rows]))


if __name__ == "__main__":
    main()
