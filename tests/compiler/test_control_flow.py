"""Branches that are not taken and steps that are not made cost nothing, and change no result."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest

import graphc as gx
from graphc.compiler.evaluate import Evaluation
from graphc.primitives.matmul import MATMUL
from toolkit_support import assert_close, noise

WIDTH = 48


def agrees(inputs, outputs, calls, backend):
    function = gx.compile(inputs, outputs, backend=backend)
    reference = gx.compile(inputs, outputs, backend="numpy", optimize=False)
    for arguments in calls:
        assert_close(function(*arguments), reference(*arguments), 2e-4)
    return function


def branches_of(function):
    return [loop for item in function.step.program.compute for loop in item.loops() if loop.is_branch]


@pytest.fixture
def products(monkeypatch):
    """How many products of each side the reference backend makes."""
    counts, run_node = Counter(), Evaluation.run_node

    def counting(self, node):
        run_node(self, node)
        if node.op is MATMUL:
            counts["heavy" if 77 in (*node.shape, *node.inputs[0].shape) else "light"] += 1

    monkeypatch.setattr(Evaluation, "run_node", counting)
    return counts


def two_sides():
    light, up, down = (gx.param(noise(*shape) / 8) for shape in [(WIDTH, WIDTH), (WIDTH, 77), (77, WIDTH)])
    return [light, up, down], lambda h: gx.tanh(gx.relu(h @ up) @ down), lambda h: gx.tanh(h @ light)


def test_the_other_side_runs_neither_forwards_nor_backwards(products):
    (params, heavy, light), x, flag = two_sides(), gx.input("x", ("n", WIDTH)), gx.input("flag", (), "bool")
    loss = gx.cond(flag, heavy, light, x).sum()
    function = gx.compile([x, flag], [loss, gx.grad(loss, [x, *params])], backend="numpy")
    function(noise(3, WIDTH), False)
    assert products == {"light": 3}
    function(noise(3, WIDTH), True)
    assert products == {"light": 3, "heavy": 6}


def test_a_branch_at_each_step_of_a_scan(backend):
    (params, heavy, light), xs = two_sides(), gx.input("xs", ("time", "batch", WIDTH))
    flags = gx.input("flags", ("time",), "bool")
    last, ys = gx.scan(lambda h, now: (gx.cond(now[1], heavy, light, h + now[0]),) * 2, xs[0] * 0, (xs, flags))
    gradients = gx.grad(gx.sin(ys).sum(), [xs, *params])
    outputs = [last, gradients, gx.grad(gradients[2].sum(), params[0])]
    patterns = [[0] * 3, [1] * 3, [0, 1, 1, 0, 1] * 4]
    function = agrees([xs, flags], outputs, [(noise(len(each), 2, WIDTH), each) for each in patterns], backend)
    assert branches_of(function) and function.step.rewrites["total_of_taken_products"]


def test_a_chain_of_branches_with_loops_draws_and_statistics(backend):
    x, which, weights = gx.input("x", ("n", WIDTH)), gx.input("which", (), "int32"), gx.param(noise(WIDTH, WIDTH) / 8)
    sides = [
        lambda: gx.scan(lambda h, _: (gx.tanh(h @ weights), None), x, length=3)[0],
        lambda: gx.random.normal(x.shape) @ weights,
        lambda: gx.while_loop(lambda h: h.max() < 9, lambda h: abs(h @ weights) + h * 2, x, 9),
    ]
    y = gx.cond(which == 0, sides[0], lambda: gx.cond(which == 1, sides[1], sides[2]))
    calls = [(noise(3, WIDTH), which) for which in range(3)]
    assert len(branches_of(agrees([x, which], [y, gx.grad(y.mean(), [x, weights])], calls, backend))) >= 4

    norm = gx.nn.BatchNorm(WIDTH, momentum=0.5)
    z = gx.cond(which > 0, lambda: norm(norm(x @ weights, training=True) + 4, training=True), lambda: x)
    function = gx.compile([x, which], z, backend=backend)
    function(*calls[0]), function(*calls[1])
    assert_close(norm.running_mean.value, 2 + (calls[1][0] @ weights.value).mean(0) / 4)


def test_argmax_of_sums_in_a_loop_finds_its_maximum(backend):
    xs = gx.input("xs", (8, 33, 8))
    last, _ = gx.scan(lambda h, x: (h * 2 + gx.argmax(x.sum(1, keepdims=True), 0), None), gx.zeros(1, "int64"), xs)
    function = gx.compile([xs], last, backend=backend)
    assert not function.step.rewrites["hoist_before_broadcast"]
    for seed in range(5):
        assert function(data := noise(8, 33, 8, seed=seed)) == data.sum(2).argmax(1) @ 2 ** np.arange(8)[::-1]


def thrice(h):
    return gx.scan(lambda h, _: (gx.sin(h), None), h, length=3)[0]


def test_a_branch_shares_a_gradient_request_with_its_surroundings(backend):
    x, y, flag = gx.input("x", (3,)), gx.input("y", (3,)), gx.input("flag", (), "bool")
    for_x, for_y = gx.grad(gx.sin(x * y).sum(), [x, y])
    outputs = [gx.cond(flag, lambda: thrice(for_x), lambda: x), for_y]
    agrees([x, y, flag], outputs, [(noise(3), noise(3, seed=1), flag) for flag in (False, True)], backend)


def test_a_fixed_condition_in_a_scan_whose_branch_alone_reads_the_sequence(backend):
    xs, flag, weights = gx.input("xs", ("n", 16, WIDTH)), gx.input("flag", (), "bool"), noise(WIDTH, WIDTH) / 8
    ys = gx.scan(lambda _, x: (None, gx.cond(flag, lambda: thrice(x), lambda: gx.ones(x.shape)) @ weights), None, xs)[1]
    agrees([xs, flag], [ys, gx.grad(ys.sum(), xs)], [(noise(3, 16, WIDTH), flag) for flag in (False, True)], backend)


def test_where_protects_second_derivatives_in_a_branch():
    x = gx.input("x", ("n",))
    y = gx.cond(x.max() > 0, lambda: gx.sin(gx.where(x > 0, gx.sqrt(x), 0)), lambda: x)
    second = gx.grad(gx.grad(y.sum(), x).sum(), x)
    assert_close(second.eval(x=[-1, 4]), np.array([0, -np.sin(2) / 16 - np.cos(2) / 32]))


def test_a_little_work_in_a_loop_and_any_under_vmap_is_selected():
    (_, heavy, light), xs = two_sides(), gx.input("xs", ("n", 16, WIDTH))
    little = gx.scan(lambda h, x: (gx.cond(x > h, lambda: x * 2, lambda: h), None), 0.0, xs[:, 0, 0])[0]
    mapped = gx.vmap(lambda x: gx.cond(x.sum() > 0, heavy, light, x))(xs)
    assert not branches_of(agrees([xs], [little, mapped], [(noise(4, 16, WIDTH),)], "numpy"))


def recurrence(max_steps, count, start):
    weights = gx.param(noise(WIDTH, WIDTH) / 8)

    def body(carry):
        return carry[0] + 1, gx.tanh(carry[1] @ weights + gx.random.normal(start.shape, std=0.1))

    return weights, gx.while_loop(lambda carry: carry[0] < count, body, (0, start), max_steps)[1]


@pytest.mark.parametrize("max_steps", [1, 3, 21, "bound"])
def test_a_loop_grows_its_room_for_a_gradient(backend, max_steps):
    x, count, calls = gx.input("x", ("n", WIDTH)), gx.input("count", (), "int32"), gx.state(0)
    weights, y = recurrence(max_steps, count, x)
    gradients = gx.grad(gx.sin(y).sum(), [x, weights])
    inputs, outputs = [x, count, gx.size("bound")], [y, gradients, gx.grad((gradients[0] ** 2).sum(), weights)]
    agrees(
        inputs, outputs, [(noise(2, WIDTH), *each) for each in [(2, 9), (0, 9), (19, 11), (99, 13), (3, 0)]], backend
    )
    gx.compile(inputs, gradients, {calls: calls + 1}, backend=backend)(noise(2, WIDTH), 19, 30)
    assert calls.value == 1


@pytest.mark.parametrize("mapped", [False, True])
def test_a_huge_bound_costs_neither_time_nor_memory(backend, mapped):
    counts, x, params = gx.input("counts", (2,), "int32"), gx.constant(noise(8, WIDTH)), []

    def run(count, max_steps):
        gx.seed(0)
        weights = params[0]

        def body(carry):
            return carry[0] + 1, gx.tanh(carry[1] @ weights + gx.random.normal(x.shape))

        return gx.while_loop(lambda carry: carry[0] < count, body, (0, x), max_steps)[1].sum()

    def gradient(max_steps):
        loss = gx.vmap(lambda count: run(count, max_steps))(counts).sum() if mapped else run(counts[0], max_steps)
        return gx.compile([counts], gx.grad(loss, params[0]), backend=backend)

    params.append(gx.param(noise(WIDTH, WIDTH) / 8))
    expected, function = gradient(6)([6, 2]), gradient(10**12)
    tracemalloc.start()
    found = function([6, 2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(found, expected, 1e-4)
    assert peak < 2**26


def test_a_loop_with_host_calls_is_never_run_twice(backend):
    x, seen = gx.input("x", ()), []

    def body(carry):
        return carry[0] + gx.host_call(lambda i: seen.append(int(i)) or 1, carry[0], like=carry[0]), carry[1] * 2

    y = gx.while_loop(lambda carry: carry[0] < 9, body, (0, x), 1000)[1]
    assert gx.compile([x], gx.grad(y, x), backend=backend)(1.0) == 512 and seen == list(range(9))


def test_the_condition_is_not_tested_after_the_last_step(backend):
    xs = gx.constant([1, 1, 1])
    assert gx.compile([], gx.while_loop(lambda i: xs[i] > 0, lambda i: i + 1, 0, 3), backend=backend)() == 3


def test_any_stage_can_be_printed(capsys):
    x, count = gx.input("x", ("n", WIDTH)), gx.input("count", (), "int32")
    weights, y = recurrence(99, count, x)
    function = gx.compile([x, count], gx.grad(y.sum(), weights), backend="numpy")
    assert "vjp(" in function.stage("declared") and " while " not in function.stage("stabilise")
    assert " while " in function.stage("control flow") and "vjp(" not in function.stage("differentiate")
    assert "matmul(" in capsys.readouterr().out
    with pytest.raises(gx.GraphcError, match="'optimize forward'"):
        function.stage("fusion")
