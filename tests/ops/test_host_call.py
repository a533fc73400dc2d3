import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gx


@gx.custom_grad
def cube(x):
    return gx.host_call(lambda a: a**3, x, like=x), lambda g: g * gx.host_call(lambda a: 3 * a**2, x, like=x)


def test_it_runs_between_other_ops_at_any_size(backend):
    x = gx.input("x", ("n", 3))
    ordered = gx.host_call(lambda a: np.sort(a, axis=1), (2 * x).T, like=x.T)
    function = gx.compile([x], ordered.T + 1, backend=backend)
    for n in (5, 0, 1, 4000):
        data = np.random.default_rng(n).normal(size=(n, 3)).astype("float32")
        assert_array_equal(function(data), np.sort(2 * data, axis=0) + 1)


def test_several_results_come_exactly_from_one_call(backend):
    calls = []
    extremes = np.array([2**63 - 1, -(2**63), 2**53 + 1, -1])

    def describe(parts, scale):
        calls.append(scale)
        a = parts["a"]
        return {"third": a / scale, "more": (np.argsort(a), extremes, a > 0, np.float64(1) / 3)}

    x = gx.input("x", ("n",))
    more = gx.zeros(x.shape, "int32"), gx.zeros(4, "int64"), x > 0, gx.zeros((), "float64")
    results = gx.host_call(describe, {"a": x}, 3.0, like={"third": x, "more": more})
    function = gx.compile([x], results, backend=backend)
    for data in (np.float32([2, np.nan, -np.inf, 1e-30]), np.float32([])):
        calls.clear()
        found = function(data)
        assert calls == [3]
        expected = [data / 3, np.argsort(data).astype("int32"), extremes, data > 0, np.array(1 / 3)]
        for a, b in zip([found["third"], *found["more"]], expected, strict=True):
            assert_array_equal(a, b, strict=True)


def test_the_function_owns_its_arguments(backend):
    kept = []

    def spoil(a):
        kept.append(a)
        a += 1
        return a

    x, data = gx.input("x", (3,)), np.zeros(3, "float32")
    function = gx.compile([x], gx.host_call(spoil, x, like=x) + x, backend=backend)
    assert function(data).tolist() == [1, 1, 1]
    function(data + 5)
    assert data.tolist() == [0, 0, 0]
    assert kept[0].tolist() == [1, 1, 1]


def test_a_wrong_result_is_named(backend):
    returned = []

    def lookup(a):
        return returned[-1]

    x = gx.input("x", ("n",))
    pair = gx.host_call(lookup, x, like=(x, x.astype("int32")))
    function = gx.compile([x], pair, backend=backend)
    for value, error, message in [
        (([1, 2], [1]), gx.ShapeError, r"result 1 of the host_call of lookup \(at test_host_call.py:\d+\).*\(2,\)"),
        ((1, [1, 2]), gx.ShapeError, "result 0"),  # which NumPy would broadcast
        (([1, 2], [0.5, 1]), gx.DTypeError, "int32, but got float64"),
        (([1, 2], [2**40, 1]), gx.DTypeError, "cannot hold"),
        (([1j, 2], [1, 1]), gx.DTypeError, "real numbers"),
        (None, gx.GraphcError, "results like `like`"),
    ]:
        returned.append(value)
        with pytest.raises(error, match=message):
            function([1, 2])


@pytest.mark.parametrize(
    ("function", "like", "message"),
    [(3, gx.zeros(2), "needs a function"), (np.sin, (2, 3), "`like` must be"), (np.sin, None, "`like` must be")],
)
def test_bad_arguments(function, like, message):
    with pytest.raises(gx.GraphcError, match=message):
        gx.host_call(function, gx.zeros(2), like=like)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_stops_the_loop_and_commits_nothing(backend, error):
    seen = []

    def picky(a):
        seen.append(float(a))
        if a < 0:
            raise error("negative")
        return a

    xs, total = gx.input("xs", ("time",)), gx.state(0.0)
    last, _ = gx.scan(lambda c, x: (c + gx.host_call(picky, x, like=x), None), total, xs)
    step = gx.compile([xs], last, {total: last}, backend=backend)
    with pytest.raises(error, match="negative") as caught:
        step([1, -2, 3])
    assert (seen, total.value) == ([1, -2], 0)
    assert error is KeyboardInterrupt or "picky (at test_host_call.py" in caught.value.__notes__[0]
    assert step([1, 2]) == total.value == 3


def test_a_bad_index_never_reaches_the_function(backend):
    seen = []
    i = gx.input("i", (), "int32")
    y = gx.host_call(lambda a: seen.append(a) or a, gx.constant([1.0, 2.0])[i], like=gx.zeros(()))
    with pytest.raises(gx.OutOfRangeError):
        gx.compile([i], y, backend=backend)(2)
    assert not seen


def test_it_may_call_a_compiled_function(backend):
    x = gx.input("x", ("n",))
    inner = gx.compile([x], x * 2, backend=backend)
    outer = gx.compile([x], gx.host_call(inner, x + 1, like=x) + x, backend=backend)
    data = np.arange(20_000, dtype="float32")
    assert_array_equal(outer(data), 3 * data + 2)


def test_it_computes_as_numpy_does_outside(backend):
    x = gx.input("x", ())
    tiny = gx.host_call(lambda a: a * np.float32(1e-40) > 0, x, like=x > 0)
    assert gx.compile([x], tiny, backend=backend)(1.0)


def test_a_custom_gradient_through_a_scan(backend):
    xs, w = gx.input("xs", ("time", 2)), gx.param([0.5, -0.3])

    def gradient(power):
        last, _ = gx.scan(lambda h, x: (gx.tanh(power(h * w + x)), None), gx.zeros(2), xs)
        return last.sum(), gx.grad(last.sum(), w)

    data = np.random.default_rng(0).normal(size=(5, 2))
    found, expected = gx.compile([xs], (gradient(cube), gradient(lambda a: a**3)), backend=backend)(data)
    assert_allclose(found[1], expected[1], rtol=1e-5)
    assert gx.check_grad(gradient(cube)[0], w, {xs: data}) < 1e-6


def test_a_custom_gradient_with_several_results():
    @gx.custom_grad
    def sort(x):
        values, order = gx.host_call(lambda a: (np.sort(a), np.argsort(a)), x, like=(x, x.astype("int64")))
        return values, lambda g: gx.zeros_like(x).at[order].add(g)

    x = gx.input("x", ("n",))
    assert gx.grad(sort(x) @ gx.constant([1.0, 2.0, 3.0]), x).eval(x=[5, 9, 1]).tolist() == [2, 3, 1]
    assert gx.check_grad(gx.sin(sort(x)), x, {x: [0.3, 0.9, 0.1]}) < 1e-6


@pytest.mark.parametrize("optimize", [True, False])
def test_a_missing_gradient_is_named(optimize):
    x = gx.input("x", ("n",))
    _, ys = gx.scan(lambda c, a: (gx.host_call(np.sinc, c + a, like=a),) * 2, 0.0, x)
    for y in (gx.host_call(np.sinc, x, like=x), ys):
        with pytest.raises(gx.GraphcError, match=r"host_call of sinc at test_host_call.py:\d+.*custom_grad"):
            gx.compile([x], gx.grad(y.sum(), x), backend="numpy", optimize=optimize)
    with pytest.raises(gx.GraphcError, match="custom_grad"):
        gx.grad(gx.grad(cube(x).sum(), x).sum(), x).eval(x=[1])


def test_no_gradient_is_asked_for_where_none_is_needed():
    x, w = gx.input("x", (2,)), gx.param([1.0, 2.0])

    @gx.custom_grad
    def scaled(a):
        return gx.host_call(np.multiply, a, x, like=a), lambda g: g * x

    order = gx.host_call(np.argsort, -w, like=gx.zeros(2, "int32"))
    terms = gx.host_call(np.square, x, like=x) * w, gx.host_call(np.square, gx.stop_gradient(w), like=w), w[order[0]]
    assert gx.grad(sum(term.sum() for term in [*terms, scaled(w)]), w).eval(x=[3, 4]).tolist() == [12, 21]


def test_a_branch_that_is_not_taken_makes_no_call(backend):
    seen = []

    def halve(a):
        seen.append(float(a))
        return a / 2

    x = gx.input("x", ())
    y = gx.while_loop(lambda a: a > 1, lambda a: gx.host_call(halve, a, like=a), x, max_steps=10)
    z = gx.cond(x < 0, lambda: gx.host_call(halve, x, like=x), lambda: x)
    assert gx.compile([x], (y, z), backend=backend)(8) == (1, 8)
    assert seen == [8, 4, 2]


def test_vmap_calls_it_for_each_element():
    x = gx.input("x", ("n", 3))
    medians = gx.vmap(lambda row: gx.host_call(np.median, row, like=row[0]))(x)
    assert medians.eval(x=[[1, 9, 2], [7, 5, 6]]).tolist() == [2, 6]


def test_a_function_without_updates_can_call_itself(backend):
    x = gx.input("x", ("n",))
    function = gx.compile([x], gx.host_call(lambda a: function(-a) if a[0] > 0 else a, x, like=x) + x, backend=backend)
    np.testing.assert_array_equal(function([1, 2]), [-1, -2])
    np.testing.assert_array_equal(function([-1, 2]), [-2, 4])


def test_several_results_in_a_formula():
    x = gx.input("x", (2, 2))
    sign, size = gx.host_call(np.linalg.slogdet, x, like=(x[0, 0], x[0, 0]))
    assert gx.formula(sign * size) == "t1 = host_call(slogdet, x)\nt1[0] * t1[1]"


def test_a_param_is_found_through_it():
    w = gx.param([1.0, 2.0])
    total, _ = gx.host_call(lambda a: (a.sum(), a.argmax()), w, like=(w[0], gx.zeros((), "int32")))
    with pytest.raises(gx.GraphcError, match="custom_grad"):
        gx.compile([], total, gx.optim.SGD(0.1).minimize(total))
