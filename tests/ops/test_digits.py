"""Numbers keep their digits: named sizes, logarithms, integer powers and long sums."""

import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gx
from batches import Batch, assert_same

N, M = gx.size("n"), gx.size("m")
OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge"]
FORMULAS = [
    *("n**3", "n**2 * m", "(n**3 - n) / 12", "n**3 % 7", "n**3 // m", "-(n**3)", "n**5", "n**5 - (n**5 - 1)"),
    *("n * n * n * n * n", "n * 10**20", "n / 10**30", "1 / (n * n)", "n / m", "n**-1", "2**-m", "n**-0.5", "3**m"),
    *("0.1 * n + 1 / m", "n // 0.3", "n % 0.3", "1e6 // n", "1e6 % n", "n - 0.1", "0.1 - n", "abs(m - n)", "+n"),
    *("n << m", "1 << m", "n >> 1", "n & 6", "n | m", "n ^ m", "(n > m) * 0.1", "n * n > 16777216.5", "1 / sqrt(n)"),
    *("1 / maximum(n * n, 1)", "floor(n * 0.7)", "log(n) * 0.1", "where(n > 1, 1 / (n - 1), 0)", "n - byte"),
    *("~n", "divmod(n, m)[1]", "divmod(10**6, n)[0]"),
]
PYTHON = {"sqrt": math.sqrt, "log": math.log, "floor": math.floor, "maximum": max}
PYTHON["where"] = lambda condition, yes, no: yes if condition else no


def test_a_formula_of_sizes_meets_float64_with_all_of_pythons_digits(backend):
    x, ops = gx.input("x", (), "float64"), {name: getattr(gx, name) for name in PYTHON}
    outputs = [x * eval(formula, ops | {"n": N, "m": M, "byte": np.uint8(3)}) for formula in FORMULAS]
    function = gx.compile([x, N, M], outputs, backend=backend)
    for n, m in [(2, 3), (2000, 7), (50_001, 33), (2_000_003, 39)]:
        for formula, found in zip(FORMULAS, function(1, n, m)):
            expected = float(eval(formula, PYTHON | {"n": n, "m": m, "byte": 3}))
            assert_allclose(found, expected, rtol=1e-15, err_msg=f"{formula} at {n}, {m}")


def test_a_formula_of_sizes_keeps_float32_and_has_a_gradient():
    x, scale = gx.input("x", (), "float64"), 1 / N
    assert scale.dtype == (gx.ones(2) * scale).dtype == (gx.ones(2) / N**3).dtype == "float32"
    assert gx.grad(x * scale * 3, scale).eval(x=2, n=5) == 6
    assert gx.grad(scale * scale, scale).eval(n=4) == 0.5
    assert (N * 0.5).astype("int64").eval(n=2**26 + 2) == 2**25 + 1


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "float64"])
def test_a_large_size_meets_a_tensor_as_a_python_int_would(backend, dtype):
    x, data = gx.input("x", (3,), dtype), np.array([1, -7, -(2**31)]).astype(dtype)

    def cases(xp, x, size):
        pairs = [(getattr(operator, name), pair) for name in OPERATORS for pair in [(x, size), (size, x)]]
        return [op(*pair) for op, pair in pairs] + [xp.maximum(x, size), xp.where(x > 0, size, x), xp.full(2, size)]

    results = gx.compile([x, N], cases(gx, x, N * N), backend=backend)(data, 50_001)
    for found, expected in zip(results, cases(np, data, np.int64(50_001**2))):
        assert_same(found, expected, "", rtol=2e-7 if found.dtype == "float32" else 0, atol=0)


def test_int32_carries_and_states_take_sizes(backend):
    x, seen, last = gx.input("x", ("n",)), gx.state(np.int32(1)), gx.state(np.int32(0))
    n = x.shape[0]
    totals = [gx.scan(lambda total, _: (total + n**3, None), start, length=2)[0] for start in (0, seen, n)]
    totals.append(gx.while_loop(lambda total: total < n**3, lambda total: total * n, seen, 9))
    step = gx.compile([x], totals, {seen: seen + n, last: n}, backend=backend)
    assert step(np.zeros(2000)) == [16 * 10**9, 16 * 10**9 + 1, 16 * 10**9 + 2000, 8 * 10**9]
    assert (seen.value, last.value, seen.value.dtype) == (2001, 2000, "int32")


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: N**4, "overflows int64"),
        (lambda: N**4 % 7, "overflows int64"),
        (lambda: gx.asarray(N * N * N * N), "overflows int64"),
        (lambda: gx.full(2, N * N, "int32"), "int32 cannot hold the size 10000000000"),
        (lambda: gx.zeros(2, "int32").at[0].set(N**2), "int32 cannot hold the size 10000000000"),
    ],
)
def test_a_size_that_does_not_fit_its_type_is_an_error(backend, make, text):
    function = gx.compile([N], make(), backend=backend)
    function(10)
    with pytest.raises(gx.DTypeError, match=text):
        function(100_000)


def powers(base, dtype):
    """The exponents, and the nearest floats to the powers. Those of 2 include the subnormal ones."""
    limits = np.finfo(dtype)
    low = limits.minexp - limits.nmant if base == 2 else math.ceil(math.log10(limits.tiny))
    exponents = np.arange(low, limits.maxexp if base == 2 else math.ceil(math.log10(limits.max)))
    return exponents, np.array([math.ldexp(1, int(k)) if base == 2 else float(f"1e{k}") for k in exponents], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_are_exact_at_powers_of_their_base(backend, dtype):
    batch = Batch(backend)
    for op, base, most in [(gx.log2, 2, 63), (gx.log10, 10, 19)]:
        exponents, values = powers(base, dtype)
        whole, small = base ** np.arange(most), base ** np.arange(7)
        results = op(batch.input(values, dtype)), op(batch.input(whole, "int64")), op(1 + batch.input(small - 1, dtype))
        batch.expect(results, (exponents, np.arange(most), np.arange(7)), rtol=0, atol=0)
    batch.run()


def test_logarithms_to_any_base_have_the_stable_forms(backend):
    batch = Batch(backend)
    x, tiny, zero = batch.input([-200.0, 0]), batch.input(1e-20), batch.input(0.0)
    batch.expect(gx.log2(gx.sigmoid(x)), [-200 / math.log(2), -1])
    batch.expect(gx.log2(gx.sigmoid(gx.asarray(-200.0))), -200 / math.log(2))
    batch.expect(gx.grad(gx.log10(gx.softmax(x))[0], x), np.array([1, -1]) / math.log(10))
    batch.expect(gx.log10(1 + tiny), 1e-20 / math.log(10), atol=0)
    batch.expect(gx.grad(gx.where(zero > 0, gx.log2(zero), 0), zero), 0)
    batch.run()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_powers_wrap_as_numpys_do(backend, dtype):
    rng, batch, limits = np.random.default_rng(0), Batch(backend), np.iinfo(dtype)
    bases = np.array([*range(-4, 8), limits.min, *rng.integers(limits.min, limits.max, 9)], dtype)[:, None]
    exponents = np.array([*range(70), *(limits.max >> np.arange(limits.bits)), *2 ** np.arange(limits.bits - 1)], dtype)
    x = batch.input(bases, dtype)
    batch.expect(x ** batch.input(exponents, dtype), bases**exponents)
    batch.expect([x**64, x**limits.max], [bases**64, bases**limits.max])
    batch.expect([3 ** batch.input(64, "int64"), gx.pow(3, 64)], [8733086111712066817] * 2)
    batch.run()


@pytest.mark.parametrize("backend", ["numpy", "numba"])  # the emulator would take minutes
@pytest.mark.parametrize("named", [False, True])
def test_float32_sums_count_past_2_to_the_24(backend, named):
    count = 2**24 + 2**20
    one, index, rows = gx.input("one", ()), gx.input("index", (), "int64"), N if named else count
    table, indices = gx.param(np.zeros(2)), gx.broadcast_to(index, (rows,))
    sums = [table.at[indices].add(one)[1], gx.grad((table[indices] * one).sum(), table)[1]]
    sums += [gx.full((rows,), one).sum(), gx.full((rows, 2), one).sum(0)[1]]
    assert gx.compile([one, index, N], sums, backend=backend)(1, 1, count) == [count] * 4


@pytest.mark.parametrize("shape", [(3,), (3, 2), ("rows", 2, 2)])
def test_each_call_chooses_how_wide_a_scatter_adds_up(backend, shape):
    table, indices = gx.input("table", shape), gx.input("indices", ("n", 2), "int32")
    function = gx.compile([table, indices], table.at[indices].add(0.1), backend=backend)
    for n, tolerance in [(5, 1e-6), (2**15, 1e-7), (2**15 - 1, 1e-3), (0, 0)]:
        found = function(np.zeros((3, *shape[1:])), np.tile([2, 0], (n, 1)))
        assert_allclose(found.T, np.broadcast_to([0.1 * n, 0, 0.1 * n], found.T.shape), rtol=tolerance)


def test_a_mean_loss_over_more_than_2_to_the_31_pairs():
    x = gx.input("x", ("n",))
    loss = gx.losses.squared(x[:, None] - x, gx.ones((x.shape[0],) * 2))
    assert gx.compile([x], loss)(np.zeros(50_000)) == pytest.approx(1)


def test_masked_entries_are_refused(backend):
    x, masked = gx.input("x", (2,)), np.ma.masked_invalid(np.float32([1, np.nan]))
    function = gx.compile([x], x + 1, backend=backend)
    for use in (function, gx.param, gx.state, gx.constant, lambda a: x * a, lambda a: gx.constant([a, a])):
        with pytest.raises(gx.DTypeError, match="has masked entries"):
            use(masked)
    assert_array_equal(function(np.ma.masked_invalid([1.0, 2.0])), [2, 3])


def test_a_formula_of_sizes_adapts_to_a_float64_carry_or_state():
    x, total = gx.input("x", ("n",), "float64"), gx.state(0.0, dtype="float64")
    n = x.shape[0]
    carries = gx.scan(lambda c, x: ((c[0] + x, 1 / n), None), (1 / n, x[0]), x)[0]
    assert gx.compile([x], carries, {total: 1 / n}, backend="numpy")(np.zeros(3)) == (1 / 3, 1 / 3)
    assert total.value == 1 / 3
