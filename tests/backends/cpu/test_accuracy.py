"""The generated math against wider arithmetic, in units in the last place."""

import math

import numpy as np
import pytest

import graphc as gx
from graphc_kernels.cpu import libm

REFERENCES = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))),
    "erf": lambda x: np.vectorize(math.erf)(x.astype(np.float64)),
}


def arguments(dtype):
    """Every exponent, the busy range near 0, and the edges of overflow."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    anywhere = rng.integers(0, 256, 60_000 * limits.dtype.itemsize, np.uint8).view(dtype)
    edges = [np.log(limits.max), np.log(limits.tiny), -1, 1]
    near = [rng.normal(0, scale, 30_000) for scale in (0.5, 3, 40)] + [rng.normal(at, 0.3, 3000) for at in edges]
    x = np.concatenate([anywhere, np.concatenate(near).astype(dtype), np.array([limits.tiny, limits.max], dtype)])
    return np.concatenate([x[np.abs(x) >= limits.tiny], np.array([0, np.inf, -np.inf, np.nan, -1, 1], dtype)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_within_four_ulp_down_to_the_smallest_normal_result(backend, dtype):
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype).nmant:
        pytest.skip("this platform has no wider type to compare with")
    x, values = gx.input("x", ("n",), dtype), arguments(dtype)
    results = gx.compile([x], {name: getattr(gx, name)(x) for name in REFERENCES}, backend=backend)(values)
    for name, reference in REFERENCES.items():
        with np.errstate(all="ignore"):
            exact = reference(values.astype(np.longdouble))
            rounded = exact.astype(dtype)
            error = np.abs(results[name] - exact) / np.spacing(np.abs(rounded))
        special, tiny = ~np.isfinite(rounded), np.abs(exact) < np.finfo(dtype).tiny
        np.testing.assert_array_equal(results[name][special], rounded[special], name)
        assert (np.abs(results[name][tiny]) <= np.finfo(dtype).tiny).all(), name
        ordinary = ~special & ~tiny & (np.abs(rounded) < np.finfo(dtype).max)
        assert error[ordinary].max() <= 4, (name, values[ordinary][error[ordinary].argmax()])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("vectors", [True, False])
def test_the_c_librarys_functions_with_and_without_their_vector_forms(dtype, vectors, monkeypatch):
    if not vectors:
        monkeypatch.setattr(libm, "_exists", lambda symbol: False)
    x, y = (gx.input(name, ("n",), dtype) for name in "xy")
    values = arguments(dtype)[::7]
    unary = ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
    operands = dict.fromkeys(unary, 1) | {"pow": 2, "atan2": 2}
    function = gx.compile([x, y], {name: getattr(gx, name)(*(x, y)[:count]) for name, count in operands.items()})
    pair = values, np.roll(values, 1)
    for name, result in function(*pair).items():
        with np.errstate(all="ignore"):
            exact = getattr(np, name)(*(each.astype(np.longdouble) for each in pair[: operands[name]])).astype(dtype)
        limits = np.finfo(dtype)
        np.testing.assert_allclose(result, exact, rtol=4 * limits.eps, atol=limits.tiny, err_msg=name)


def test_a_function_gives_the_same_bits_for_a_scalar_and_in_any_lane():
    x, values = gx.input("x", ("n",)), arguments(np.float32)[::97]
    one_by_one = gx.scan(lambda last, each: (gx.sin(each), last), x[0], x)[1]
    whole, shifted, scalars = gx.compile([x], [gx.sin(x), gx.sin(x[::-1])[::-1], one_by_one])(values)
    np.testing.assert_array_equal(shifted, whole)
    np.testing.assert_array_equal(scalars[1:], whole[:-1])


def test_a_value_that_is_computed_twice_comes_out_the_same(backend):
    """If one copy of `3.3 * x` were fused into the subtraction, its rounding error alone would overflow exp."""
    x, values = gx.input("x", ("n", 40)), np.random.default_rng(0).normal(0, 1e12, (50, 40))
    result = gx.compile([x], gx.softmax(3.3 * x), backend=backend)(values)
    np.testing.assert_array_equal(result, np.eye(40)[values.argmax(1)])
