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


def long_loops(n, first):
    """The result of `n` steps from `first(step)`, in each form that the CPU backend has for a loop."""
    w = gx.param(np.eye(64) / 2)

    def loop(step, shape):
        return gx.scan(lambda c, _: ((c[0] + 1, step(c[1]) + first(c[0])), None), (0, gx.ones(shape)), length=n)[0][1]

    return {
        "scalar": loop(gx.sin, ()),
        "kernels": loop(lambda h: gx.tanh(h @ w), (1, 64)).sum(),
        "nested": loop(lambda h: gx.scan(lambda c, _: (gx.sin(c), None), h, length=1000)[0], ()),
        "while": gx.while_loop(lambda c: c[1] < 9, lambda c: (c[0] + 1, gx.sin(c[1]) + first(c[0])), (0, 1.0), n)[1],
        "threads": gx.scan(
            lambda h, _: (gx.tanh(h @ w) + first(h[:, :1] * 0 > 0), None), w[gx.arange(256) % 64], length=n
        )[0].sum(),
    }


def interrupt_long_calls():
    """Each call would take years."""
    n, calls = gx.size("n"), gx.state(0)
    results = long_loops(n, lambda _: 0.5)
    results["host"] = gx.scan(lambda c, _: (gx.host_call(np.sin, c, like=c), None), 1.0, length=n)[0]
    results["one kernel"] = gx.sin(gx.arange(10**6)[:, None] * 0.5 + gx.arange(n // 10**9 + 1)).sum(1).max()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for name, result in results.items():
        step = gx.compile([n], result, {calls: calls + 1})
        expected, before = step(3), calls.value
        for _ in range(20 if name == "host" else 1):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                step(10**15)
            except KeyboardInterrupt:
                continue
            raise AssertionError(f"{name} has ended")
        assert calls.value == before and step(3) == expected, name


def signals_during_a_call():
    """The handler reads a variable and calls a function. The call's length doubles until that happens inside it."""
    n, calls, seen = gx.size("n"), gx.state(0), []
    total = gx.scan(lambda c, _: ((c * 3 + 1) % 1_000_003, None), 0, length=n)[0]
    step, read = gx.compile([n], total, {calls: calls + 1}), gx.compile([], calls + 0)
    signal.signal(signal.SIGALRM, lambda *_: seen.append((int(calls.value), int(read()), np.float32(1e-38) / 4 > 0)))
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    for count in range(40):
        steps = 10**7 << count
        assert step(steps) == (pow(3, steps, 2 * 1_000_003) - 1) // 2 and calls.value == count + 1
        if seen.count((count, count, True)) >= 3:
            break
    signal.setitimer(signal.ITIMER_REAL, 0)


def fail_in_long_loops():
    n, i = gx.size("n"), gx.input("i", (), "int32")
    for name, result in long_loops(n, lambda x: gx.constant([0.0, 0.5])[i + (x > 2)]).items():
        try:
            gx.compile([n, i], result)(10**15, 2 if name == "threads" else 1)
        except gx.OutOfRangeError:
            continue
        raise AssertionError(f"{name} has ended")


def fork_during_a_host_call():
    count, inside, forked = gx.state(0.0), threading.Event(), threading.Event()

    def wait(x):
        inside.set()
        forked.wait()
        return x

    step = gx.compile([], [], {count: gx.host_call(wait, count, like=count) + 1})
    thread = threading.Thread(target=step, daemon=True)
    thread.start()
    inside.wait()
    child = os.fork()
    forked.set()
    thread.join()
    if child == 0:
        signal.alarm(TIME_LIMIT // 4)
        step()
        os._exit(int(count.value != 1))
    assert os.waitpid(child, 0)[1] == 0 and count.value == 1


def memory_after_a_large_call():
    x = gx.input("x", ("n", 8))
    function = gx.compile([x], ((square := x @ x.T) * square.T).sum())
    function(np.ones((200, 8)))
    before = bytes_in_use(1)
    function(np.ones((2500, 8)))
    held = bytes_in_use(1) - before
    for _ in range(70):
        function(np.ones((2, 8)))
    print(held, bytes_in_use(1) - before)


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
