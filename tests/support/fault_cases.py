"""Scenarios that need a process of their own: `python fault_cases.py NAME ARGUMENT...`. Each asserts what it must."""

import os
import random
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

import graphc as gx

TIME_LIMIT = 300  # seconds; only a hang comes near it


def start(case, *arguments, **environment):
    command = [sys.executable, __file__, case.__name__, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    """What the process printed. It must have succeeded."""
    try:
        output, _ = process.communicate(timeout=TIME_LIMIT)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run(case, *arguments, **environment):
    return finish(start(case, *arguments, **environment))


def training_step(backend, hidden=8):
    gx.seed(0)
    xs, cell = gx.input("xs", ("time", "batch", 4)), gx.nn.RNNCell(4, hidden)
    loss = gx.square(gx.scan(cell, cell.initial(xs.shape[1]), xs)[1] - 0.5).mean()
    return gx.compile([xs], loss, gx.optim.SGD(0.01).minimize(loss), backend=backend)


def counting_step(backend, size=100_000):
    """Every element of every variable counts the steps, so half a step shows."""
    counters = [gx.state(np.zeros(n)) for n in (size, 1, size)]
    step = gx.compile([], counters[1][0], {each: each + 1 for each in counters}, backend=backend)
    return step, counters


def steps_taken(counters):
    values = np.concatenate([each.value for each in counters])
    assert values.min() == values.max(), f"half a step: the counters range from {values.min()} to {values.max()}"
    return int(values[0])


def bytes_in_use(field):
    """From statm, whose field 0 is the address space and field 1 the resident memory."""
    return int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize()


def train():
    step = training_step("numba")
    print([float(step(np.ones((5, 3, 4)))) for _ in range(3)])


def train_on_a_full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    train()


def save_for_ever(path):
    step, counters = counting_step("numpy", 500_000)
    while True:
        gx.save(path, step.variables, {"steps": steps_taken(counters)})
        print("saved", flush=True)
        step()


def fork_while_threads_run(backend):
    step, data = training_step(backend, hidden=128), np.ones((8, 64, 4))
    count, counters = counting_step(backend)
    step(data)
    done = threading.Event()

    def keep_counting():
        while not done.wait(0.001):
            count()

    thread = threading.Thread(target=keep_counting, daemon=True)
    thread.start()
    for _ in range(3):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                signal.alarm(TIME_LIMIT // 4)
                before = steps_taken(counters)
                assert count() == before == steps_taken(counters) - 1
                assert gx.compile([], counters[1][0] * 3, backend=backend)() == 3 * (before + 1)
                os.write(writer, np.float32([step(data), step(data)]).tobytes())
            finally:
                os._exit(0)
        os.close(writer)
        theirs = np.frombuffer(os.read(reader, 8), "float32")
        os.waitpid(child, 0)
        np.testing.assert_allclose(theirs, [step(data), step(data)], rtol=1e-5)
    done.set()
    thread.join()


def interrupt(backend):
    """A timer stands in for the keyboard, with the handler that Ctrl-C has."""
    step, counters = counting_step(backend)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    step()
    for _ in range(150):
        before, returned = steps_taken(counters), 0
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
            while True:
                step()
                returned += 1
        except KeyboardInterrupt:
            assert steps_taken(counters) - before in (returned, returned + 1)
    other = threading.Thread(target=step, daemon=True)  # no interruption may have left the lock held
    other.start()
    other.join(TIME_LIMIT // 10)
    assert not other.is_alive()


def growth_over_steps(backend, steps):
    step, data = training_step(backend), np.ones((2, 1, 4), "float32")
    for _ in range(1000):
        step(data)
    before = bytes_in_use(1)
    for _ in range(int(steps)):
        step(data)
    print(bytes_in_use(1) - before)


def growth_over_shapes(backend):
    """The first shapes fill the function's bounded table of plans; 1,000 more must add nothing."""
    step = training_step(backend)
    shapes = [(time, batch, 4) for batch in range(400, 0, -1) for time in range(4, 0, -1)]
    for shape in shapes[:600]:
        step(np.ones(shape))
    before = bytes_in_use(1)
    for shape in shapes[600:]:
        step(np.ones(shape))
    print(bytes_in_use(1) - before)


def too_large(backend, where):
    """With 256 MiB of address space to spare, a call that needs 1.5 GiB is refused, and the next one works."""
    x, w, calls = gx.input("x", ("n", 1)), gx.param(np.ones((1, 1))), gx.state(0)
    square = (x @ w) @ x.T
    result = square if where == "output" else (square @ square[:, :1]).sum()
    step = gx.compile([x], result, {calls: calls + 1}, backend=backend)
    step(np.ones((500, 1)))
    limit = bytes_in_use(0) + 256 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    try:
        step(np.ones((20_000, 1)))
    except gx.GraphcError as error:
        print(error)
    assert calls.value == 1
    assert step(np.ones((2, 1))).sum() == 4


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
