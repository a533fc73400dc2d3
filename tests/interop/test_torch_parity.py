"""The value and the gradient of every tensor op, against PyTorch's."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphc as gx

torch = pytest.importorskip("torch")

rng = np.random.default_rng(0)
FLOATS = {
    "x": rng.normal(size=(4, 5)) * 2,
    "y": rng.normal(size=(4, 5)) * 2,
    "v": rng.normal(size=5),
    "p": rng.uniform(0.2, 3, (4, 5)),  # positive
    "u": rng.uniform(-0.9, 0.9, (4, 5)),  # within (-1, 1)
    "t": rng.normal(size=(3, 4, 5)),
    "z": np.array([[0.0, 2, 2, -1, 0], [3, 0, 3, 3, -3]]),  # zeros and ties
}
OTHERS = {"i": np.array([3, 0, -1, 0]), "j": rng.integers(0, 5, (4, 3)), "k": rng.integers(-9, 9, (4, 3))}

# Each case is an expression in graphc's names. One string is the same in PyTorch; a pair gives PyTorch's spelling.
_UNARY = "abs asinh atan ceil cos cosh erf exp expm1 floor negative positive reciprocal relu round sigmoid sign signbit"
_UNARY += " sin sinh square tan tanh trunc ones_like zeros_like tril triu argmax argmin max min mean sum prod"
_BINARY = "add subtract multiply divide floor_divide remainder atan2 copysign hypot logaddexp maximum minimum"
_BINARY += " greater greater_equal less less_equal not_equal"
CASES = [
    *(f"{name}(x)" for name in _UNARY.split()),
    *(f"{name}(p)" for name in ["log", "log1p", "log2", "log10", "sqrt", "rsqrt"]),
    *(f"{name}(u)" for name in ["acos", "asin", "atanh"]),
    *(f"{name}(x, v)" for name in _BINARY.split()),
    *(f"{name}(log(z).detach())" for name in ["isnan", "isinf", "isfinite"]),
    *(f"bitwise_{name}(k, j)" for name in ["and", "or", "xor", "left_shift", "right_shift"]),
    *(f"logical_{name}(j, k)" for name in ["and", "or", "xor"]),
    *(f"{name}(z)" for name in ["abs", "relu", "max", "logical_not", "count_nonzero", "norm"]),
    *(f"{name}(z, 1)" for name in ["prod", "any", "all", "argmax"]),
    *(f"{name}(t, 1)" for name in ["softmax", "log_softmax", "logsumexp", "sum", "mean"]),
    *("acosh(p + 1)", "pow(p, x)", "x ** 3", "p ** -0.5", "2 ** x", "k // 4", "k % -4", "k ** 2", "maximum(z, z * z)"),
    *("clip(x, -1, 1)", "where(x > 0, x, v)", "full_like(x, 2)", "asarray(x > 0)", "tril(t, -1)", "triu(t, 2)"),
    *("matmul(x, y.T)", "x @ v", "v @ v", "t @ y.T", "x @ t.mT", "outer(v, v)", "tensordot(t, x, 2)"),
    *("einsum('bij,kj->kbi', t, x)", "einsum('ii', x @ y.T)", "einsum('...j,j,ij->...i', t, v, x)"),
    *("reshape(t, (-1, 2, 5))", "swapaxes(t, 0, 2)", "moveaxis(t, 0, -1)", "squeeze(t[:1], 0)", "flip(t, (0, 2))"),
    *("broadcast_to(v, (2, 3, 5))", "concat([x, z], 0)", "stack([x, y], 1)", "roll(t, (1, -2), (0, 2))"),
    *(
        "tile(x, (2, 1, 3))",
        "take(x, i)",
        "x[1:, ::2]",
        "t[-1, None, ..., 2]",
        "x[i]",
        "t[:, i, i]",
        "x[i[:, None], j]",
    ),
    *("zeros((2, 3))", "ones((2,))", "full((2,), 1.5)", "eye(3, 4)", "arange(2, 11, 3)", "linspace(0, 1, 5)"),
    ("equal(z, 2)", "eq(z, 2)"),
    ("bitwise_invert(k)", "bitwise_not(k)"),
    ("astype(x, 'int32')", "x.int()"),
    ("softplus(x)", "nn.functional.softplus(x)"),
    ("log_sigmoid(x)", "nn.functional.logsigmoid(x)"),
    ("x * stop_gradient(y)", "x * y.detach()"),
    ("max(z, 1)", "amax(z, 1)"),
    ("min(t, (0, 2), keepdims=True)", "amin(t, (0, 2), keepdim=True)"),
    ("var(t, (0, 1))", "var(t, (0, 1), correction=0)"),
    ("std(x, 1, correction=1)", "std(x, 1)"),
    *((f"norm(x, {p}, 1)", f"linalg.vector_norm(x, {p}, 1)") for p in ["0", "1", "2", "3", "inf", "-inf"]),
    ("cumulative_sum(t, 1)", "cumsum(t, 1)"),
    ("cumulative_prod(z, 1)", "cumprod(z, 1)"),
    ("top_k(t, 2, 1)", "topk(t, 2, 1)"),
    ("vecdot(x, v)", "linalg.vecdot(x, v)"),
    ("permute_dims(t, (2, 0, 1))", "permute(t, (2, 0, 1))"),
    ("matrix_transpose(t)", "t.mT"),
    ("expand_dims(x, 1)", "unsqueeze(x, 1)"),
    ("broadcast_arrays(t, v)", "broadcast_tensors(t, v)"),
    ("split(x, [1, 3], 1)", "tensor_split(x, [1, 3], 1)"),
    ("unstack(t, 1)", "unbind(t, 1)"),
    ("repeat(x, 2, 1)", "repeat_interleave(x, 2, 1)"),
    ("pad(x, [(1, 0), (2, 3)], 0.5)", "nn.functional.pad(x, (2, 3, 1, 0), value=0.5)"),
    ("take_along_axis(x, j, 1)", "take_along_dim(x, j, 1)"),
    ("one_hot(j, 5, 'int64')", "nn.functional.one_hot(j, 5)"),
    ("x.at[i].add(y)", "x.index_put((i,), y, accumulate=True)"),
    ("x.at[i[:2]].set(y[:2])", "x.index_put((i[:2],), y[:2])"),
]
PAIRS = [(case.replace(".detach()", ""), case) if isinstance(case, str) else case for case in CASES]


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def floats_in(expression):
    return sorted(set(re.findall(r"(?<![\w.'])\w\b", expression)) & set(FLOATS))


def weights(shape):
    """A cotangent that tells all elements apart."""
    return np.random.default_rng(1).normal(size=shape)


def by_torch(ours, theirs):
    given = {name: torch.tensor(array, requires_grad=name in FLOATS) for name, array in (FLOATS | OTHERS).items()}
    results = listed(eval(theirs, vars(torch) | given))
    scores = [(y * torch.tensor(weights(y.shape))).sum() for y in results if y.requires_grad]
    if scores and not theirs.startswith("floor_divide"):  # PyTorch refuses where the gradient is simply 0
        sum(scores).backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in map(given.get, floats_in(ours))]
    return [y.detach().numpy() for y in [*results, *gradients]]


def by_graphc(ours, inputs):
    results = listed(eval(ours, vars(gx) | inputs))
    score = sum(((y * weights(y.shape)).sum() for y in results if y.dtype.kind == "f"), gx.zeros(()))
    return [*results, *gx.grad(score, [inputs[name] for name in floats_in(ours)])]


def compare(pairs, dtype, backend, tolerance):
    data = FLOATS | OTHERS
    inputs = {name: gx.input(name, x.shape, dtype if name in FLOATS else "int64") for name, x in data.items()}
    function = gx.compile([*inputs.values()], [by_graphc(ours, inputs) for ours, _ in pairs], backend=backend)
    for pair, found in zip(pairs, function(**data)):
        for a, b in zip(found, by_torch(*pair), strict=True):
            assert (a.shape, a.dtype.kind) == (b.shape, b.dtype.kind), pair[0]
            assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=pair[0])


@pytest.mark.parametrize("pair", PAIRS, ids=[ours for ours, _ in PAIRS])
def test_in_float64_on_the_reference(pair):
    compare([pair], "float64", "numpy", 1e-11)


@pytest.mark.parametrize("part", range(4))
def test_in_float32_on_the_cpu_kernels(part):
    compare(PAIRS[part::4], "float32", "numba", 2e-5)


def test_no_op_is_left_out():
    ops = {name for name, op in vars(gx).items() if re.fullmatch(r"graphc\.ops\.\w+", getattr(op, "__module__", ""))}
    called = {name for ours, _ in PAIRS for name in re.findall(r"(\w+)\(", ours)}
    assert ops - called == {"input", "size", "param", "state", "constant", "host_call"}
