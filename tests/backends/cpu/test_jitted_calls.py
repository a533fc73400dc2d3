"""`gx.host_call` with a `numba.njit` function: it gives what the numpy backend gives, and does without Python."""

import collections
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gx
from graphc.graph import tree
from graphc.primitives.host import HostFunction

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def natively(monkeypatch):
    """Calls a function on the numba backend, where it may not enter Python, and compares it with the numpy backend."""

    def run(inputs, outputs, *arguments):
        expected = gx.compile(inputs, outputs, backend="numpy")(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(HostFunction, "checked", lambda *_: pytest.fail("Python was entered"))
            found = gx.compile(inputs, outputs, backend="numba")(*arguments)
        tree.map_leaves(lambda a, b: assert_array_equal(a, b, strict=True), found, expected)
        return found

    return run


@numba.njit
def same(x):
    return x


@numba.njit
def halve(x):
    if x[()] < 0:
        raise ValueError("negative", x[()])
    return x[()] / 2


@pytest.mark.parametrize(
    ("dtype", "shape"), [("bool", (3,)), ("int32", ()), ("int64", (2, 1, 3)), ("float32", (0, 2)), ("float64", (4, 5))]
)
def test_every_dtype_and_rank(natively, dtype, shape):
    x = gx.input("x", [f"n{i}" for i in range(len(shape))], dtype)
    natively([x], gx.host_call(same, x, like=x), (9 * np.random.default_rng(0).normal(size=shape)).astype(dtype))


@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")
def test_nested_arguments_and_results(natively):
    @numba.njit
    def mix(pair, nothing, rows, scale=2, *more):
        return (pair.first.T, None), [rows[1][::-1], rows[0]], Pair(pair.second[()] * scale, len(more) > 0)

    x, n = gx.input("x", ("n", 3)), gx.size("n")
    like = (x.T, None), (x[0], x[0]), [gx.zeros((), "int32"), x[0, 0] > 0]
    arguments = Pair(x, n), None, [x[0], x[1]]
    results = [gx.host_call(mix, *arguments, *more, like=like) for more in ((), (5, 1.0, x))]
    found = natively([x], results, np.arange(6.0).reshape(2, 3))
    assert [each[2] for each in found] == [[4, False], [10, True]]


def test_an_explicit_signature(natively):
    x = gx.input("x", ("n",))
    first = numba.njit("float64(float32[:])")(lambda a: a[0])
    assert natively([x], gx.host_call(first, x, like=x[0]), [3, 4]) == 3


def test_it_may_change_its_arguments(natively):
    @numba.njit
    def spoil(a, b):
        a[0] += 1
        return a[0] + b[0]

    x, w, data = gx.input("x", ("n",)), gx.state([1.0]), np.zeros(20_000, "float32")

    def step(carry, _):
        return carry + gx.host_call(spoil, x, x, like=carry) + gx.host_call(spoil, w, carry[None], like=carry), None

    assert natively([x], gx.scan(step, 0.0, length=3)[0] + x[0], data) == 21
    assert (data[0], w.value[0]) == (0, 1)


def test_in_a_scan_with_a_custom_gradient(natively):
    @gx.custom_grad
    def half(a):
        return gx.host_call(halve, a, like=a), lambda g: gx.host_call(halve, g, like=g)

    xs = gx.input("xs", ("time",))
    last, _ = gx.scan(lambda c, x: (half(c + x), None), 0.0, xs)
    assert natively([xs], (last, gx.grad(last, xs)), [8, 4, 2])[1].tolist() == [1 / 8, 1 / 4, 1 / 2]
    assert gx.check_grad(last, xs, {xs: [8, 4, 2]}) < 1e-6


def test_a_branch_that_is_not_taken_makes_no_call(natively):
    x = gx.input("x", ())
    y = gx.while_loop(lambda a: a >= 0, lambda a: gx.host_call(halve, a, like=a) - 1, x, max_steps=10)
    rows = gx.vmap(lambda a: gx.cond(a >= 0, lambda: gx.host_call(halve, a, like=a), lambda: a))(gx.stack([x, -x]))
    found = natively([x], (y, rows), 8)
    assert (found[0], found[1].tolist()) == (-0.75, [4, -8])


def test_an_exception_names_the_line_and_commits_nothing(backend):
    xs, total = gx.input("xs", ("time",)), gx.state(0.0)
    last, _ = gx.scan(lambda c, x: (c + gx.host_call(halve, x, like=x), None), total, xs)
    step = gx.compile([xs], last, {total: last}, backend=backend)
    with pytest.raises(ValueError, match="negative") as caught:
        step([2, -4, -6])
    assert (caught.value.args, total.value) == (("negative", -4), 0)
    assert "halve (at test_jitted_calls.py" in caught.value.__notes__[0]
    assert step([2, 4]) == total.value == 3


def test_a_bad_index_never_reaches_the_function():
    i = gx.input("i", (), "int32")
    y = gx.host_call(halve, gx.constant([-1.0, -2.0])[i], like=gx.zeros(()))
    with pytest.raises(gx.OutOfRangeError):
        gx.compile([i], y, backend="numba")(2)


def outcome(x, y, data, backend):
    try:
        return repr(gx.compile([x], y, backend=backend)(data))
    except Exception as error:
        return type(error), str(error), getattr(error, "__notes__", None)


@pytest.mark.parametrize(
    ("function", "data", "like", "error"),
    [
        (same, np.zeros(3), gx.zeros(2), gx.ShapeError),
        (same, np.zeros(3), gx.zeros(()), gx.ShapeError),
        (same, np.zeros(()), gx.zeros(1), gx.ShapeError),
        (same, np.zeros(2), (gx.zeros(()), gx.zeros(())), gx.GraphcError),
        (same, np.zeros(2), {"a": gx.zeros(2)}, gx.GraphcError),
        (same, np.zeros(2), gx.zeros(2, "int32"), gx.DTypeError),
        (same, np.array([1, 1e300]), gx.zeros(2), gx.DTypeError),
        (same, np.array([np.nan, -np.inf]), gx.zeros(2), None),
        (same, np.array([1, 2**40]), gx.zeros(2, "int32"), gx.DTypeError),
        (same, np.array([1, 2]), gx.zeros(2, "bool"), gx.DTypeError),
        (same, np.array([1, 0]), gx.zeros(2, "bool"), None),
        (numba.njit(lambda a: np.uint64(a[0])), np.array([-1]), gx.zeros((), "int64"), gx.DTypeError),
        (numba.njit(lambda a: a[0] * 1j), np.ones(1), gx.zeros(()), gx.DTypeError),
        (numba.njit(lambda a: (a[0], 2)), np.ones(1), gx.zeros(2), None),
        (numba.njit(lambda a: a if a[0] else None), np.ones(1), gx.zeros(1), None),
        (numba.njit(lambda a: a if a[0] else None), np.zeros(1), gx.zeros(1), gx.DTypeError),
        (numba.njit(lambda a: a.missing), np.ones(1), gx.zeros(1), numba.TypingError),
    ],
)
def test_results_are_converted_or_refused_as_in_python(function, data, like, error):
    x = gx.input("x", data.shape, data.dtype)
    y = gx.host_call(function, x, like=like)
    found = outcome(x, y, data, "numba")
    assert found == outcome(x, y, data, "numpy")
    assert isinstance(found, str) if error is None else found[0] is error


def test_several_threads_get_their_own_results_and_errors():
    xs = gx.input("xs", ("time",))
    function = gx.compile([xs], gx.scan(lambda c, x: (c + gx.host_call(halve, x, like=x), None), 0.0, xs)[0])

    def call(value):
        try:
            return function(np.append(np.ones(2000), value))
        except ValueError as error:
            return error.args[1]

    values = np.arange(-20.0, 20.0)
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(call, values)), np.where(values < 0, values, 1000 + values / 2))


def test_it_survives_pickling(natively):
    x = gx.input("x", ())
    x, y = pickle.loads(pickle.dumps((x, gx.host_call(halve, x, like=x))))
    assert natively([x], y, 3) == 1.5


def run(script, **environment):
    prelude = "import sys, numpy as np, graphc as gx\nx = gx.input('x', ('n',))\n"
    subprocess.run([sys.executable, "-c", prelude + script], env=os.environ | environment, check=True)


def test_results_are_freed_even_if_they_are_refused():
    script = """
import numba, pytest
from numba.core.runtime import rtsys
make = numba.njit(lambda rows: (np.empty(3, np.float32), [rows[0]]))
function = gx.compile([x], gx.host_call(make, [x], like=(x, [x])), backend="numba")
function([1, 2, 3])
with pytest.raises(gx.ShapeError):
    function([1, 2])
import gc; gc.collect()
stats = rtsys.get_allocation_stats()
assert stats.mi_alloc == stats.mi_free >= 4, stats
"""
    run(script, NUMBA_NRT_STATS="1")


def test_numba_is_imported_only_by_its_users_and_may_be_disabled():
    gx.compile([], gx.zeros(2), backend="numba")()  # which leaves the scheduler in the cache
    script = """
assert gx.compile([x], gx.host_call(np.sort, x, like=x), backend="numba")([2, 1])[0] == 1
assert "numba" not in sys.modules
import numba
assert gx.compile([x], gx.host_call(numba.njit(lambda a: sorted(a)), x, like=x), backend="numba")([2, 1])[0] == 1
"""
    run(script, NUMBA_DISABLE_JIT="1")
