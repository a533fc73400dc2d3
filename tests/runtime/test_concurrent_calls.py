"""Calls that overlap. Threads meet at events inside host calls, so a test that passes has not relied on timing."""

import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

import fault_cases as cases
import graphc as gx
from graphc.graph import locks
from graphc.graph.variable import read_together

LIMIT = 60  # seconds; only a hang comes near it


def started(function, *arguments):
    """A future, on a thread that a hang does not keep the process waiting for."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(*functions):
    return [future.result(LIMIT) for future in [started(function) for function in functions]]


def until_queued(count):
    deadline = time.monotonic() + LIMIT
    while sum(claim.blocker is not None for claim in list(locks._claims)) < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def during(action, x):
    """`x`, after `action` has run in the middle of the call."""

    def run(array):
        action()
        return array

    return gx.host_call(run, x, like=x)


def counting(action, backend, count=None):
    count = gx.state(0.0) if count is None else count
    return gx.compile([], [], {count: during(action, count) + 1}, backend=backend), count


def test_one_function_runs_in_several_threads_at_once(backend):
    barrier, x, w = threading.Barrier(4, timeout=LIMIT), gx.input("x", ("n",)), gx.param(2.0)
    function = gx.compile([x], during(barrier.wait, x * w) + gx.exp(x * 0), backend=backend)
    results = together(*(lambda i=i: function(np.full(3 + i % 2, i)) for i in range(4)))
    assert [set(result) for result in results] == [{1}, {3}, {5}, {7}]


def test_functions_that_update_different_variables_overlap(backend):
    barrier = threading.Barrier(2, timeout=LIMIT)
    steps, counts = zip(*(counting(barrier.wait, backend) for _ in range(2)))
    together(*steps)
    assert [each.value for each in counts] == [1, 1]


def test_a_failure_stays_in_its_own_call(backend):
    barrier, i = threading.Barrier(2, timeout=LIMIT), gx.input("i", (), "int32")
    function = gx.compile([i], gx.arange(3)[during(barrier.wait, i)], backend=backend)
    bad, good = started(function, 7), started(function, 2)
    assert good.result(LIMIT) == 2
    with pytest.raises(gx.OutOfRangeError, match="7"):
        bad.result(LIMIT)


def test_overlapping_calls_draw_what_calls_in_turn_do(backend):
    barrier, noise = threading.Barrier(3, timeout=LIMIT), gx.random.normal(())
    in_turn, overlapping = (gx.compile([], y, backend=backend) for y in (noise, during(barrier.wait, noise)))
    assert sorted(together(*[overlapping] * 3)) == sorted(in_turn() for _ in range(3))


def test_a_failed_call_gives_its_count_back(backend):
    i, noise = gx.input("i", (), "int32"), gx.random.normal((2,))
    failing, plain = (gx.compile([i], noise[i], backend=backend) for _ in range(2))
    with pytest.raises(gx.OutOfRangeError):
        failing(2)
    assert [failing(0), failing(1)] == [plain(0), plain(1)]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_host_call_sees_the_old_values_of_what_its_call_updates(backend, elsewhere):
    count, seen = gx.state(0.0), []
    double = gx.compile([], 2 * count, backend=backend)

    def look():
        seen.append((count.value, double()))

    step, _ = counting(lambda: together(look) if elsewhere else look(), backend, count)
    together(lambda: [step(), step()])
    assert seen == [(0, 0), (1, 2)] and double() == 4


def test_a_device_does_not_keep_the_values_that_it_read_during_a_host_call(gpu):
    count = gx.state(0.0)
    double = gx.compile([], 2 * count, backend="cupy")
    counting(double, "numba", count)[0]()
    assert double() == 2


def test_a_thread_that_a_host_call_waits_for_overtakes_a_waiting_writer():
    w, writers = gx.param(1.0), []

    def look():
        writers.append(started(setattr, w, "value", 5))
        until_queued(1)
        assert together(lambda: w.value) == [1]

    assert together(gx.compile([], during(look, w))) == [1]
    writers[0].result(LIMIT)
    assert w.value == 5


def test_a_thread_overtakes_a_writer_that_waits_for_it_through_two_host_calls():
    """The step waits to resume for the reader, the reader for a thread, and the writer for the step."""
    count, rate, inside, others = gx.state(0.0), gx.param(1.0), threading.Event(), []

    def look():
        inside.set()
        others.append(started(setattr, rate, "value", 5))
        while sum(claim.state in locks._WAITING for claim in list(locks._claims)) < 2:
            time.sleep(0.001)
        assert together(lambda: rate.value) == [1]

    read = gx.compile([], during(look, count))
    step = gx.compile([], [], {count: during(lambda: (others.append(started(read)), inside.wait()), count) + rate})
    together(step)
    assert [each.result(LIMIT) for each in others] == [0, None] and (count.value, rate.value) == (1, 5)


def test_a_later_reader_waits_for_an_earlier_writer():
    w, release = gx.param(1.0), threading.Event()
    holding = threading.Event()
    holder = started(locks.Access(reads=[w]).run, lambda: (holding.set(), release.wait(LIMIT)))
    assert holding.wait(LIMIT)
    writer = started(setattr, w, "value", 5)
    until_queued(1)
    reader = started(lambda: w.value)
    until_queued(2)
    release.set()
    assert [each.result(LIMIT) for each in (holder, writer, reader)][-1] == 5


def test_a_writer_gets_its_turn_among_readers_that_are_always_in_host_calls():
    w = gx.param(0.0)
    read = gx.compile([], during(lambda: time.sleep(0.01), w))
    readers = [started(lambda: list(iter(read, 1))) for _ in range(4)]
    time.sleep(0.05)
    together(lambda: setattr(w, "value", 1))
    assert all(set(map(float, each.result(LIMIT))) <= {0} for each in readers)


@pytest.mark.parametrize("by_calling", [False, True])
def test_a_host_call_cannot_change_the_variables_of_its_call(backend, by_calling):
    step, count = counting(lambda: step() if by_calling else setattr(count, "value", 9), backend)
    with pytest.raises(gx.GraphcError, match=r"would deadlock: it needs <variable"):
        together(step)
    assert count.value == 0


def test_a_host_call_that_waits_for_a_writer_gets_an_error(monkeypatch):
    monkeypatch.setattr(locks, "_STALLED_SECONDS", 0.05)
    step, count = counting(lambda: together(lambda: setattr(count, "value", 9)), "numba")
    with pytest.raises(gx.GraphcError, match="would deadlock"):
        together(step)
    assert count.value == 0


def test_host_calls_that_need_each_others_variables_get_an_error():
    barrier, a, b = threading.Barrier(2, timeout=LIMIT), gx.state(0.0), gx.state(0.0)
    first, _ = counting(lambda: (barrier.wait(), setattr(b, "value", 10)), "numba", a)
    second, _ = counting(lambda: (barrier.wait(), setattr(a, "value", 10)), "numba", b)
    errors = [each.exception(LIMIT) for each in [started(first), started(second)]]
    assert any("would deadlock" in str(error) for error in errors)
    assert (a.value, b.value) in [(1, 10), (10, 1), (0, 0)]


def test_callers_that_compete_for_the_workers_get_the_same_bits():
    xs, cell = gx.input("xs", ("time", "batch", 32)), gx.nn.GRUCell(32, 64)
    loss = gx.square(gx.scan(cell, cell.initial(xs.shape[1]), xs)[1]).mean()
    function = gx.compile([xs], gx.grad(loss, list(cell.variables.values())))
    batches = [np.random.default_rng(i).normal(size=(12, 64 + i, 32)) for i in range(4)]
    results = together(*(lambda batch=batch: [function(batch) for _ in range(30)] for batch in batches))
    for batch, repeats in zip(batches, results):
        np.testing.assert_equal(repeats, [function(batch)] * 30)


def test_transfers_between_variables_keep_their_total(backend, quick_switching):
    """Each function moves an amount between two accounts, some with a host call in the middle."""
    accounts = [gx.state(np.zeros(500)) for _ in range(4)]
    total = gx.compile([], sum(accounts), backend=backend)

    def transfer(i):
        source, target = accounts[i], accounts[(i + 1) % 4]
        old = during(lambda: (time.sleep(0.003), source.value), source) if i % 2 else source
        step = gx.compile([], [], {source: old - i, target: target + i}, backend=backend)
        return lambda: [step() for _ in range(40)]

    def audit():
        for _ in range(40):
            assert not total().any() and not sum(read_together(accounts).values()).any()

    together(*map(transfer, [0, 1, 2, 3, 1, 2]), audit, audit)
    assert [set(each.value) for each in accounts] == [{120}, {-80}, {-80}, {40}]
    assert not locks._claims


def test_threads_compile_and_bind_new_variants_of_one_function(quick_switching):
    x = gx.input("x", ("n", "m"))
    function = gx.compile([x], (x @ x.T).sum())
    shapes = [(n, m) for n in range(4) for m in range(4)]
    results = together(*[lambda: [function(np.ones(shape)) for shape in shapes]] * 6)
    assert results == [[n * n * m for n, m in shapes]] * 6


def test_a_child_can_be_forked_while_another_thread_is_in_a_host_call():
    cases.run(cases.fork_during_a_host_call)
