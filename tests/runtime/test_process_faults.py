"""Threads, forks, signals, the floating-point mode and memory."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fault_cases as cases
import graphc as gx

on_the_cpu = pytest.mark.parametrize("name", ["numpy", "numba"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_the_cpu
def test_a_child_forked_while_threads_run_can_train_and_compile(name):
    cases.run(cases.fork_while_threads_run, name)


@on_the_cpu
def test_ctrl_c_leaves_a_step_wholly_applied_or_not_at_all(name):
    cases.run(cases.interrupt, name)


def test_ctrl_c_stops_every_kind_of_long_call():
    cases.run(cases.interrupt_long_calls)


def test_a_handler_that_does_not_raise_lets_the_call_go_on():
    cases.run(cases.signals_during_a_call)


def test_a_failed_check_ends_a_long_loop():
    cases.run(cases.fail_in_long_loops)


@on_the_cpu
def test_many_threads_share_functions_and_compile_their_own(name, quick_switching):
    count, counters = cases.counting_step(name, 20_000)
    x = gx.input("x", ("n", 3))
    shared = gx.compile([x], x @ x.T, backend=name)

    def work(thread):
        xs = gx.input("xs", ("time",))
        own = gx.compile([xs], gx.scan(lambda c, a: (c + a, None), float(thread % 3), xs)[0], backend=name)
        tickets = []
        for n in range(25):
            data = np.full((n + thread, 3), thread)
            assert np.array_equal(shared(data), data @ data.T)
            assert own(np.ones(n)) == n + thread % 3
            tickets.append(int(count()))
            assert np.ptp(counters[0].value) == 0
        return tickets

    with ThreadPoolExecutor(16) as pool:
        tickets = [ticket for part in pool.map(work, range(16)) for ticket in part]
    assert sorted(tickets) == list(range(400))
    assert cases.steps_taken(counters) == 400


def test_the_floating_point_mode_is_left_as_found(backend):
    def mode():
        tiny = np.finfo("float32").smallest_normal
        subnormal = np.array(1, "int32").view("float32")
        return (tiny / 4).tobytes(), (subnormal * np.float32(2**30)).tobytes(), np.geterr()

    x, i = gx.input("x", ("n",)), gx.input("i", (), "int32")
    with np.errstate(all="raise", under="ignore"):
        before = mode()
        assert bytes(4) not in before
        function = gx.compile([x, i], gx.log(x * 1e-30) / x[i], backend=backend)
        function(np.linspace(-1e-10, 1, 300_000), 0)
        assert mode() == before
        with pytest.raises(gx.OutOfRangeError):
            function([1.0], 5)
        assert mode() == before


@on_linux
@pytest.mark.parametrize(("name", "steps"), [("numba", 100_000), ("numpy", 2_000)])
def test_memory_is_flat_over_many_steps(name, steps):
    assert int(cases.run(cases.growth_over_steps, name, steps)) < 2**20


@on_linux
@on_the_cpu
def test_memory_is_flat_over_a_thousand_shapes(name):
    assert int(cases.run(cases.growth_over_shapes, name)) < 2**20


@on_linux
@on_the_cpu
@pytest.mark.parametrize("where", ["temporary", "output"])
def test_a_call_too_large_for_a_memory_cap_is_refused_with_its_size(name, where):
    assert "GiB of memory" in cases.run(cases.too_large, name, where)


def test_a_call_too_large_for_any_machine_is_refused_before_allocating(backend):
    n = gx.size("n")
    function = gx.compile([n], gx.eye(n), backend=backend)
    with pytest.raises(gx.GraphcError, match=r"[\d,.]+ GiB"):
        function(10**7)
    assert function(2).tolist() == [[1, 0], [0, 1]]
