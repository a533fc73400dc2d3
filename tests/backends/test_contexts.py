"""When an executor keeps a context, and when its memory goes back."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import fault_cases as cases
import graphc as gx
from graphc_backends.contexts import Contexts

SMALL, LARGE = 1000, 10**8


def allocations(sizes):
    """The sizes of the contexts that are made for calls of `sizes`, and of those that are left."""
    made = []
    contexts = Contexts(lambda size: made.append(size) or SimpleNamespace(size=size))
    for size in sizes:
        contexts.free.append(contexts.take(size))
    return made, [each.size for each in contexts.free]


def test_a_large_context_is_dropped_once_calls_stay_small():
    assert allocations([LARGE] + [SMALL] * 20) == ([LARGE], [LARGE])
    assert allocations([LARGE] + [SMALL] * 70) == ([LARGE, SMALL], [SMALL])
    assert allocations([LARGE] + [LARGE // 3] * 200) == ([LARGE], [LARGE])


@pytest.mark.parametrize(("between", "most"), [(1, 1), (30, 1), (200, 4), (1000, 6)])
def test_a_cycle_of_sizes_soon_keeps_its_context(between, most):
    assert allocations(([LARGE] + [SMALL] * between) * 30)[0].count(LARGE) <= most


def test_the_contexts_of_overlapping_calls_are_dropped_once_calls_take_turns():
    contexts = Contexts(lambda size: SimpleNamespace(size=size))
    contexts.free += [contexts.take(LARGE) for _ in range(5)]
    for _ in range(70):
        contexts.free.append(contexts.take(LARGE))
    assert len(contexts.free) == 1


def test_the_room_of_a_long_while_loop_is_dropped_once_loops_stay_short():
    x, steps = gx.input("x", (1000,)), gx.input("steps", (), "int32")
    _, y = gx.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, gx.sin(c[1])), (0, x), 100_000)
    function, data = gx.compile([x, steps], gx.grad(y.sum(), x)), np.ones(1000)
    short, long = function(data, 3), function(data, 1000)
    assert function.executor.contexts.free[-1].size > 4_000_000
    assert all((function(data, 3) == short).all() for _ in range(170))
    assert function.executor.contexts.free[-1].size < 400_000
    assert (function(data, 1000) == long).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_system_gets_a_large_calls_memory_back():
    held, left = map(int, cases.run(cases.memory_after_a_large_call).split())
    assert held > 20 * 2**20 and left < 2 * 2**20


def test_the_device_gets_a_large_calls_memory_back(emulate):
    device, x = emulate(), gx.input("x", ("n",))
    function = gx.compile([x], x + 1, backend="cupy")
    function(np.ones(300_000))
    assert sum(block.size for block in device.blocks.values()) > 2_000_000
    assert all(function([i]) == i + 1 for i in range(70))
    assert sum(block.size for block in device.blocks.values()) < 10_000
    assert (function(np.ones(300_000)) == 2).all()
