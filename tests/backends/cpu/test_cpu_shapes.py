"""Shapes that have code of their own: narrow rows, transposes, thin products, scalar loops."""

import numpy as np
import pytest

import graphc as gx
from graphc.program.program import Loop, RowKernel, kernels
from graphc_kernels.cpu.narrow import across_rows


def agree(inputs, outputs, *calls):
    function, reference = (gx.compile(inputs, outputs, backend=name) for name in ("numba", "numpy"))
    for arrays in calls:
        for result, expected in zip(function(*arrays), reference(*arrays), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
    return function


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [2, 3, 5, 8])
def test_narrow_rows_are_taken_a_row_to_a_lane(width, dtype):
    x = gx.input("x", ("groups", "rows", width), dtype)
    outputs = [gx.softmax(x), x > x.mean(-1, keepdims=True), x.argmax(-1), x[..., 1:].min(-1), x[..., ::-1] * x[:, :1]]
    function = agree([x], outputs, *([normal(*shape, width)] for shape in [(1, 1), (3, 17), (2, 64), (1, 20_001)]))
    rows = [kernel for kernel in kernels(function.step.program.compute) if isinstance(kernel, RowKernel)]
    assert any(len(kernel.sweeps) > 2 and across_rows(kernel) for kernel in rows)


def test_a_bad_label_is_found_among_narrow_rows():
    logits, labels = gx.input("logits", ("rows", 3)), gx.input("labels", ("rows",), "int32")
    function = gx.compile([logits, labels], gx.losses.cross_entropy(logits, labels, reduction="none"))
    with pytest.raises(gx.OutOfRangeError, match="7"):
        function(normal(19, 3), [0] * 18 + [7])


@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", "columns"), ("float64", "columns"), ("int32", 12), ("float32", 23)]
)
def test_operands_that_are_read_down_their_columns(dtype, width):
    x, y = gx.input("x", (2, width, "rows"), dtype), gx.input("y", (2, "rows", width), dtype)
    outputs = [x.mT, x[0].T * y + x.mT.astype("float64"), gx.where((x > 0).mT, y, x[:, ::-1].mT)]
    shapes = [
        (rows, columns if width == "columns" else width) for rows, columns in [(1, 1), (16, 32), (5, 47), (1003, 9)]
    ]
    agree(
        [x, y], outputs, *([(9 * normal(2, *each)).astype(dtype) for each in (shape[::-1], shape)] for shape in shapes)
    )


@pytest.mark.parametrize("rows", [1, 4, 7, 3001])
def test_short_rows_that_are_done_a_few_at_a_time(rows):
    x = gx.input("x", (3, "rows", 21))
    joined = gx.concat([gx.softmax(x[:, ::-1]), x[..., :2], gx.nn.LayerNorm(21)(x)], axis=-1)
    agree([x], [joined, gx.logsumexp(joined, -1)], [normal(3, rows, 21)])


@pytest.mark.parametrize("columns", [1, 2, 4, 5, 9])
def test_products_with_few_columns(columns):
    a, b = gx.input("a", (2, "rows", 70)), gx.input("b", (2, 70, columns))
    y = a @ b
    agree(
        [a, b],
        [y, a[0] @ b[1], *gx.grad(gx.tanh(y).sum(), [a, b])],
        *([normal(2, n, 70) / 9, normal(2, 70, columns)] for n in (1, 90)),
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scalar_loop_is_one_function(reverse):
    xs, rate = gx.input("xs", ("time",)), gx.input("rate", ())

    def step(carry, x):
        a, b, count = carry
        return (b, gx.tanh(rate * a + x * xs[count]), count + 1), a * b

    (a, b, count), ys = gx.scan(step, (rate, -rate, 0), xs, reverse=reverse)
    slope = gx.grad(gx.scan(lambda v, x: (gx.sin(rate * v + x), v), rate, xs, reverse=reverse)[1].sum(), rate)
    function = agree([xs, rate], [a, b, count, ys, slope], *([normal(length), 0.7] for length in (1, 2, 3, 50)))
    loops = [item for item in function.step.program.compute if isinstance(item, Loop)]
    assert len(loops) == 3 and all(loop in function.executor.code.routines for loop in loops)


def test_a_scalar_loop_inside_another():
    xs = gx.input("xs", ("outer", "inner"))
    last, ys = gx.scan(lambda start, row: gx.scan(lambda v, x: (v / 2 + x, v), start, row), 1.0, xs)
    agree([xs], [last, ys, gx.grad(ys.sum(), xs)], [normal(3, 4)], [normal(4, 3)])


@pytest.mark.parametrize(("width", "k"), [(37, 3), (1000, 5), (4001, 20)])
def test_top_k_of_long_rows_keeps_ties_in_order(backend, width, k):
    rng = np.random.default_rng(0)
    rows = np.stack([rng.normal(size=width), rng.integers(0, width // k, width), np.full(width, -np.inf)] * 2)
    rows[3:, [-1, 9]] = np.nan
    x = gx.input("x", ("n", width))
    order = np.argsort(-np.where(np.isnan(rows), np.inf, rows), axis=1, kind="stable")
    np.testing.assert_array_equal(gx.compile([x], gx.top_k(x, k)[1], backend=backend)(rows), order[:, :k])
