"""An engine, and the harness's end of the process that runs it."""

import contextlib
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any, Self

from graphc.errors import GraphcError

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Engine:
    """One way to run a workload. `factory` is "module:function", and `function(**options)` returns a `Job`."""

    name: str
    factory: str
    options: dict[str, Any] = field(default_factory=dict)
    caches: bool = False  # whether it keeps compiled code in GRAPHC_CACHE_DIR, so that a second start differs


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def count_cores(threads: int | None) -> int:
    """How many cores engines get when they are limited to `threads`."""
    return len(usable_cores()[:threads])


class Process:
    """A worker process, started at once. Each `send` of a method of `worker.Runner` is answered by one `receive`."""

    def __init__(self, engine: Engine, cache: str, threads: int | None) -> None:
        self.name = engine.name
        environment = os.environ | {"GRAPHC_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(sys.path)}
        if threads:
            environment |= dict.fromkeys(_THREAD_LIMITS, str(count_cores(threads)))
        command = [sys.executable, "-P", "-c", "from graphc.cli.bench.worker import serve; serve()"]
        # In a process group of its own, Ctrl-C reaches only the harness, which then ends this process.
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, process_group=0
        )
        assert self._child.stdin and self._child.stdout
        self._requests, self._replies = self._child.stdin, self._child.stdout
        if threads and sys.platform == "linux":  # some engines have no other limit on their threads
            os.sched_setaffinity(self._child.pid, usable_cores()[:threads])
        self.send("load", engine.factory, engine.options)

    def send(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # if the worker has died, `receive` reports it
            self._requests.write(pickle.dumps((method, arguments)))
            self._requests.flush()

    def receive(self) -> Any:
        try:
            error, value = pickle.load(self._replies)
        except EOFError:
            raise GraphcError(f"{self.name} died, with exit status {self._child.wait()}") from None
        if error is not None:
            raise GraphcError(f"{self.name} failed: {error}")
        return value

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        self._child.communicate()
