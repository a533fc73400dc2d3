"""The public ops against NumPy itself, on seeded extreme values. A fault that all backends share shows only here.

NumPy is given the types that docs/semantics.md promises: floats are float32 unless a tensor is float64.
"""

import itertools

import numpy as np
import pytest

import graphc as gx

DTYPES = ["bool", "int32", "int64", "float32", "float64"]
EDGES = [0, 1, -1, 2, -3, 31, 64, 2**24 + 1, 2**31 - 1, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63)]
FRACTIONS = [-0.0, 0.1, 0.5, 1.5, -2.5, 1e-30, 1e30, 2.0**24, np.inf, -np.inf, np.nan]
SCALARS = [True, 3, -2, 2**24 + 1, 2**40 + 1, 0.1, 2.0**24]
SIZE = 50_001**2

FLOATING = """sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh reciprocal
    divide atan2 copysign hypot logaddexp"""
SAME_TYPE = """negative positive abs sign square floor ceil trunc round add subtract multiply floor_divide remainder pow
    maximum minimum"""
TESTS = """isnan isinf isfinite signbit logical_not equal not_equal less less_equal greater greater_equal logical_and
    logical_or logical_xor"""
BITS = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
ELEMENTWISE = f"{FLOATING} {SAME_TYPE} {TESTS} {BITS}".split()
UNARY, BINARY = ([op for op in ELEMENTWISE if getattr(getattr(np, op), "nin", 1) == count] for count in (1, 2))

OTHERS = [
    *(f"xp.{op}(a, axis={axis})" for op in ("sum", "mean", "var", "std", "max", "min") for axis in (None, 0, 1)),
    *(f"xp.{op}(a, axis=1)" for op in ("argmax", "argmin", "any", "all", "count_nonzero", "cumulative_sum")),
    *("xp.prod(a[:2], axis=0)", "xp.cumulative_prod(a[:2], axis=0)", "norm(a, axis=1)", "norm(a, ord=1, axis=0)"),
    *("xp.clip(a, 2, 2**24 + 1)", "xp.where(a > a[0], a, 2**40 + 1)", "xp.concat([a, a])", "xp.stack([a, a])"),
    *("xp.pad(a, 1, constant_values=1)", "xp.tril(a)", "xp.triu(a)", "xp.roll(a, 2**40 + 1)", "xp.flip(a)"),
    *("xp.repeat(a, 2, 0)", "xp.tile(a, 2)", "xp.take(a, [4, -1])", "xp.full_like(a, 1)", "a.astype('float64')"),
    *("xp.outer(a[0], a[1])", "xp.arange(2**40, 2**40 + a.size, 7)", "xp.eye(a.shape[0], k=-1)"),
    *("xp.linspace(0, 147, 3 * a.size + 5, dtype='int64')", "xp.linspace(-9, 2, a.size, dtype='int32')"),
    *("xp.linspace(2**40 + 1, 2**40 + 1, a.size, dtype='int64')", "xp.arange(a.size) * a.size**9"),
    *("a.astype('float64') / 10**30", "a.astype('float64') * 0.1", "xp.multiply(100_000, 100_000)"),
    "xp.square(np.array([100_000]))",
]
PRODUCTS = ["a @ a.T", "xp.tensordot(a, a)", "xp.einsum('ij,kj->ik', a, a)"]


def extremes(rng, dtype, count=24):
    if dtype == "bool":
        return np.array([False, True])
    if dtype.startswith("int"):
        limits = np.iinfo(dtype)
        drawn = rng.integers(limits.min, limits.max, count) >> rng.integers(0, limits.bits, count)
        return np.array([*(edge for edge in EDGES if limits.min <= edge <= limits.max), *drawn], dtype)
    return np.array([*EDGES, *FRACTIONS, *rng.normal(size=count) * 10 ** rng.uniform(-6, 9, count)], dtype)


def promised_type(op, operands):
    """The type that the op computes in."""
    ranks = [DTYPES.index(x.dtype.name) for x in operands if isinstance(x, np.ndarray | np.int64)]
    ranks += [3 if isinstance(x, float) else 1 + (abs(x) >= 2**31) for x in operands if type(x) in (int, float)]
    return DTYPES[max(3 if op in FLOATING.split() else 1, *ranks)]


def by_numpy(op, *operands):
    """None where the op is an error."""
    dtype = promised_type(op, operands)
    integers = any(isinstance(x, np.ndarray) and x.dtype.kind == "i" for x in operands)
    if op in TESTS.split() and integers and dtype == "float32":
        dtype = "float64"
    with np.errstate(all="ignore"):
        try:
            return getattr(np, op)(*(np.asarray(x).astype(dtype) for x in operands))
        except (TypeError, ValueError):
            return None


def assert_agree(found, expected, label):
    assert found.shape == expected.shape, label
    if found.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, err_msg=label)
        return
    limits = np.finfo(found.dtype)
    with np.errstate(over="ignore"):
        expected = expected.astype(found.dtype)
    atol = limits.eps if label.startswith("logaddexp") else limits.tiny  # near 0 its two terms cancel, in NumPy too
    np.testing.assert_allclose(found, expected, rtol=8 * limits.eps, atol=atol, err_msg=label)


def check_elementwise(backend, ops, choices, feed):
    """`choices` holds tuples of (operand, its value)."""
    cases = {}
    for op, choice in itertools.product(ops, choices):
        operands, values = zip(*choice)
        if (expected := by_numpy(op, *values)) is not None:
            cases[f"{op}{operands}"] = getattr(gx, op)(*operands), expected
    results = gx.compile(list(feed), [tensor for tensor, _ in cases.values()], backend=backend)(*feed.values())
    for found, (label, (_, expected)) in zip(results, cases.items()):
        assert (found.dtype.kind == "f") == (expected.dtype.kind == "f"), label
        assert_agree(found, expected, label)


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise_ops_on_tensors(backend, dtype):
    data = extremes(np.random.default_rng(0), dtype)
    x, y = gx.input("x", ("n",), dtype), gx.input("y", (len(data), 1), dtype)
    check_elementwise(backend, UNARY, [[(x, data)]], {x: data})
    check_elementwise(backend, BINARY, [[(x, data), (y, data[:, None])]], {x: data, y: data[:, None]})


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_with_other_types_python_scalars_and_sizes(dtype):
    """Promotion happens before any backend is chosen."""
    rng, size = np.random.default_rng(1), gx.size("size")
    x, data = gx.input("x", ("n",), dtype), extremes(rng, dtype)
    columns = {gx.input(other, (f"{other}_rows", 1), other): extremes(rng, other)[:, None] for other in DTYPES}
    others = [*columns.items(), *zip(SCALARS, SCALARS), (size, np.int64(SIZE))]
    choices = [pair for other in others for pair in itertools.permutations([(x, data), other])]
    check_elementwise("numpy", BINARY, choices, {x: data, size: SIZE, **columns})


@pytest.mark.parametrize(("dtype", "named"), [*zip(DTYPES, itertools.cycle([False, True])), ("int64", True)])
def test_other_ops_on_large_values_that_lie_close_together(backend, dtype, named):
    centre = {"bool": 0, "int32": 2**31 - 9, "int64": 2**40, "float32": 2**12, "float64": 2**26}[dtype]
    data = (centre + np.random.default_rng(2).integers(0, 2 if dtype == "bool" else 9, (4, 8))).astype(dtype)
    a, cases = gx.input("a", ("n", "m") if named else data.shape, dtype), OTHERS + PRODUCTS * (dtype != "bool")
    outputs = [eval(case, {"xp": gx, "np": np, "a": a, "norm": gx.norm}) for case in cases]
    for case, found in zip(cases, gx.compile([a], outputs, backend=backend)(data)):
        wide = data.astype("int64") if "2**40" in case and dtype == "int32" else data
        assert_agree(found, eval(case, {"xp": np, "np": np, "a": wide, "norm": np.linalg.vector_norm}), case)


def test_integers_compare_with_python_ints_of_any_length(backend):
    x = gx.input("x", (2,), "int64")
    results = gx.compile([x], [x < 2**63, x != 2**63, x > -(10**400)], backend=backend)([2**63 - 1, -(2**63)])
    assert np.all(results)
