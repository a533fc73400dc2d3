import itertools

import numpy as np
import pytest

import graphc as gx
from graphc_kernels.cpu.target import host

SIZES = [
    (1, 1, 1),
    (1, 300, 70),
    (1, 5, 131),
    (1, 603, 1030),
    (5, 3, 2),
    (7, 129, 65),
    (25, 257, 139),
    (130, 40, 17),
    (200, 2100, 33),
    (790, 9, 130),
]


def every_layout(dtype, **options):
    """a @ b with each operand stored by rows, by columns, and with gaps."""
    a, b = gx.input("a", ("m", "k"), dtype), gx.input("b", ("k", "n"), dtype)
    at, bt = gx.input("at", ("k", "m"), dtype), gx.input("bt", ("n", "k"), dtype)
    wide_a, wide_b = gx.input("wide_a", ("m", "k", 2), dtype), gx.input("wide_b", ("k", "n", 2), dtype)
    products = [x @ y for x, y in itertools.product([a, at.T, wide_a[..., 1]], [b, bt.T, wide_b[..., 1]])]
    function = gx.compile([a, b, at, bt, wide_a, wide_b], products, **options)
    return lambda a, b: function(a, b, a.T, b.T, *(np.stack([x * np.nan, x], -1) for x in (a, b)))


def whole_numbers(*shape):
    """Their products are exact in every precision and in any order."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(np.float64)


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "float32"), ("float64", "float32"), ("float32", "bfloat16")]
)
def test_every_layout_and_size_is_exact(dtype, precision):
    multiply = every_layout(dtype, precision=precision)
    for m, k, n in SIZES:
        a, b = whole_numbers(m, k), whole_numbers(k, n)
        for result in multiply(a, b):
            np.testing.assert_array_equal(result, a @ b)


def test_batches_with_broadcast_and_swapped_axes():
    a, b = gx.input("a", ("m", "p", "q", "k")), gx.input("b", ("q", "n", "k"))
    multiply = gx.compile([a, b], gx.permute_dims(a, (1, 2, 0, 3)) @ b.mT)
    for p, q, m, k, n in [(1, 1, 150, 140, 200), (3, 2, 1, 40, 64), (5, 4, 33, 17, 70)]:
        x, y = whole_numbers(m, p, q, k), whole_numbers(q, n, k)
        np.testing.assert_array_equal(multiply(x, y), x.transpose(1, 2, 0, 3) @ y.swapaxes(1, 2))


@pytest.mark.parametrize("rows", [3, 511, 512, 2049])
def test_long_sums_that_threads_cut_into_parts(rows):
    x, g = gx.input("x", ("rows", 27)), gx.input("g", ("rows", 33))
    a, b = whole_numbers(rows, 27), whole_numbers(rows, 33)
    product, total, top = gx.compile([x, g], (x.T @ g, g.sum(0), g.max(0)))(a, b)
    np.testing.assert_array_equal(product, a.T @ b)
    np.testing.assert_array_equal(total, b.sum(0))
    np.testing.assert_array_equal(top, b.max(0))


@pytest.mark.skipif(not host().has("avx512bf16"), reason="this processor has no bfloat16 dot products")
def test_bfloat16_rounds_operands_to_nearest_and_sums_in_float32():
    a = np.full((7, 1000), 1 + 2**-8 + 2**-12)  # rounds up to 1 + 2**-7
    for result in every_layout("float32", precision="bfloat16")(a, np.ones((1000, 20))):
        np.testing.assert_array_equal(result, 1000 * (1 + 2**-7))


def test_a_nan_stays_in_its_row_and_column():
    a, b = whole_numbers(13, 131), whole_numbers(131, 67)
    a[12, 130], b[130, 66] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1)
    for result in every_layout("float32")(a, b):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("depth", [1024, 1031])
def test_deep_weights_that_threads_cut_into_parts(depth, monkeypatch):
    monkeypatch.setattr("graphc.runtime.cores.count", lambda: 3)
    x, first, second = gx.input("x", ("rows", depth)), whole_numbers(depth, 70), whole_numbers(70, 9)
    function = gx.compile([x], gx.sign(x @ gx.param(first)) @ gx.param(second))
    assert any(function.executor.code.phases.parts.values())
    for rows in (1, 5, 200, 400):
        a = whole_numbers(rows, depth)
        np.testing.assert_array_equal(function(a), np.sign(a @ first) @ second)


@pytest.mark.parametrize("rows", [1, 7])
def test_large_weights_that_a_loop_reads_to_and_fro(rows):
    xs, weights = gx.input("xs", ("time", "rows", 300)), whole_numbers(300, 700)

    def step(last, x):
        y = (x + gx.sign(last)) @ gx.constant(weights)
        return y[:, :300], y

    values = whole_numbers(4, rows, 300)
    ys = gx.compile([xs], gx.scan(step, xs[0], xs)[1])(values)
    np.testing.assert_array_equal(ys, (values + np.sign([values[0], *ys[:-1, :, :300]])) @ weights)
