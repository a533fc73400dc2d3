"""Loops, branches and every kind of derivative."""

import functools

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gx
from batches import Batch
from graphc.graph import tree, walk

TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def plain_scan(step, init, xs=None, length=None, reverse=False):
    """What `scan` means, as a Python loop."""
    length = len(tree.leaves(xs)[0]) if length is None else length
    carry, ys = init, [None] * length
    for t in reversed(range(length)) if reverse else range(length):
        carry, ys[t] = step(carry, tree.map_leaves(lambda x, t=t: x[t], xs))
    return carry, tree.map_leaves(lambda *parts: gx.stack(parts), *ys)


def plain_vmap(function):
    return lambda *xs: plain_scan(lambda _, x: (None, function(*x)), None, xs)[1]


def normal(batch, *shapes):
    rng = np.random.default_rng(0)
    return [batch.input(rng.normal(size=shape), "float64") for shape in shapes]


def score(results):
    return sum(gx.sin(y).sum() for y in tree.leaves(results))


def recurrent(scan, xs, h, w):
    return scan(lambda h, x: (gx.tanh(h @ w + x),) * 2, h, xs)


def reversed_with_trees(scan, xs, h, w):
    def step(carry, x):
        a, b = carry["pair"]
        return {"pair": (b, a * gx.sigmoid(x[0] @ w)), "sum": carry["sum"] + (a * x[1]).sum()}, [a, None]

    return scan(step, {"pair": (h, h * 2), "sum": w.sum()}, (xs, xs[::-1]), reverse=True)


def nested(scan, xs, h, w):
    def outer(h, x):
        row, rows = scan(lambda c, r: (gx.tanh(c @ w + r * x[0]), c * h[0]), h[1], x, reverse=True)
        return gx.tanh(rows + row), row

    return scan(outer, h, xs)


def looking_up(scan, xs, h, w):
    def step(carry, _):
        h, i = carry
        return (gx.softmax(h * w[i] + xs[i]), (i + 2) % 3), h.max(0)

    (h, _), tops = scan(step, (h, gx.asarray(1)), length=3)
    return h, tops


def descending(scan, xs, h, w):
    """A gradient inside the body, as in meta-learning."""
    return scan(lambda w, x: (w - 0.1 * gx.grad(gx.tanh(x @ w + h).sum(), w), None), w, xs)[0]


@pytest.mark.parametrize("model", [recurrent, reversed_with_trees, nested, looking_up, descending])
def test_scan_is_a_plain_loop_to_second_order(backend, model):
    batch = Batch(backend)
    inputs = normal(batch, (3, 2, 4), (2, 4), (4, 4))

    def derivatives(scan):
        results = model(scan, *inputs)
        first = gx.grad(score(results), inputs)
        return results, first, gx.grad(score(first), inputs), gx.jvp(results, inputs, [x * x for x in inputs])

    found = derivatives(gx.scan)
    plain = gx.compile(inputs, derivatives(plain_scan), backend="numpy", optimize=False)(*batch.feed.values())
    batch.expect(found, plain, **TIGHT)
    batch.run()


@pytest.mark.parametrize("model", [recurrent, reversed_with_trees, nested])
def test_checkpoints_change_no_result(backend, model):
    batch = Batch(backend)
    xs, h, w = inputs = normal(batch, (5, 2, 4), (2, 4), (4, 4))

    def derivatives(results):
        first = gx.grad(score(results), inputs)
        return results, first, gx.grad(score(first), w)

    plain = gx.compile(inputs, derivatives(model(gx.scan, *inputs)), backend="numpy")(*batch.feed.values())
    batch.expect(derivatives(model(functools.partial(gx.scan, checkpoint_every=2), *inputs)), plain, **TIGHT)
    batch.expect(derivatives(gx.checkpoint(lambda xs, h: model(gx.scan, xs, h, w))(xs, h=h)), plain, **TIGHT)
    batch.run()


def test_checkpoints_keep_random_draws_and_suit_any_length(backend, monkeypatch):
    xs, w = gx.input("xs", ("time", 4)), gx.param(np.ones(4))

    def model(wrap, **options):
        gx.seed(0)
        noisy = wrap(lambda x: gx.log(x * w) * gx.random.uniform(4))  # NaN in the steps that pad a chunk
        total, ys = gx.scan(lambda total, x: (total + noisy(x).sum(), total), 0, xs, **options)
        return gx.compile([xs], [total, ys, gx.grad(total, w)], backend=backend)

    plain, frugal = model(lambda f: f), model(gx.checkpoint, checkpoint_every=3)
    for length in (0, 1, 3, 7, 9):
        data = np.arange(1, 4 * length + 1).reshape(length, 4)
        for found, expected in zip(frugal(data), plain(data)):
            assert_allclose(found, expected, rtol=1e-5)
        if length == 1:
            monkeypatch.delattr("graphc.compiler.pipeline.run_passes")  # no other length may need a compile


def _largest_tensor(inputs, outputs):
    return max(node.size for node in walk.nodes(gx.compile(inputs, outputs, backend="numpy").step.outputs))


def test_checkpoint_every_stores_nothing_wide_for_each_step():
    tokens, table, w = gx.input("tokens", (1000,), "int32"), gx.param(np.ones((5, 16))), gx.param(np.ones((16, 16)))

    def step(carry, token):
        h = gx.tanh(carry[0] @ w + table[token] @ w)
        return (h, carry[1] + gx.logsumexp(h @ w)), None

    def gradient(every):
        return gx.grad(gx.scan(step, (gx.zeros(16), 0.0), tokens, checkpoint_every=every)[0][1], [table, w])

    assert _largest_tensor([tokens], gradient(None)) >= 16_000
    assert _largest_tensor([tokens], gradient(30)) <= 1020


def test_checkpoint_passes_only_arguments_to_the_backward_pass():
    x, w = gx.input("x", (2,)), gx.param(np.ones((2, 50)))
    y = gx.checkpoint(lambda x: gx.tanh(x @ w) @ w.T)(x)
    nodes = walk.nodes(gx.compile([x], [y, gx.grad(score(y), x)], backend="numpy").step.outputs)
    assert sum(node.op.name == "tanh" for node in nodes) == 2
    assert max(node.size for node in nodes if node.op.name == "stack") == 2


def test_scan_errors():
    x = gx.input("x", (3, 2))
    for arguments, message in [
        ((lambda c, x: c, 0.0, x), r"\(carry, y\)"),
        ((lambda c, x: ((c, c), None), 0.0, x), "like `init`"),
        ((lambda c, x: (x, None), 0.0, x), r"\(\).*\(2,\)"),
        ((lambda c, x: (c + 0.5, None), gx.asarray(0), x), "int64.*float32"),
        ((lambda c, x: (c, None), 0.0, (x, x.T)), "3 and 2"),
        ((lambda c, x: (c, None), 0.0), "length"),
        ((lambda c, x: (c, None), 0.0, x, None, False, 0), "checkpoint_every"),
    ]:
        with pytest.raises(gx.GraphcError, match=message):
            gx.scan(*arguments)


def test_worked_examples(backend):
    batch = Batch(backend)
    x, t = batch.input([2.0, -3]), batch.input([-1.0, 1])
    batch.expect(gx.grad(gx.sum(x * t + 2 * t**2), t), [-2, 1])

    points = np.linspace(-2, 2, 9)
    x = batch.input(points, "float64")
    y = (x**2 + x) * (x**2 + x + 1) * (x**4 + 2 * x**3 + 2 * x**2 + x + 1)
    derivative = np.poly1d([8, 28, 48, 50, 36, 18, 6, 1])
    for order in range(3):
        y = gx.grad(y.sum(), x)
        batch.expect(y, derivative.deriv(order)(points), **TIGHT)

    from_state, from_input = np.array([[0, 1, 0], [0, 0, 0], [0, 0, 1]]), np.array([1, 0, 0])

    def step(state, bit):  # the state is (current bit, previous bit, 1)
        state = gx.relu(state @ from_state + bit * from_input)
        return state, gx.relu(state @ np.array([1, 1, -1]))

    bits = batch.input([0.0, 1, 0, 1, 1, 1, 0, 1, 1])
    batch.expect(gx.scan(step, gx.asarray([0.0, 0, 1]), bits)[1], [0, 0, 0, 0, 1, 1, 0, 0, 1])
    batch.run()


def test_vjp_and_jvp(backend):
    batch = Batch(backend)
    x, w, dx, dy = normal(batch, (3,), (3, 2), (3,), (2,))
    x_, w_, dx_, dy_ = batch.feed.values()
    outputs, jacobian = {"y": gx.tanh(x @ w), "same": x, "fixed": w}, w_ * (1 - np.tanh(x_ @ w_) ** 2)
    batch.expect(gx.vjp(outputs, x, {"y": dy, "same": dx, "fixed": w}), jacobian @ dy_ + dx_, **TIGHT)
    batch.expect(gx.jvp(outputs, x, dx), {"y": dx_ @ jacobian, "same": dx_, "fixed": w_ * 0}, **TIGHT)
    batch.expect(gx.jvp(gx.grad((x**3).sum(), x), x, dx), 6 * x_ * dx_, "a Hessian product", **TIGHT)
    batch.expect(gx.vmap(lambda row: gx.vjp(outputs["y"], x, row))(gx.eye(2)), jacobian.T, **TIGHT)
    batch.run()
    with pytest.raises(gx.ShapeError, match="cotangent"):
        gx.vjp(x, x, dy)


def test_vmap_with_gradients_inside_and_outside(backend):
    batch = Batch(backend)
    xs, hs, w = normal(batch, (3, 2, 4), (3, 4), (4, 4))

    def loss(x, h):
        return score(recurrent(gx.scan, x, h, w)) + x[h.argmax() % 2].sum()

    def uses(vmap):
        each = vmap(lambda x, h: gx.grad(loss(x, h), [w, x]))(xs, hs)
        twice = vmap(lambda x: vmap(lambda row: gx.softmax(row @ w))(x))(xs)
        return gx.grad(score(vmap(loss)(xs, hs)), [xs, hs, w]), each, gx.grad(score(each), w), twice

    plain = gx.compile([xs, hs, w], uses(plain_vmap), backend="numpy", optimize=False)(*batch.feed.values())
    batch.expect(uses(gx.vmap), plain, **TIGHT)
    batch.expect(gx.vmap(gx.matmul, in_axes=(1, None), out_axes=-1)(xs, w), (xs @ w).mT, **TIGHT)
    batch.run()


@gx.custom_grad
def straight_through(x):
    return gx.round(x), lambda g: g


def test_custom_grad(backend):
    batch = Batch(backend)
    x, w = batch.input([0.4, 1.7], "float64"), batch.input(3.0, "float64")

    @gx.custom_grad
    def scaled_square(x):  # its gradient for x is ten times too large; that for w is the usual one
        return w * x * x, lambda g: 20 * g * w * x

    @gx.custom_grad
    def several(a, b):
        return (a, a, a > b), lambda g: (g[0] + 2 * g[1], None)

    @gx.custom_grad
    def running_sum(x):
        return x.cumsum(), lambda g: gx.scan(lambda c, g: (c + g,) * 2, gx.zeros_like(g[0]), g, reverse=True)[1]

    rounded = straight_through(x) ** 2
    batch.expect([rounded, gx.grad(rounded.sum(), x), gx.jvp(rounded, x, x)], [[0, 4], [0, 4], [0, 6.8]])
    dx, dw = gx.grad(scaled_square(x).sum(), [x, w])
    batch.expect([dx, dw, gx.grad(dx.sum(), x), gx.grad(dw, x)], [[24, 102], 3.05, [60, 60], [0.8, 3.4]])
    first, second, _ = several(x, x)
    batch.expect(gx.grad((first + 10 * second).sum(), x), [21, 21])
    last, _ = gx.scan(lambda c, _: (running_sum(straight_through(c)), None), x, length=2)
    batch.expect(gx.grad(last.sum(), x), [3, 1])
    batch.run()


def test_check_grad():
    x, w = gx.input("x", ("n", 2)), gx.param([1.0, 2])
    middle = x * w
    feed = {x: np.arange(6).reshape(3, 2) / 7}
    assert gx.check_grad({"y": gx.tanh(middle), "z": x}, [x, w, middle], feed) < 1e-6
    assert_array_equal(w.value, [1, 2])
    with pytest.raises(gx.GraphcError, match="central differences"):
        gx.check_grad(straight_through(x), x, feed)
    with pytest.raises(gx.GraphcError, match="'x'"):
        gx.check_grad(middle, w)


@pytest.mark.parametrize("optimize", [True, False])
def test_the_branch_that_cond_does_not_take_is_harmless(backend, optimize):
    x, i, w, uses = gx.input("x", (2,)), gx.input("i", (), "int32"), gx.param(np.eye(2)), gx.state(0)

    def risky(x):
        return gx.with_update((gx.sqrt(x) @ w)[i], uses, uses + 1), x

    y, same = gx.cond(x.min() > 0, risky, lambda x: ((x * x).sum(), x), x)
    dx, dw = gx.grad(y, [x, w])
    function = gx.compile([x, i], [y, same, dx, dw, gx.grad(dx.sum(), x)], backend=backend, optimize=optimize)
    for arguments, expected in [
        (([1, 4], 1), [2, [1, 4], [0, 0.25], [[0, 1], [0, 2]], [0, -1 / 32]]),
        (([-1, 0], 99), [1, [-1, 0], [-2, 0], np.zeros((2, 2)), [2, 2]]),
    ]:
        for found, value in zip(function(*arguments), expected):
            assert_allclose(found, value, rtol=1e-6)
    assert uses.value == 1
    with pytest.raises(gx.OutOfRangeError, match="99"):
        function([1, 4], 99)


def test_cond_inside_and_around_other_things(backend):
    batch = Batch(backend)
    x, w = batch.input([4.0, -1, 0]), batch.input(2.0)
    roots = gx.vmap(lambda x: gx.cond(x > 0, lambda: gx.sqrt(x * w * 2), lambda: gx.cond(x < 0, lambda: w, lambda: 7)))(
        x
    )
    batch.expect([roots, *gx.grad(roots.sum(), [x, w])], [[4, 2, 7], [0.5, 0, 0], 2])
    outer = w**3
    batch.expect(gx.cond(w > 0, lambda: gx.grad(outer * w, w), lambda: 0), 32)
    looped = gx.cond(w < 0, lambda: gx.prod(gx.log(x)) * w, lambda: w)
    batch.expect(gx.grad(looped, [x, w]), [[0, 0, 0], 1])
    batch.run()


@pytest.mark.parametrize("optimize", [True, False])
def test_while_loop_stops_and_later_steps_are_harmless(backend, optimize):
    xs, w, bound = gx.input("xs", (3,)), gx.param([[2.0]]), gx.size("bound")

    def body(carry):
        i, product = carry
        return i + 1, (product @ w) * gx.sqrt(xs[i])

    steps, product = gx.while_loop(lambda carry: carry[1].sum() < 10, body, (0, gx.ones(1)), bound)
    outputs = [steps, product, *gx.grad(product.sum(), [xs, w])]
    function = gx.compile([xs, bound], outputs, backend=backend, optimize=optimize)
    for arguments, expected in [
        (([1, 9, -inf], 10), [2, [12], [6, 2 / 3, 0], [[12]]]),
        (([1, 9, nan], 1), [1, [2], [1, 0, 0], [[1]]]),
        (([1, 9, 4], 0), [0, [1], [0, 0, 0], [[0]]]),
    ]:
        for found, value in zip(function(*arguments), expected):
            assert_allclose(found, value, rtol=1e-6)
    with pytest.raises(gx.OutOfRangeError, match="index 3"):
        function([1, 1, 1], 10)


def test_branch_errors():
    x = gx.input("x", (2,))
    for mistake, message in [
        (lambda: gx.cond(x > 0, lambda: x, lambda: x), "scalar"),
        (lambda: gx.cond(x[0], lambda: x, lambda: x), "boolean"),
        (lambda: gx.cond(True, lambda: x, lambda: x[0]), r"\(2,\) and \(\)"),
        (lambda: gx.cond(True, lambda: (x, x), lambda: x), "structure"),
        (lambda: gx.cond(True, lambda: x, lambda: (x, x)), "structure"),
        (lambda: gx.while_loop(lambda c: True, lambda c: c[0], x, 3), r"\(2,\).*\(\)"),
        (lambda: gx.while_loop(lambda c: True, lambda c: (c, c), x, 3), "like `init`"),
    ]:
        with pytest.raises(gx.GraphcError, match=message):
            mistake()
