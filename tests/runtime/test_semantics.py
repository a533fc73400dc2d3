"""The rules of docs/semantics.md, with their examples, on each backend, optimised and not."""

import copy
import functools
import inspect
import math
import warnings

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gx
from batches import Batch
from graphc.compiler.effects import guard


@pytest.fixture(params=[True, False], ids=["optimised", "plain"])
def optimize(request):
    return request.param


@pytest.fixture
def build(backend, optimize):
    return functools.partial(gx.compile, backend=backend, optimize=optimize)


@pytest.fixture
def batch(backend, optimize):
    return Batch(backend, optimize)


def this_line():
    return f"test_semantics.py:{inspect.currentframe().f_back.f_lineno}"


def slope(function, x):
    return gx.grad(function(x).sum(), x)


def test_dtypes():
    x, wide, i, flag = (gx.input("x", (2,), dtype) for dtype in ("float32", "float64", "int32", "bool"))
    narrow = [x * np.float64(0.5), x + np.ones(2), x * i, x + flag, i / i, i * 0.5, gx.exp(i), x / gx.size("n")]
    narrow += [gx.param(np.ones(2)), gx.state(1.0), gx.constant([1.0]), gx.zeros(2), gx.where(flag, 1.0, 0)]
    assert {str(y.dtype) for y in narrow} == {"float32"}
    assert {str(y.dtype) for y in (wide * x, wide * 0.1, wide + i, gx.param([1], dtype="float64"))} == {"float64"}
    assert [str(y.dtype) for y in (i + 1, i + 2**40, i.sum(), flag & flag)] == ["int32", "int64", "int64", "bool"]
    with pytest.raises(gx.DTypeError, match="float16"):
        gx.input("x", (), "float16")


def test_constants_are_copied_and_keep_their_digits(batch):
    array = np.array([0.1, 0.2])
    x = batch.input([1.0, 1.0], "float64")
    batch.expect(
        [x * array, x * 0.1, gx.constant(array, dtype="float64")], [[0.1, 0.2], [0.1] * 2, [0.1, 0.2]], rtol=0, atol=0
    )
    batch.expect([gx.astype(np.array([2.0**24 + 1]), "int32"), gx.full(1, 2.0, "int32")], [[2**24 + 1], [2]])
    array[:] = 9
    batch.run()


def test_feeding(build):
    class Wrapped:
        def __array__(self, dtype=None, copy=None):
            return np.ones((2, 2))

    x, count = gx.input("x", ("n", "m")), gx.input("count", (), "int32")
    function = build([x, count], x * count)
    data = np.arange(12, dtype=np.float32).reshape(3, 4)
    large = np.arange(200 * 100, dtype=np.float32).reshape(200, 100)
    forms = [data.T, data[:, ::-1], data[::2], np.broadcast_to(data[0], (5, 4)), data.tolist(), Wrapped(), data > 3]
    for value in [*forms, large.T, large[::-1], *(data.astype(dtype) for dtype in ("f2", "f8", ">f4", "u1", "i8"))]:
        assert_array_equal(function(value, 2), np.asarray(value) * 2)
    assert_array_equal(function(count=np.int64(2), x=data), data * 2)
    for bad in (2.0, 2**40, [1, 2], "two", None):
        with pytest.raises(gx.GraphcError, match="'count'"):
            function(data, bad)
    for bad in (data[0], [[1e300]], [[1, 2], [3]], data * 1j):
        with pytest.raises(gx.GraphcError, match="'x'"):
            function(bad, 2)
    with pytest.raises(gx.GraphcError, match=r"takes \(x, count\)"):
        function(data)


def test_named_sizes(build):
    a, b, c = gx.input("a", ("n",)), gx.input("b", ("n",)), gx.input("c", ("k",))
    function = build([a, b, c], [a + b, c * np.ones(2), a.sum(), a - a[:1], a[1:] - a[:-1]])
    for size in (0, 1, 3):
        data = np.arange(size) + 1.0
        for found, expected in zip(
            function(data, data, [1, 2]), [2 * data, [1, 2], data.sum(), data - 1, np.diff(data)]
        ):
            assert_array_equal(found, expected)
    with pytest.raises(gx.ShapeError, match=r"'b'.*n is 1 in the input 'a'"):
        function([1], [1, 2, 3], [1, 2])
    with pytest.raises(gx.ShapeError, match="k = 1"):
        function([1], [1], [1])
    with pytest.raises(gx.ShapeError, match="n = 1"):
        build([a, c], a + c)([1], [1, 2, 3])
    with pytest.raises(gx.ShapeError, match="where"):
        a[a > 0]
    with pytest.raises(gx.ShapeError, match=r"gx.size\('length'\)"):
        build([], gx.zeros(gx.size("length")))


def test_other_sizes_compile_nothing(monkeypatch):
    x = gx.input("x", ("time", "batch"))
    function = gx.compile([x], gx.grad(gx.cumulative_sum(x[1:], 0).sum(), x), backend="numpy")
    function(np.ones((0, 5)))
    monkeypatch.delattr("graphc.compiler.pipeline.run_passes")
    for shape in [(2, 1), (7, 3), (0, 9)]:
        assert function(np.ones(shape)).shape == shape


def test_nan_and_inf_are_kept(batch):
    x, zero = batch.input([nan, inf, 2]), batch.input([0.0, -0.0])
    batch.expect([x * 0, x - x, x / x, 0 / x, x * 1], [[nan, nan, 0], [nan, nan, 0], [nan, nan, 1], [nan, 0, 0], x])
    batch.expect(
        [1 / zero, 1 / (zero + 0), 1 / (zero - 0), zero / zero], [[inf, -inf], [inf] * 2, [inf, -inf], [nan] * 2]
    )
    batch.expect([x.max(), x.min(), gx.maximum(x, 5), gx.maximum(5, x)], [nan, nan, [nan, inf, 5], [nan, inf, 5]])
    batch.expect([gx.relu(-x), gx.exp(-x)[1], gx.isnan(x), x == x], [[nan, 0, 0], 0, [1, 0, 0], [0, 1, 1]])
    batch.expect([x[::-1].argmax(), gx.top_k(x, 2)[1], gx.zeros((1, 3)) @ x], [2, [0, 1], [nan]])
    batch.expect(gx.tanh(batch.input(1e-6)), 1e-6, atol=0)
    batch.run()


def test_stable_forms(batch):
    x, tiny, e = batch.input([-200.0, 0, 200]), batch.input(1e-20), gx.exp
    ln2, exact = math.log(2), {"atol": 0}
    forms = [
        (gx.log(gx.sigmoid(x)), [-200, -ln2, 0], [1, 0.5, 0]),
        (gx.log(1 - gx.sigmoid(x)), [0, -ln2, -200], [0, -0.5, -1]),
        (gx.log(1 / (1 + e(-x))), [-200, -ln2, 0], [1, 0.5, 0]),
        (e(x) / (1 + e(x)), [0, 0.5, 1], [0, 0.25, 0]),
        (gx.log(1 + e(x)), [0, ln2, 200], [0, 0.5, 1]),
        (gx.log1p(e(x)), [0, ln2, 200], [0, 0.5, 1]),
        (gx.log(gx.softmax(x)), [-400, -200, 0], [1, 1, -2]),
        (gx.log(gx.softmax(x)[np.array([0])]), [-400], [1, 0, -1]),
        (gx.log(e(x) / e(x).sum()), [-400, -200, 0], [1, 1, -2]),
        (gx.log(e(x).sum()), 200, [0, 0, 1]),
        (gx.log(e(x) + e(-x)), [200, ln2, 200], [-1, 0, 1]),
    ]
    for y, value, gradient in forms:
        batch.expect([y, gx.grad(y.sum(), x)], [value, gradient])
    batch.expect([gx.log(1 + tiny), e(tiny) - 1, 1 - e(tiny)], [1e-20, 1e-20, -1e-20], **exact)
    batch.run()


def test_unread_rows_affect_nothing(batch):
    table, weights = batch.input([[1.0, 2], [nan, inf]]), batch.input([[1.0], [1]])
    y = table[batch.input([0, 0, 0])] @ weights
    batch.expect([y, *gx.grad(y.sum(), [table, weights])], [[[3]] * 3, [[3, 3], [0, 0]], [[3], [6]]])
    batch.run()


def test_sums_keep_their_digits(batch):
    tenths = batch.input(np.full((400_000, 3), 0.1))
    total = 400_000 * float(np.float32(0.1))
    batch.expect([tenths.sum(0), tenths.sum(), tenths.T.mean(1)], [[total] * 3, 3 * total, [0.1] * 3], rtol=2e-6)
    batch.expect(gx.var(batch.input([10000.0, 10001, 10002])), 2 / 3)
    batch.expect(gx.norm(batch.input([3e30, 4e30])), 5e30)
    batch.run()


def test_edge_gradients(batch):
    zero, x = batch.input([0.0, 0]), batch.input([0.0, 4])
    for function, at, expected in [
        (gx.max, batch.input([3.0, 1, 3]), [0.5, 0, 0.5]),
        (lambda x: gx.maximum(x, 0) + gx.minimum(x, x), x, [1.5, 2]),
        *((function, zero, [0, 0]) for function in (gx.abs, gx.relu, gx.norm, gx.std, lambda x: gx.norm(x, 3))),
        (gx.prod, batch.input([5.0, 0, 2]), [0, 10, 0]),
        (lambda x: x**2 + x**0 + x**1.5 + x ** batch.input([0.0, 0]), x, [0, 11]),
        (lambda y: zero**y, batch.input([2.0, 0.5]), [0, 0]),
        (lambda x: gx.sigmoid(x) + gx.tanh(x), batch.input([-1e4, 1e4, inf]), [0, 0, 0]),
        (lambda x: gx.where(x > 0, gx.sqrt(x), 0), x, [0, 0.25]),
        (lambda x: gx.where(x[::-1, None] > 0, gx.log(x)[::-1, None] * np.ones(3), 0), x, [0, 0.75]),
        (lambda x: slope(lambda x: gx.where(x > 0, gx.sqrt(x), 0), x), x, [0, -1 / 32]),
        (lambda x: slope(lambda x: gx.sin(x) ** 2, x), zero, [2, 2]),  # the inner cotangent is zero here
        (lambda x: slope(gx.softplus, x), zero, [0.25, 0.25]),
        (lambda x: slope(gx.prod, x), batch.input([5.0, 0, 2]), [2, 7, 5]),
    ]:
        batch.expect(slope(function, at), expected)
    batch.run()


def test_what_grad_means(batch):
    x, unused = batch.input([1.0, 2]), batch.input([[1.0]])
    middle, twin, constant = x * 1, x * 1, gx.constant([3.0, 4])
    loss = (middle**2 + 5 * twin + constant * gx.stop_gradient(x)).sum()
    wrt = {"x": x, "others": (middle, twin, constant, unused), "loss": loss}
    batch.expect(gx.grad(loss, wrt), {"x": [7, 9], "others": ([2, 4], [5, 5], [1, 2], [[0]]), "loss": 1})
    batch.run()


def test_what_grad_refuses():
    x, leaked = gx.input("x", (3,)), []
    total, _ = gx.scan(lambda c, x: (leaked.append(c + x) or leaked[-1], None), 0.0, x)
    for use in (lambda: leaked[0] + 1, lambda: gx.grad(total, leaked[0]), lambda: gx.compile([x], leaked[0])):
        with pytest.raises(gx.GraphcError, match="outside"):
            use()
    with pytest.raises(gx.ShapeError, match="scalar"):
        gx.grad(x, x)
    with pytest.raises(gx.DTypeError, match="not floating"):
        gx.grad(total, gx.arange(3))
    with pytest.raises(gx.GraphcError):
        gx.optim.SGD(0.1).minimize(total)


def test_softmax(batch):
    x, masked = batch.input([[-inf, 0, 0]]), batch.input([[-inf, -inf]])
    loss = gx.losses.cross_entropy(x, batch.input([1]))
    batch.expect([loss, gx.grad(loss, x)], [math.log(2), [[0, -0.5, 0.5]]])
    ignored = gx.losses.cross_entropy(x, batch.input([-100]), ignore_index=-100)
    batch.expect([ignored, gx.grad(ignored, x)], [0, [[0, 0, 0]]])
    batch.expect(gx.softmax(batch.input([1e4, 1e4, -1e4])), [0.5, 0.5, 0])
    batch.expect(slope(lambda x: gx.softmax(x) * np.arange(3), x), [[0, -0.25, 0.25]])
    for function, value in [(gx.softmax, [[0, 0]]), (gx.log_softmax, [[-inf, -inf]]), (gx.logsumexp, -inf)]:
        batch.expect([function(masked), slope(function, masked)], [value, [[0, 0]]])
    batch.run()


def test_categorical_refuses_hopeless_rows(build):
    logits = gx.input("logits", (2,))
    draw = build([logits], gx.random.categorical(logits))
    assert [draw([-inf, 0]), draw([inf, 0])] == [1, 0]
    for row in ([-inf, -inf], [nan, 0]):
        with pytest.raises(gx.GraphcError, match="categorical"):
            draw(row)


def test_indices(build):
    table, calls, i = gx.param([10.0, 20, 30]), gx.state(0), gx.input("i", ("n",), "int32")
    picked, line = table[i * 1], this_line()
    function = build([i], [picked, gx.grad(picked.sum(), table)], {calls: calls + 1})
    assert_array_equal(function([1, 1, 1, 0])[1], [1, 3, 0])
    assert_array_equal(function([-1, -3])[0], [30, 10])
    for bad in (3, -4, 2**31 - 1):
        with pytest.raises(gx.OutOfRangeError, match=f"index {bad} .* size 3 .*{line}"):
            function([0, bad])
    assert calls.value == 2
    with pytest.raises(gx.OutOfRangeError, match="label -1"):
        build([i], gx.one_hot(i, 3) @ table)([-1])
    with pytest.raises(gx.OutOfRangeError, match="n = 2"):
        build([i], i[2])([0, 0])
    for key in (3, [0, -4], (0, 0)):
        with pytest.raises(gx.OutOfRangeError):
            table[key]


def test_updates_read_old_values_and_results_are_the_callers(build):
    a, b, matrix = gx.state([1.0]), gx.state([2.0]), gx.param(np.arange(9).reshape(3, 3))
    x = gx.input("x", (1,))
    function = build([x], [a, a, x, matrix], {a: b, b: a, matrix: matrix.T})
    given = np.array([5], np.float32)
    given.flags.writeable = False
    first = function(given)
    assert [a.value, b.value] == [2, 1]
    assert_array_equal(matrix.value, np.arange(9).reshape(3, 3).T)
    first[1][:] = first[2][:] = -1
    second = function(given)
    assert [first[0], second[0], second[2], given] == [1, 2, 5, 5]
    assert_array_equal(first[3], np.arange(9).reshape(3, 3))


def test_variables_are_shared_between_backends(backend):
    count = gx.state(1.0)
    add, double = gx.compile([], None, {count: count + 1}, backend), gx.compile([], [], {count: count * 2}, "numpy")
    add(), double(), add()
    assert count.value == 5
    count.value = 10
    twin = copy.deepcopy(count)
    add()
    assert [count.value, (twin + 0).eval()] == [11, 10]
    with pytest.raises(ValueError, match="read-only"):
        count.value[...] = 0
    with pytest.raises(gx.ShapeError):
        count.value = [1, 2]


def test_attached_updates(build):
    total, mean, x = gx.state(1.0), gx.state(0.0), gx.input("x", ("n",))
    twice = gx.with_update(gx.with_update(x, total, total * 2), total, total + 1)
    _, ys = gx.scan(lambda _, x: (None, gx.with_update(x, mean, x)), None, twice)
    assert_array_equal(ys.eval(x=[1, 2]), [1, 2])
    function = build([x], ys)
    function([1, 2, 6]), function([])
    assert [total.value, mean.value] == [7, 3]


def test_a_guard_holds_back_other_updates(backend):
    weight, skipped, g = gx.state(0.0), gx.state(0), gx.input("g", ())
    ok = gx.isfinite(g)
    function = gx.compile([g], None, {weight: weight + g, skipped: guard(skipped + ~ok, ok)}, backend)
    function(1)
    with pytest.warns(gx.SkippedStepWarning):
        function(nan)
    assert [weight.value, skipped.value] == [1, 1]
    with warnings.catch_warnings(action="ignore"), pytest.raises(gx.DivergedError):
        for _ in range(20):
            function(inf)


def _draws():
    gx.seed(5)
    outside = gx.random.uniform((4,))
    _, steps = gx.scan(lambda *_: (None, {"inside": gx.random.uniform((4,)), "outside": outside}), None, length=3)
    x = gx.ones(40)
    dropped = gx.scan(lambda c, _: (c * gx.random.bernoulli(0.8, (40,)), None), x, length=2)[0]
    twins = [gx.random.normal((4,)) for _ in range(2)]
    return steps | {"dropped": dropped, "gradient": gx.grad(dropped.sum(), x), "twins": gx.stack(twins)}


def test_random_draws(build):
    draws = _draws()
    function, other = build([], draws), gx.compile([], _draws(), backend="numpy", optimize=False)
    first = function()
    assert len(np.unique(first["inside"])) == 12
    assert len(np.unique(first["outside"])) == 4
    assert len(np.unique(first["twins"])) == 8
    assert_array_equal(first["dropped"], first["gradient"])
    draws["inside"].eval()  # another function's calls shift nothing
    second = function()
    assert not np.isin(second["inside"], first["inside"]).any()
    for found in (first, second):
        for name, expected in other().items():
            assert_array_equal(found[name], expected, name)


def test_random_distributions(backend):
    n, chances = 20_000, np.array([0.1, 0.2, 0.7])
    draws = [
        gx.random.uniform(low=-np.ones(n), high=3),
        gx.random.normal(mean=gx.ones(n), std=2),
        gx.random.bernoulli(0.3, n),
    ]
    draws += [gx.random.randint(-2, 3, n), gx.random.categorical(gx.broadcast_to(np.log(chances), (n, 3)))]
    uniform, normal, coins, integers, classes = gx.compile([], draws, backend=backend)()
    assert uniform.min() >= -1 and uniform.max() < 3
    found = [uniform.mean(), uniform.std(), normal.mean(), normal.std(), (normal > 3).mean(), coins.mean()]
    assert_allclose(found, [1, 4 / 12**0.5, 1, 2, 0.1587, 0.3], rtol=0.05)
    assert_allclose([*np.bincount(integers + 2), *np.bincount(classes)], np.r_[[0.2] * 5, chances] * n, rtol=0.08)


def test_scan_of_any_length(build):
    x, table, i = gx.input("x", ("n",)), gx.constant([1.0, 2]), gx.input("i", (), "int32")

    def step(carry, x):
        total = carry["total"] + x
        new = {"total": total, "pair": carry["pair"][::-1], "count": carry["count"] + 1, "last": x, "unused": 0.0}
        return new, (total, table[i])

    init = {"total": 0, "pair": (1.0, 2.0), "count": 0, "last": -1.0, "unused": x.sum()}
    last, (sums, picked) = gx.scan(step, init, x, reverse=True)
    function = build([x, i], [sums, picked, last["pair"], last["count"], last["last"], gx.grad(sums.sum(), x)])
    for data, index, expected in [
        ([1, 2, 3], 1, [[6, 5, 3], [2, 2, 2], (2, 1), 3, 1, [1, 2, 3]]),
        ([4], 0, [[4], [1], (2, 1), 1, 4, [1]]),
        ([], 99, [[], [], (1, 2), 0, -1, []]),  # the lookup would fail, but nothing of the body runs
    ]:
        for found, value in zip(function(data, index), expected):
            assert_array_equal(found, value)


def test_a_chain_of_ten_thousand_ops():
    x = y = gx.input("x", (), "float64")
    for _ in range(5_000):
        y = gx.sin(y) * 1.001
    value, derivative = 0.01, 1.0
    for _ in range(5_000):
        value, derivative = math.sin(value) * 1.001, derivative * math.cos(value) * 1.001
    assert_allclose(gx.compile([x], [y, gx.grad(y, x)], backend="numpy")(0.01), [value, derivative], rtol=1e-9)


def test_errors_when_declaring():
    a, b = gx.input("a", (2, 3)), gx.input("b", (4, 5))
    for mistake in (gx.add, gx.matmul, lambda *both: gx.concat(both), lambda *both: gx.stack(both)):
        with pytest.raises(gx.ShapeError, match=r"\(2, 3\) and \(4, 5\)"):
            mistake(a, b)
    for mistake, message in [
        (lambda: 1 if a else 0, "gx.where"),
        (lambda: np.asarray(a), "symbolic"),
        (lambda: float(a[0, 0]), "symbolic"),
        (lambda: range(gx.size("n")), "gx.scan"),
        (lambda: a.sum(2), "axis 2"),
        (lambda: a.reshape(4, -1), r"\(2, 3\)"),
        (lambda: gx.roll(a, (1, 2), 0), "one shift"),
        (lambda: gx.repeat(a, [1, -1], 0), "negative"),
        (lambda: gx.tensordot(a, a, ([0, 1], [0])), "tensordot"),
        (lambda: gx.tensordot(a, a[:1], ([0], [0])), "tensordot"),
        (lambda: gx.vecdot(a, a[:, :1]), "one length"),
        (lambda: gx.einsum("i...j...", a), "einsum"),
        (lambda: gx.arange(0, gx.size("n"), 0.5), "linspace"),
        (lambda: gx.state([1e30], dtype="int64"), "int64"),
        (lambda: gx.random.randint(0, 2**40).eval(), "int32"),
        (lambda: a & a, "integers or booleans"),
        (lambda: a[a], "integers"),
        (lambda: a + "text", "numbers"),
        (lambda: a.__setitem__(0, 1), r"at\[i\].set"),
        (lambda: gx.compile([a], b), "'b'"),
        (lambda: gx.compile([a, a], a), "two inputs"),
        (lambda: gx.compile([a + 1], a), "gx.input"),
        (lambda: gx.compile([a], a, {a: a}), "param or a state"),
        (lambda: gx.compile([a], a, {gx.state(0.0): a}), "shape"),
        (lambda: gx.compile([a], a, backend="abacus"), "numpy"),
    ]:
        with pytest.raises(gx.GraphcError, match=message):
            mistake()


def test_errors_at_a_call_name_the_line(build):
    a, b = gx.input("a", ("n",)), gx.input("b", ("m",))
    total, line = a + b, this_line()
    with pytest.raises(gx.ShapeError, match=line):
        build([a, b], total)([1, 2], [1, 2, 3])
    with pytest.raises(gx.ShapeError, match="one length"):
        build([a, b], gx.scan(lambda c, x: (c + x[0], None), 0.0, (a, b))[0])([1, 2], [1, 2, 3])
    n = a.shape[0]
    for negative in (gx.tile(a, n - 5), gx.scan(lambda c, _: (c + 1, None), 0, length=n - 5)[0]):
        with pytest.raises(gx.ShapeError, match="negative, with n = 2"):
            build([a], negative)([1, 2])
    with pytest.raises(gx.ShapeError, match="'n' is given as 2; n is 1"):
        build([a, n], a)([1], 2)
    with pytest.raises(gx.GraphcError, match="GiB"):
        build([n], gx.ones((n, n)) * 2)(10**7)


def test_eval():
    x, n, count = gx.input("x", ("m",)), gx.size("n"), gx.state(1.0)
    y = gx.with_update(x * count, count, count + 1) + gx.arange(n).sum()
    for value in (y.eval(x=[1, 2], n=3), y.eval({x: [1, 2], n: 3}), y.eval({"x": [1, 2]}, n=3)):
        assert_array_equal(value, [4, 5])
    assert count.value == 1
    assert_array_equal(gx.ones_like(x).eval({x: [7, 7]}), [1, 1])
    with pytest.raises(gx.GraphcError, match="'x'"):
        y.eval(n=3)
