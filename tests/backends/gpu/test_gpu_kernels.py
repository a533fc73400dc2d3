"""Sizes and layouts that take the generated kernels and cuBLAS down each of their paths."""

import numpy as np
import pytest

import graphc as gx

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def assert_as_numpy(inputs, outputs, *calls):
    ours, reference = (gx.compile(inputs, outputs, backend=backend) for backend in ("cupy", "numpy"))
    for arguments in calls:
        results = ours(*arguments)
        for found, again, expected in zip(results, ours(*arguments), reference(*arguments), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max(initial=0))
            np.testing.assert_array_equal(found, again)


def test_rows_shared_by_any_number_of_lanes():
    x = gx.input("x", ("rows", "width"))
    outputs = [gx.softmax(x, axis=-1), gx.var(x, axis=-1), gx.argmax(x, axis=-1)]
    shapes = [(1, 1), (3, 31), (2, 1000), (130, 70), (300, 33), (1100, 5)]
    assert_as_numpy([x], outputs, *([noise(*shape)] for shape in shapes))


@pytest.mark.parametrize("width", [5, 100, 3000, 9000])
def test_locals_in_registers_shared_memory_and_the_arena(width):
    x = gx.input("x", ("rows", width))
    y = gx.exp(x - x.max(axis=-1, keepdims=True))
    z = y / y.sum(axis=-1, keepdims=True)
    assert_as_numpy([x], [z[:, 1:] - z[:, :-1]], [noise(3, width)], [noise(40_000 // width, width)])


def test_one_long_row():
    x = gx.input("x", ("n",))
    outputs = [gx.softmax(x, axis=-1), gx.var(x), gx.argmax(x), x.astype("float64").sum()]
    assert_as_numpy([x], outputs, [noise(1)], [noise(40)], [noise(30_000)])


def test_columns_of_tall_wide_and_stacked_inputs():
    x = gx.input("x", ("stack", "rows", "width"))
    outputs = [x.astype("float64").sum(axis=1), x.max(axis=1), (x > 0).sum(axis=(0, 1))]
    shapes = [(1, 20_000, 2), (1, 3, 3000), (3, 100, 37), (2, 1, 1)]
    assert_as_numpy([x], outputs, *([noise(*shape)] for shape in shapes))


def test_scatters_add_up_repeats_in_a_fixed_order():
    table, indices = gx.input("table", ("places", "width")), gx.input("indices", ("count",), "int32")
    values = gx.input("values", ("count", "width"))
    outputs = [table.at[indices].add(values), table.at[indices].set(values), table[:, 0].at[indices].add(values[:, 0])]
    sizes = [(3, 1, 3000), (5, 200, 700), (2000, 3, 50), (1, 129, 300), (70, 33, 1)]
    calls = [
        (noise(places, width), np.random.default_rng(0).zipf(1.5, count) % places, noise(count, width))
        for places, width, count in sizes
    ]
    assert_as_numpy([table, indices, values], outputs, *calls)


def test_products_of_every_layout():
    a, b = gx.input("a", (2, 3, "m", "k")), gx.input("b", (2, 3, "k", "n"))
    x, y = a[0, 0], b[0, 0]
    outputs = [
        x @ y,
        y.T @ x.T,
        x.T @ x,
        x[::-1] @ y[:, ::2],
        x[1:, 1:] @ y[1:],
        x[0] @ y,
        x @ y[:, 0],
        gx.broadcast_to(x[:1], x.shape) @ y,
        a @ b,
        a[:, :1] @ b,
        a[::-1, 0] @ b[:, 0],
        gx.permute_dims(a, (1, 0, 2, 3)) @ gx.permute_dims(b, (1, 0, 2, 3)),
        a.astype("float64").mT @ a.astype("float64"),
    ]
    sizes = [(9, 13, 11), (1, 5, 2), (4, 1, 1)]
    assert_as_numpy([a, b], outputs, *([noise(2, 3, m, k), noise(2, 3, k, n)] for m, k, n in sizes))


def test_the_default_precision_is_true_float32():
    a, b = gx.input("a", (128, 128)), gx.input("b", (128, 128))
    fine = np.full((128, 128), 1 + 2.0**-20, "float32")
    np.testing.assert_array_equal(gx.compile([a, b], a @ b, backend="cupy")(fine, np.eye(128)), fine)


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_a_lower_precision_leaves_float64_and_elementwise_work_alone(precision):
    a = gx.input("a", (128, 128))
    wide = a.astype("float64")
    single, double, square = gx.compile([a], [a @ a, wide @ wide, a * a], backend="cupy", precision=precision)(
        x := noise(128, 128)
    )
    exact = x.astype("float64") @ x
    np.testing.assert_allclose(single, exact, atol=0.3)
    np.testing.assert_allclose(double, exact, atol=1e-11)
    np.testing.assert_array_equal(square, x * x)
