import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import graphc as gx
from graphc import nn
from graphc.charlm.alphabet import Alphabet
from graphc.charlm.model import Model
from graphc.charlm.settings import Settings
from graphc.graph import tree

rng = np.random.default_rng(0)
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-9, -1e-5, 70.0, -70.0, 3e10]


class Exported:
    def __init__(self, path, inputs, outputs):
        gx.export_onnx(path, inputs, outputs)
        self.model = onnx.load(path)
        onnx.checker.check_model(self.model, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, options)
        self.inputs, self.outputs = inputs, outputs
        self.ops = [node.op_type for node in self.model.graph.node]

    def __call__(self, *arguments):
        arrays = [np.asarray(a, getattr(x, "dtype", "int64")) for x, a in zip(self.inputs, arguments)]
        return self.session.run(None, {x.name: a for x, a in zip(self.session.get_inputs(), arrays)})

    def agrees(self, *arguments, atol=1e-5):
        expected = gx.compile(self.inputs, tree.leaves(self.outputs), backend="numpy", optimize=False)(*arguments)
        for i, (a, b) in enumerate(zip(self(*arguments), expected, strict=True)):
            assert_allclose(a, b, rtol=1e-5, atol=atol, strict=True, err_msg=f"output {i}")
            assert a.dtype.kind == "f" or np.array_equal(a, b)


@pytest.fixture
def export(tmp_path):
    return lambda inputs, outputs: Exported(tmp_path / "model.onnx", inputs, outputs)


@pytest.mark.parametrize("cell", ["lstm", "gru", "examples/own_cell.py:MinimalGatedUnit"])
def test_the_character_model_at_any_length_and_batch(export, cell, request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    model = Model(Settings(cell=cell, embed=6, hidden=8, layers=2), Alphabet("abcdefg"))
    tokens = gx.input("tokens", ("time", "batch"), "int32")
    carries, logits = model(model.initial(tokens.shape[1]), tokens)
    exported = export([tokens], {"logits": logits, "carries": carries})
    assert exported.ops.count("Loop") == 2
    assert exported.session.get_outputs()[0].shape == ["time", "batch", len(model.alphabet)]
    for shape in [(40, 3), (1, 1), (0, 2), (5, 0), (0, 0)]:
        exported.agrees(rng.integers(0, 7, shape))


def test_a_convolutional_network(export):
    block = nn.Residual(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm(4), gx.relu)
    layers = nn.Conv2d(1, 4, 3, stride=2), block, lambda x: nn.max_pool2d(x, 2), nn.Dropout(0.5)
    model = nn.Sequential(*layers, lambda x: x.mean((1, 2)), nn.Linear(4, 10), gx.log_softmax)
    images = gx.input("images", ("batch", "height", "width", 1))
    gx.compile([images], model(images, training=True), backend="numpy")(rng.normal(3, 2, (8, 9, 9, 1)))
    exported = export([images], model(images, training=False))
    assert "LogSoftmax" in exported.ops
    for shape in [(3, 12, 12, 1), (1, 7, 16, 1), (0, 8, 8, 1)]:
        exported.agrees(rng.normal(size=shape))


def test_a_transformer_with_padding_and_empty_sequences(export):
    tokens, lengths = gx.input("tokens", ("time", "batch"), "int32"), gx.input("lengths", ("batch",), "int32")
    x = nn.Embedding(11, 8)(tokens) + nn.sinusoidal_positions(tokens.shape[0], 8)
    for _ in range(2):
        x = x + nn.MultiheadAttention(8, 2)(nn.LayerNorm(8)(x), lengths=lengths, causal=True)
        x = nn.Residual(nn.LayerNorm(8), nn.Linear(8, 16), nn.gelu, nn.Linear(16, 8))(x)
    exported = export([tokens, lengths], nn.Linear(8, 11)(x))
    assert exported.ops.count("Softmax") == 2
    for time, given in [(9, [9, 4, 0]), (1, [1]), (0, [0, 0])]:
        exported.agrees(rng.integers(0, 11, (time, len(given))), given)


def test_loops_of_every_kind_and_their_gradients(export):
    xs, w, n = gx.input("xs", ("time", "batch", 2)), gx.param(rng.normal(size=(2, 2))), gx.size("n")

    def outer(h, x):
        h, inner = gx.scan(lambda c, row: (gx.tanh(c @ w + row), c), h, x, reverse=True)
        return h, inner

    last, ys = gx.scan(outer, gx.ones(2), xs)
    halved = gx.while_loop(lambda a: a > 1, lambda a: a / 2, xs.size * 1.0, max_steps=n)
    exported = export([xs, n], (last, ys, halved, gx.grad(last.sum() + (ys * ys).sum(), (w, xs))))
    for shape, steps in [((4, 3, 2), 9), ((1, 1, 2), 0), ((0, 3, 2), 1), ((3, 0, 2), 2)]:
        exported.agrees(rng.normal(size=shape), steps)


def test_views_lookups_and_arithmetic_on_sizes(export):
    x, i = gx.input("x", ("n", 4)), gx.input("i", ("k",), "int32")
    views = x[1:], x[:-3], x[::-1], x[-2::-2, ::3], x[:3], gx.roll(x, 2, 0), gx.tile(x.T, (2, 1)), gx.pad(x, 1)
    changed = x[i], x.at[i].add(1.0), x.at[i].set(x[i[::-1]]), gx.one_hot(i % 4, 4), gx.cumulative_sum(x, 0)
    changed += (gx.grad(gx.sin(changed[2]).sum(), x),)
    exported = export([x, i], (views, changed, gx.top_k(x, 2), x.argmin(1), gx.eye(x.shape[0] // 2), x, 1.5))
    for n, indices in [(7, [0, -1, 3, 3]), (2, [1]), (1, []), (0, [])]:
        exported.agrees(rng.normal(size=(n, 4)), indices)


def test_gradients_of_slices_that_turn_out_empty(export):
    x = gx.input("x", ("n", 2))
    first = gx.grad(sum(gx.sin(part).sum() for part in (x[1::3], x[-2::-2], x[:3], x[2:-1])), x)
    exported = export([x], (first, gx.grad(gx.sin(first).sum(), x)))
    for n in (0, 1, 2, 8):
        exported.agrees(rng.normal(size=(n, 2)))


def test_floating_ops_at_special_values(export):
    x, y = gx.input("x", ("n",)), gx.input("y", ("n",))
    unary = "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor isfinite isnan log log1p negative"
    unary += " relu round sigmoid sign signbit sin sinh softplus sqrt tan tanh trunc"
    binary = "add atan2 copysign divide floor_divide hypot less_equal logaddexp maximum minimum not_equal pow remainder"
    outputs = [getattr(gx, name)(x) for name in unary.split()] + [getattr(gx, name)(x, y) for name in binary.split()]
    pairs = gx.stack([x, y], 1)
    outputs += [op(pairs, 1) for op in (gx.max, gx.min, gx.argmax, gx.sum, gx.softmax, gx.log_softmax, gx.logsumexp)]
    outputs += [x.astype(dtype) for dtype in ("int32", "int64", "bool", "float64")] + [gx.where(x > 0, y > 0, x < y)]
    export([x, y], outputs).agrees(*(grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL)), atol=1e-6)
    export([x], (gx.log1p(x), gx.expm1(x))).agrees([1e-9, -3e-7, 2e-4], atol=0)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_ops_at_their_limits(export, dtype):
    x, y = gx.input("x", ("n",), dtype), gx.input("y", ("n",), dtype)
    values = [np.iinfo(dtype).min, np.iinfo(dtype).max, -7, -1, 0, 1, 3, 30, 31, 32, 63, 64]
    outputs = x // y, x % y, x << y, x >> y, x & y, x | y, ~x, gx.relu(x), gx.maximum(x, y), gx.minimum(x, y), abs(x)
    outputs += tuple(op(gx.stack([x, y], 1), 1) for op in (gx.max, gx.min))
    export([x, y], outputs).agrees(*(grid.ravel() for grid in np.meshgrid(values, values)))


def test_names_and_present_values_are_kept(export):
    w, twin, x = gx.param([1.0], "w"), gx.param([2.0], "w"), gx.input("Add", ("n",))
    w.value = [5.0]
    exported = export([x], {"y": x * w + twin + gx.state([1.0], "y"), "pair": (x, None, x)})
    assert [y.name for y in exported.session.get_outputs()] == ["y", "pair.0", "pair.2"]
    assert {"w", "w_1"} <= {each.name for each in exported.model.graph.initializer}
    assert exported([2])[0] == 13


def test_bad_data_fails_there_too(export):
    x, y, i = gx.input("x", ("n", 2)), gx.input("y", ("n", 2)), gx.input("i", (1,), "int32")
    z = gx.input("z", ("m",))
    exported = export([x, y, i, z], (x + y, x[i * 0, i], x[:, 0] * z))
    data = np.ones((3, 2))
    exported.agrees(data, data, [1], [1, 2, 3])
    for arguments, message in [
        ((data, data, [2], [1, 2, 3]), "out of range for an axis of size 2 .at test_export.py"),
        ((data, data[:1], [1], [1, 2, 3]), "the size n of the input 'y'"),
        ((data, data, [1], [1]), "cannot broadcast"),
    ]:
        with pytest.raises(Exception, match=message):
            exported(*arguments)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: gx.host_call(np.sort, x, like=x), r"the host_call of sort \(at test_export.py:\d+\)"),
        (lambda x: gx.debug.print(x), r"gx.debug.print \(at test_export.py"),
        (lambda x: nn.dropout(x, 0.5, training=True), r"a random draw \(at test_export.py.*training=False"),
        (lambda x: gx.erf(x.astype("float64")), r"erf in float64 \(at test_export.py"),
        (lambda x: x + gx.input("other", ()), "'other'.*not among"),
        (lambda x: {"x": x}, "distinct names"),
        (lambda x: [], "at least one output"),
    ],
)
def test_what_cannot_be_exported_is_named_and_the_old_file_stays(tmp_path, build, message):
    path, x = tmp_path / "model.onnx", gx.input("x", (3,))
    path.write_text("old")
    with pytest.raises(gx.GraphcError, match=message):
        gx.export_onnx(path, [x], build(x))
    assert path.read_text() == "old"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_are_exact_at_powers_of_their_base(export, dtype):
    x, limits = gx.input("x", ("n",), dtype), np.finfo(dtype)
    exported = export([x], (gx.log2(x), gx.log10(x)))
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    assert np.array_equal(exported(np.ldexp(1.0, exponents))[0], exponents)
    exponents = np.arange(int(np.log10(limits.tiny)), int(np.log10(limits.max)) + 1)
    assert np.array_equal(exported([float(f"1e{k}") for k in exponents])[1], exponents)
    exported.agrees([*SPECIAL, 1 + 1e-6, limits.max, limits.tiny / 3], atol=0)


def test_integer_powers_and_formulas_of_sizes(export):
    x, y, n = gx.input("x", ("m",), "int64"), gx.input("y", ("m",), "int64"), gx.size("n")
    exported = export([x, y, n], (x**y, x.sum(), n**3, gx.ones((), "float64") / n**5, x.astype("int32") + n * n))
    exported.agrees([3, -7, 2, 2**60 + 1], [64, 2**62 + 12345, 2**20, 1], 50_001, atol=0)


def test_float32_sums_count_on_where_float32_cannot(export):
    x, indices, w = gx.input("x", ("n", 2)), gx.input("indices", ("n",), "int64"), gx.param(np.ones(2))
    last = gx.scan(lambda h, row: (gx.maximum(h, 0) + w * row, None), gx.zeros(2), x)[0]
    exported = export([x, indices], (x.sum(0), gx.zeros((1, 2)).at[indices].add(x)[0], gx.grad(last.sum(), w)))
    data = np.ones((102, 2))
    data[[0, -1]] = 2**24
    assert np.array_equal(exported(data, np.zeros(102)), np.full((3, 2), 2**25 + 100))
