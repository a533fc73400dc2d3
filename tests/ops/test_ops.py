"""Each op against NumPy: its value, and its gradient against central differences of the NumPy function."""

import itertools
import math
import pathlib
import re
import types

import numpy as np
import pytest

import graphc as gx
from batches import Batch, central_differences


def _logsumexp(x, axis=None, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def _top_k(x, k, axis=-1):
    indices = np.take(np.argsort(-x, axis, kind="stable"), range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def _put(x, key, values):
    if isinstance(x, gx.Tensor):
        return x.at[key].set(values)
    x = x.copy()
    x[key] = values
    return x


def _add(x, key, values):
    if isinstance(x, gx.Tensor):
        return x.at[key].add(values)
    x = x.copy()
    np.add.at(x, key, np.broadcast_to(values, x[key].shape))
    return x


# NumPy, with the ops that it lacks or spells differently.
NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in dir(gx) if hasattr(np, name) and not name.startswith("_")},
    relu=lambda x: np.maximum(x, 0),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    softplus=lambda x: np.logaddexp(x, 0),
    log_sigmoid=lambda x: -np.logaddexp(-x, 0),
    rsqrt=lambda x: 1 / np.sqrt(x),
    erf=np.vectorize(math.erf),
    logsumexp=_logsumexp,
    softmax=lambda x, axis=-1: np.exp(x - _logsumexp(x, axis, True)),
    log_softmax=lambda x, axis=-1: x - _logsumexp(x, axis, True),
    norm=lambda x, ord=2, **options: np.linalg.vector_norm(x, ord=ord, **options),
    one_hot=lambda labels, classes: np.eye(classes)[labels],
    top_k=_top_k,
)

OPS = {name for name, value in vars(gx).items() if re.fullmatch(r"graphc\.ops\.\w+", getattr(value, "__module__", ""))}

RNG = np.random.default_rng(0)
FLOATS = {
    "s": RNG.normal(size=()),
    "v": RNG.normal(size=4),
    "w": RNG.normal(size=4),
    "a": RNG.normal(size=(3, 4)),
    "b": RNG.normal(size=(3, 4)),
    "c": RNG.normal(size=(3, 1)),
    "m": RNG.normal(size=(4, 5)),
    "q": RNG.normal(size=(4, 4)),
    "t": RNG.normal(size=(2, 3, 4)),
    "r": RNG.normal(size=(2, 4, 5)),
    "p": RNG.uniform(0.2, 3, (3, 4)),  # positive
    "u": RNG.uniform(-0.9, 0.9, (3, 4)),
}
FLOATS = {name: np.array(array, np.float32).astype(np.float64) for name, array in FLOATS.items()}
OTHERS = {
    "i": np.array([[7, -3, 0, 2], [-8, 5, 1, -1], [3, 3, -6, 4]]),
    "j": np.array([2, -3, 1, 5]),
    "k": np.array([1, 0, -1, 1, -2]),  # indices that suit any axis
    "l": np.array([[1], [0]]),
    "z": np.array(-1),
    "y": np.array([[True, False, True, True], [False] * 4, [True] * 4]),
    "e": np.array([True, False, False, True]),
}

ANY_REAL = [
    *("abs", "negative", "positive", "square", "reciprocal", "exp", "expm1", "tanh", "sigmoid", "erf", "sin", "cos"),
    *("tan", "atan", "sinh", "cosh", "asinh", "relu", "softplus", "log_sigmoid", "floor", "ceil", "trunc", "round"),
    *("sign", "signbit", "isnan", "isinf", "isfinite"),
]
PAIRS = [
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "atan2", "copysign", "maximum"),
    *("minimum", "hypot", "logaddexp"),
]
COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
REDUCTIONS = ["sum", "prod", "mean", "var", "std", "max", "min", "logsumexp", "norm"]

CASES = {
    "unary": [
        *(f"xp.{name}(a)" for name in ANY_REAL),
        *(f"xp.{name}(p)" for name in ("sqrt", "rsqrt", "log", "log1p", "log2", "log10")),
        *("xp.asin(u)", "xp.acos(u)", "xp.atanh(u)", "xp.acosh(p + 1)", "-a", "+a", "abs(a)"),
    ],
    "binary": [
        *(f"xp.{name}(a, v)" for name in PAIRS + COMPARISONS),
        *("c + v", "2 - a", "a * s", "1 / p", "a // 0.3", "a % -0.7", "2.5 % p", "xp.pow(p, a)", "2 ** a"),
        *(f"p ** {power}" for power in (0, 1, 2, 3, 4, 7, 0.5, -0.5, -1, -2, 1.5)),
        *("a ** 5", "xp.where(y, a, v)", "xp.where(a > 0, 1.5, c)", "xp.clip(a, -0.5, 0.5)", "a.clip(None, v)"),
        *("a * i", "a + y", "a * np.arange(4)", "np.arange(4.0) - a", "a / a.shape[0]", "a * a.shape[1] ** -0.5"),
    ],
    "integer": [
        *(f"i {op} j" for op in ("+", "-", "*", "/", "//", "%", "&", "|", "^", "<", "<=", ">", ">=", "==", "!=")),
        *("i << abs(j)", "i >> abs(j)", "i ** abs(j)", "i ** 3", "2 ** abs(j)", "-i", "~i", "xp.sign(i)", "xp.relu(i)"),
        *("y & e", "y | e", "y ^ e", "~y", "y * e", "y == e", "xp.maximum(y, e)", "xp.minimum(i, j)", "xp.floor(i)"),
        *("xp.logical_and(i, e)", "xp.logical_or(y, i)", "xp.logical_xor(y, e)", "xp.logical_not(i)", "i @ j"),
        *("xp.bitwise_and(i, 6)", "xp.bitwise_or(i, 6)", "xp.bitwise_xor(i, 6)", "xp.bitwise_invert(j)"),
        *("xp.bitwise_left_shift(i, 2)", "xp.bitwise_right_shift(i, 1)", "xp.astype(a * 3, 'int32')"),
        *("i.astype('bool')", "y.astype('int64')", "i.astype('float64')", "i.sum(0)", "y.sum()", "i.prod(1)"),
        *("i.max(1)", "y.min(1)", "i.mean()", "i.cumsum(1)", "xp.any(y, 1)", "xp.all(y, 1)", "i.all()"),
        *("xp.count_nonzero(i, axis=0)", "i.argmax(1)", "y.argmin(1)", "xp.top_k(i, 2)[1]", "i.T @ i"),
    ],
    "reductions": [
        *(f"xp.{name}(t, axis={axis})" for name in REDUCTIONS for axis in (None, 1)),
        *(f"xp.{name}(t, axis=(0, -1), keepdims=True)" for name in REDUCTIONS),
        *(f"xp.norm(a, {order}, axis=1)" for order in ("0", "1", "3", "np.inf", "-np.inf")),
        *("xp.var(a, axis=0, correction=1)", "xp.sum(s)", "xp.sum(a, axis=())", "xp.sum(c, axis=1)"),
    ],
    "rows": [
        *(f"xp.{name}(t, {axis})" for name in ("softmax", "log_softmax") for axis in (-1, 0, (0, 2))),
        *("xp.argmax(t)", "xp.argmin(t, 1)", "xp.argmax(t, 0, keepdims=True)", "xp.top_k(a, 2)[0]"),
        *("xp.top_k(t, 3, 1)[1]", "xp.cumulative_sum(v)", "xp.cumulative_sum(t, axis=1, include_initial=True)"),
        *("xp.cumulative_prod(a, axis=-1)", "a.cumsum()"),
    ],
    "products": [
        *("a @ m", "a @ v", "v @ m", "v @ w", "t @ m", "t @ r", "a @ r", "t @ v", "v @ r", "a.T @ b", "a @ b.T"),
        *("xp.matmul(t[:, None], r)", "c @ c.T", "xp.vecdot(a, v)", "xp.vecdot(a, b, axis=0)", "xp.outer(v, c)"),
        *("xp.tensordot(t, a)", "xp.tensordot(t, r, ([0, 2], [0, 1]))", "xp.tensordot(v, w, 0)"),
    ],
    "einsum": [
        *("xp.einsum('ij,jk', a, m)", "xp.einsum('bij,bjk->kbi', t, r)", "xp.einsum('ii->i', q)", "xp.einsum('ii', q)"),
        *("xp.einsum('ji', a)", "xp.einsum('...j,j->...', t, v)", "xp.einsum('i,ij,j', v, q, w)"),
        *("xp.einsum('ij,ij->ij', a, c)", "xp.einsum('bij,kl->bl', t, m)", "xp.einsum('...ij,...jk', a, r)"),
    ],
    "shapes": [
        *("xp.reshape(t, (-1, 4))", "t.reshape(t.shape[0], -1)", "t.reshape(6, 4)", "t.flatten()", "t.T", "t.mT"),
        *("xp.permute_dims(t, (1, 2, 0))", "xp.swapaxes(t, 0, 1)", "xp.moveaxis(t, (0, 1), (2, 0))"),
        *("xp.matrix_transpose(t)", "xp.expand_dims(a, (0, 2))", "xp.squeeze(c)", "xp.squeeze(c[None], 0)"),
        *("xp.broadcast_to(c, t.shape)", "xp.broadcast_arrays(c, v)[1]", "xp.concat([a, c, b], axis=-1)"),
        *("xp.concat([a, q])", "xp.concat([a, v], axis=None)", "xp.stack([a, b], axis=1)", "xp.flip(t)"),
        *("xp.unstack(t.reshape(2, -1))[1]", "xp.split(a, 2, 1)[1]", "xp.split(a, [1, 3], -1)[1]", "xp.flip(a, 1)"),
        *("xp.roll(a, 5)", "xp.roll(a, (1, -1), (0, 1))", "xp.repeat(a, 2, 1)", "xp.repeat(a, [2, 0, 1], 0)"),
        *("xp.tile(a, (2, 1, 2))", "xp.pad(a, 1)", "xp.pad(a, [(0, 2), (1, 0)], constant_values=7)"),
        *("xp.tril(a)", "xp.triu(t, 1)", "xp.take(a, k, 1)", "xp.take(a, l)", "xp.take_along_axis(a, i % 4, 1)"),
        *("xp.take_along_axis(a, k[None, :1], 0)", "xp.one_hot(abs(k), 3)", "xp.one_hot(l, a.shape[0]) @ a"),
    ],
    "creation": [
        *("xp.zeros(a.shape)", "xp.ones((2, v.shape[0]), 'int32')", "xp.full(a.shape, 2.5)", "xp.zeros_like(i)"),
        *("xp.ones_like(y)", "xp.full_like(a, 3)", "xp.arange(v.shape[0])", "xp.arange(a.size, 1, -5)"),
        *("xp.arange(0, 1, 0.25)", "xp.linspace(-1, 2, v.shape[0])", "xp.linspace(0, 1, 5, endpoint=False)"),
        *("xp.eye(a.shape[0], a.shape[1], 1)", "xp.asarray([[s, 2], [v[0], s]])", "xp.asarray([1, 2]) + z"),
    ],
}
KEYS = [
    *("1", "-1", "1, -2", "1, 2, 3", "...", "()", "None", ":, None, 1", "..., None", "..., 0", "1:", ":-1", "::-1"),
    *(":, ::2", "..., 3:0:-2", ":, -9:9", ":, 2:1", "..., -2::-1", ":, :t.shape[0]", "t.shape[0] - 1", "..., 1:-1"),
    *("k", "z", "l", "[1, 0, 1]", ":, k", "..., l", "k, k", "l, k", "k, :, k", ":, l, k", "l, ..., k", "1, :, k"),
    *(":, 1, k", "k, None, k", "None, k, 1:", "z, 1:, z", "k, k, ..., k", "np.array(1), ::-1", ":, [[0], [2]], [1, 3]"),
]
CASES["slices"] = [f"t[{key}]" for key in KEYS[:21]]
CASES["lookups"] = [f"t[{key}]" for key in KEYS[21:]]
CASES["changes"] = [
    f"{change}(t, np.s_[{key}], {values})"
    for change in ("put", "add")
    for key, values in [("1", "a"), ("..., ::2", "s"), ("k", "v"), ("k, k", "r[0].T"), (":, l, k", "m[0]"), ("z", "2")]
]


def _evaluate(case, xp, values):
    return eval(case, {"xp": xp, "np": np, "put": _put, "add": _add, **values})


def _add_case(batch, case, tensors):
    result, expected = _evaluate(case, gx, tensors), np.asarray(_evaluate(case, NUMPY, FLOATS | OTHERS))
    assert result.dtype.kind == expected.dtype.kind, case
    tolerance = 1e-12 if result.dtype == "float64" else 2e-5
    batch.expect(result, expected, case, rtol=tolerance, atol=tolerance)
    used = [name for name in compile(case, "", "eval").co_names if name in FLOATS]
    if result.dtype.kind != "f" or not used:
        return
    weights = np.cos(np.arange(expected.size)).reshape(expected.shape)

    def score(*arrays):
        return (_evaluate(case, NUMPY, FLOATS | OTHERS | dict(zip(used, arrays))) * weights).sum()

    seeds = gx.cos(gx.arange(result.size, dtype=result.dtype)).reshape(result.shape)
    gradients = gx.vjp(result, [tensors[name] for name in used], seeds)
    numeric = central_differences(score, [FLOATS[name].copy() for name in used])
    batch.expect(gradients, numeric, f"the gradient of {case}", rtol=max(tolerance, 1e-6), atol=max(tolerance, 1e-7))


def _check_group(group, backend, dtype, named, optimize=True):
    batch = Batch(backend, optimize)
    tensors = {name: batch.input(array, dtype, named) for name, array in FLOATS.items()}
    tensors |= {name: batch.input(array, named=named) for name, array in OTHERS.items()}
    for case in CASES[group]:
        _add_case(batch, case, tensors)
    batch.run()


@pytest.mark.parametrize("group", CASES)
@pytest.mark.parametrize(("dtype", "named"), [("float32", False), ("float64", True)])
def test_values_and_gradients(backend, group, dtype, named):
    _check_group(group, backend, dtype, named)


@pytest.mark.parametrize("group", CASES)
def test_values_and_gradients_unoptimised(group):
    _check_group(group, "numpy", "float64", named=False, optimize=False)


def test_every_public_op_has_a_case():
    text = " ".join(itertools.chain(*CASES.values()))
    tested_elsewhere = {"input", "size", "param", "state", "constant", "stop_gradient", "host_call"}
    assert {name for name in OPS if f"xp.{name}(" not in text} == tested_elsewhere


def test_every_public_op_is_in_the_manual():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "api.md").read_text()
    assert not OPS - set(re.findall(r"`(\w+)[`(]", page))


def test_elementwise_ops_on_special_values(backend):
    values = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 3])
    batch = Batch(backend)
    x, column = batch.input(values), batch.input(values[:, None])
    with np.errstate(all="ignore"):
        for name in [*ANY_REAL, "sqrt", "log", "log1p", "asin", "acos", "acosh", "atanh"]:
            batch.expect(getattr(gx, name)(x), getattr(NUMPY, name)(values), name)
        for name in [*PAIRS, *COMPARISONS, "pow"]:
            batch.expect(getattr(gx, name)(column, x), getattr(NUMPY, name)(values[:, None], values), name)
    batch.run()


def test_integer_edges(backend):
    batch, low, high = Batch(backend), -(2**31), 2**31 - 1
    i = batch.input([7, -7, 0, low])
    batch.expect([i // (i * 0), i % (i * 0)], [[0] * 4, [0] * 4])
    batch.expect(
        [i // batch.input(-1), i % batch.input(-1), i + high], [[-7, 7, 0, low], [0] * 4, [low + 6, high - 7, high, -1]]
    )
    batch.expect([i << batch.input(40), i >> batch.input(40)], [[0] * 4, [0, -1, 0, -1]])
    batch.expect(batch.input([np.nan, np.inf, -1e20, -2.9]).astype("int32"), [0, high, low, -2])
    batch.expect(batch.input([high, high]).sum(), 2 * high)
    batch.expect(batch.input([True, False]).at[[0, 1]].add(True), [True, True])
    batch.run()


@pytest.mark.parametrize("step", [None, 2, -1, -3])
def test_every_slice_of_a_named_size(step):
    ends = [None, 0, 1, 3, -1, -4]
    keys = [slice(start, stop, step) for start in ends for stop in ends]
    x = gx.input("x", ("n",))
    function = gx.compile([x], [(x[key], gx.vjp(x[key], x, x[key])) for key in keys], backend="numpy")
    for size in range(7):
        data = np.arange(1.0, size + 1)
        for key, (part, gradient) in zip(keys, function(data)):
            np.testing.assert_array_equal(part, data[key], err_msg=f"{key} of {size}")
            np.testing.assert_array_equal(gradient, np.where(np.isin(data, data[key]), data, 0))
