import functools
import math
import tracemalloc

import numpy as np
import pytest

import graphc as gx
from graphc import nn
from toolkit_support import assert_close, noise, run, sigmoid


def test_variables_have_dotted_names_and_appear_once():
    model = nn.Layer()
    model.embed, model.blocks = nn.Embedding(3, 2), [nn.Linear(2, 2, bias=False), {"norm": nn.LayerNorm(2)}]
    model.tied, model.embed.parent = model.embed.weight, model
    assert list(model.variables) == ["embed.weight", "blocks.0.weight", "blocks.1.norm.weight", "blocks.1.norm.bias"]


def test_the_seed_covers_initial_values():
    first = nn.Linear(100, 50).weight.value
    assert first.shape == (100, 50) and 0.099 < abs(first).max() <= 0.1
    assert (nn.Linear(100, 50).weight.value != first).any()
    gx.seed(0)
    assert (nn.Linear(100, 50).weight.value == first).all()


def test_initialisers():
    shape = (3, 3, 20, 40)
    for name, variance in {"xavier": 2 / (180 + 360), "kaiming": 2 / 180}.items():
        for kind in ("uniform", "normal"):
            assert getattr(nn.init, f"{name}_{kind}")(shape).var() == pytest.approx(variance, rel=0.06)
    tall, wide = nn.init.orthogonal((6, 4)), nn.init.orthogonal((4, 6), gain=2)
    assert_close([tall.T @ tall, wide @ wide.T], [np.eye(4), 4 * np.eye(4)])


def test_activations(backend):
    x = np.float32([-100, -2, -0.5, 0, 0.5, 2, 100]).astype(float)
    formulas = {
        nn.leaky_relu: np.maximum(x, 0.01 * x),
        nn.elu: np.where(x > 0, x, np.expm1(x)),
        nn.selu: np.where(x > 0, 1.050701 * x, 1.758099 * np.expm1(x)),
        nn.gelu: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
        functools.partial(nn.gelu, approximate="tanh"): x * sigmoid(np.clip(1.595769 * x + 0.0713548 * x**3, -99, 99)),
        nn.silu: x * sigmoid(x),
        nn.mish: x * np.tanh(np.logaddexp(0, x)),
        nn.hardtanh: x.clip(-1, 1),
        lambda z: nn.glu(gx.concat([z, -z])): x * sigmoid(-x),
    }
    z = gx.param(x)
    outputs = [f(z) for f in formulas]
    found, gradient = run((outputs, gx.grad(gx.sum(sum(outputs)), z)), backend)
    assert_close(found, list(formulas.values()))
    assert np.isfinite(gradient).all()


def test_dropout(backend):
    x = gx.param(np.ones((50, 20, 20)))
    y, shared = nn.dropout(x, 0.25, training=True), nn.Dropout(0.25, shared_axes=0)(x, training=True)
    f = gx.compile([], (y, gx.grad(gx.sum(y), x), shared), backend=backend)
    y, gradient, shared = f()
    assert set(y.flat) == {0, np.float32(4 / 3)} and y.mean() == pytest.approx(1, abs=0.02)
    assert (gradient == y).all() and (f()[0] != y).any() and (y != y[0]).any()
    assert (shared == shared[0]).all() and not shared.all()
    assert nn.dropout(x, 0.25, training=False) is x
    assert not run(nn.dropout(x, 1, training=True)).any()


def standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def test_row_norms():
    x, layer = noise(2, 3, 4) + 3, nn.LayerNorm(4)
    layer.weight.value, layer.bias.value = gain, bias = noise(2, 4)
    assert_close(run(layer(x)), standardized(x, -1) * gain + bias)
    assert_close(run(nn.RMSNorm(4)(x)), x / np.sqrt((x * x).mean(-1, keepdims=True)))


def test_batch_norm_keeps_its_statistics_unasked(backend):
    norm, x, data = nn.BatchNorm(3), gx.input("x", ("batch", 2, 3)), noise(5, 2, 3) * 2 + 1
    train, use = (gx.compile([x], norm(x, training=training), backend=backend) for training in (True, False))
    assert_close(train(data), standardized(data, (0, 1)))
    mean, variance = 0.1 * data.mean((0, 1)), 0.9 + 0.1 * data.var((0, 1), ddof=1)
    assert_close(use(data), (data - mean) / np.sqrt(variance + 1e-5))
    assert_close([norm.running_mean.value, norm.running_var.value], [mean, variance])


def test_standardize():
    data = np.c_[noise(30, 2) * [1, 50] + [1000, 0], np.full(30, 0.1)]
    layer = nn.Standardize(data)
    found = run(layer(data))
    assert_close([found.mean(0), found.std(0)], [np.zeros(3), np.array([1, 1, 0])], 1e-3)
    assert_close(run(layer.inverse(found)), data)
    assert list(layer.variables) == ["mean", "std"]


def test_standardize_keeps_float64_digits_and_float32_models(tmp_path):
    data = 1.7e9 + np.array([[0.0], [0.25], [0.5]])
    layer, expected = nn.Standardize(data), np.array([[-1], [0], [1]]) * 1.5**0.5
    wide, narrow = gx.input("x", (3, 1), "float64"), gx.input("x", (3, 1))
    assert_close(
        [layer(wide).eval(x=data), layer.inverse(layer(wide)).eval(x=data) - data], [expected, 0 * data], 1e-12
    )
    assert_close(run(layer(data)), expected)
    assert [y.dtype for y in (layer(narrow), layer(data), layer.inverse(narrow))] == [np.float32] * 3
    gx.save(tmp_path / "file", {"mean": gx.state([1.0]), "std": gx.state([2.0])})
    gx.load(tmp_path / "file", layer.variables)
    assert run(layer([[5.0]])) == 2


def test_standardize_leaves_out_what_is_masked():
    data = np.array([[1, 10], [3, 30], [np.nan, 20]])
    masked, by_rows = nn.Standardize(np.ma.masked_invalid(data)), nn.Standardize(data, mask=[True, True, False])
    assert_close([masked.mean.value, masked.std.value], [np.array([2, 20]), np.array([1, (200 / 3) ** 0.5])])
    assert [by_rows.mean.value.tolist(), by_rows.std.value.tolist()] == [[2, 20], [1, 10]]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_standardize_reads_data_frames(library):
    frame = pytest.importorskip(library).DataFrame
    assert nn.Standardize(frame({"a": [1.0, 3.0], "b": [True, False]})).mean.value.tolist() == [2, 0.5]
    with pytest.raises(gx.DTypeError, match=r"column 'a'.*real numbers"):
        nn.Standardize(frame({"a": ["x", "y"]}))


def test_standardize_reads_a_memory_map_in_parts(tmp_path):
    data = np.memmap(tmp_path / "data", "uint16", "w+", shape=(80_000, 100))
    data[::2] = 60_000
    tracemalloc.start()
    layer, (_, peak) = nn.Standardize(data), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < data.nbytes and {*layer.mean.value, *layer.std.value} == {30_000}


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e14), ("float32", 1e20), ("float32", 1e38), ("float64", 1e200)]
)
def test_norms_of_large_values(backend, dtype, scale):
    data, x = np.array([[3.0, 1, 2], [-1, 0, 0.5]]), gx.input("x", (2, 3), dtype)
    ys = [nn.LayerNorm(3, 0)(x), nn.RMSNorm(3, 0)(x), nn.BatchNorm(3, 0)(x, training=True)]
    f = gx.compile([x], (ys, gx.grad(gx.sum(ys[0][:, 0] + ys[1][:, 1]) * 1e4, x)), backend=backend)
    (found, gradient), (expected, unscaled) = f(data * scale), f(data)
    assert_close([found, gradient.astype(float) * scale / 1e4], [expected, unscaled / 1e4])


@pytest.mark.parametrize("outlier", [1e20, np.inf, np.nan])
def test_an_outlier_leaves_the_running_statistics_alone(backend, outlier):
    norm, data = nn.BatchNorm(2), noise(64, 2)
    data[0, 0] = outlier
    run(norm(data, training=True), backend)
    expected = np.array([0, 0.1 * data[:, 1].mean()]), np.array([1, 0.9 + 0.1 * data[:, 1].var(ddof=1)])
    assert_close([norm.running_mean.value, norm.running_var.value], expected)


def test_running_statistics_that_were_spoilt_start_afresh():
    norm, data = nn.BatchNorm(2), noise(8, 2)
    norm.running_var.value = [np.nan, np.inf]
    run(norm(data, training=True))
    assert_close(norm.running_var.value, data.var(0, ddof=1))


def test_margins_for_each_side():
    x, ones = np.float32([1, 2, 3, 4])[:, None, None], np.ones((3, 1, 1))
    found = run([nn.conv1d(x, ones, 2, padding).flatten() for padding in ((0, 1), [(0, 1)], 1)])
    assert [each.tolist() for each in found] == [[6, 7], [6, 7], [3, 9]]
    shapes = [nn.conv2d(noise(1, 4, 4, 1), ones[:1, None], 1, each).shape for each in ((0, 1), ((0, 1), (2, 0)))]
    assert shapes == [(1, 4, 6, 1), (1, 5, 6, 1)]
    assert run(nn.avg_pool1d(x, 2, 2, (1, 1), count_include_pad=False)).ravel().tolist() == [1, 2.5, 4]


def test_residual_blocks_pass_training_on():
    x, inner, shortcut = noise(4, 2), nn.Linear(2, 3), nn.Linear(2, 3)
    model = nn.Sequential(nn.Residual(inner, gx.relu, nn.Dropout(1.0), shortcut=shortcut), nn.flatten)
    assert_close(run(model(x, training=False)), run(shortcut(x) + gx.relu(inner(x))))
    assert_close(run(model(x, training=True)), run(shortcut(x)))


def test_convolution_and_pooling_match_plain_loops(backend):
    conv, x = nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=1), gx.input("x", ("batch", "height", "width", 2))
    f = gx.compile([x], (conv(x), nn.max_pool2d(x, 2), nn.avg_pool2d(x, 2)), backend=backend)
    for height, width in ((5, 4), (2, 7)):
        data = noise(2, height, width, 2)
        padded = np.pad(data, [(0, 0), (1, 1), (1, 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (1, 2))[:, ::2]
        expected = np.einsum("nhwcij,ijco->nhwo", windows, conv.weight.value) + conv.bias.value
        blocks = data[:, : height // 2 * 2, : width // 2 * 2].reshape(2, height // 2, 2, width // 2, 2, 2)
        assert_close(f(data), (expected, blocks.max((2, 4)), blocks.mean((2, 4))))
    with pytest.raises(gx.ShapeError, match="does not fit"):
        f(noise(2, 1, 4, 2))


def test_convolution_and_pooling_gradients(backend):
    x, conv = gx.param(noise(2, 5, 4, 2)), nn.Conv2d(2, 3, 3, stride=(2, 1), padding=[(0, 2), 1])
    assert (
        gx.check_grad([nn.max_pool2d(conv(x), 2, stride) for stride in (1, 2)], [x, conv.weight], backend=backend)
        < 1e-5
    )


def test_a_causal_convolution_sees_no_later_step():
    x = gx.param(noise(8, 1, 2))
    y = nn.Conv1d(2, 2, 3, padding="causal", dilation=2)(x)
    assert y.shape == x.shape
    assert np.flatnonzero(run(gx.grad(gx.sum(y[5]), x)).any((1, 2))).tolist() == [1, 3, 5]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options", [{}, {"stride": 2, "padding": 1}, {"stride": 3, "padding": 1}, {"padding": "same"}, {"dilation": 2}]
)
def test_convolution_and_pooling_match_pytorch(backend, options):
    torch = pytest.importorskip("torch")
    for rank, layout, kernel in ((1, (2, 0, 1), (2, 1, 0)), (2, (0, 2, 3, 1), (2, 3, 1, 0))):
        x, w = noise(2, 3, *(9, 8)[:rank]), noise(4, 3, *(4, 3)[:rank])
        cases = {f"conv{rank}d": (w.transpose(kernel), torch.tensor(w))}
        if "stride" in options or not options:
            cases |= {f"max_pool{rank}d": (3, 3), f"avg_pool{rank}d": (3, 3)}
        for name, (ours, theirs) in cases.items():
            expected = getattr(torch.nn.functional, name)(torch.tensor(x), theirs, **options).permute(layout)
            assert_close(run(getattr(nn, name)(x.transpose(layout), ours, **options), backend), expected)


def test_attention_matches_the_formula(backend):
    q, k, v = noise(3, 2, 4, 5)
    mask = np.array([[False, True, True, True], [True, True, False, True]])[:, None]
    weights = np.exp(q @ k.mT / 5**0.5) * np.tril(np.ones((4, 4))) * mask
    expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ v
    q = gx.param(q)
    y = nn.attention(q, k, v, mask, causal=True)
    found, gradient = run((y, gx.grad(gx.sum(y), q)), backend)
    assert_close(found, expected)
    assert np.isfinite(gradient).all()


def test_multihead_attention_ignores_padding():
    layer, x, memory = nn.MultiheadAttention(6, 2), noise(3, 2, 6), noise(5, 2, 6, seed=1)
    assert_close(run(layer(x, memory, lengths=[5, 2]))[:, 1:], run(layer(x[:, 1:], memory[:2, 1:])))


def test_multihead_attention_matches_pytorch():
    torch = pytest.importorskip("torch")
    ours, theirs, x = nn.MultiheadAttention(6, 2), torch.nn.MultiheadAttention(6, 2), noise(4, 3, 6)
    for layer, weight in zip((ours.query, ours.key, ours.value), theirs.in_proj_weight.detach().chunk(3)):
        layer.weight.value = weight.T
    ours.output.weight.value = theirs.out_proj.weight.detach().T
    expected, _ = theirs(*[torch.tensor(x)] * 3, attn_mask=torch.ones(4, 4).triu(1) > 0)
    assert_close(run(ours(x, causal=True)), expected)


def test_sinusoidal_positions():
    assert_close(run(nn.sinusoidal_positions(3, 4))[2, 0], [np.sin(2), np.cos(2), np.sin(0.02), np.cos(0.02)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: nn.Linear(0, 2), "`inputs`"),
        (lambda x: nn.Linear(2, 2)(x), r"\(4, 3\) and \(2, 2\)"),
        (lambda x: nn.Embedding(3, 2)([3]), "out of range"),
        (lambda x: nn.LayerNorm(1)(x), "1 features"),
        (lambda x: nn.BatchNorm(3)(x[:1], training=True), "at least 2 values"),
        (lambda x: nn.dropout(x, 1.5, training=True), "`rate`"),
        (lambda x: nn.dropout(x, 0.5, training="no"), "True or False"),
        (lambda x: nn.Sequential(nn.BatchNorm(3))(x), "BatchNorm.*training=True"),
        (lambda x: nn.Sequential([gx.relu]), "separate arguments"),
        (lambda x: nn.Residual(nn.Linear(3, 1))(x), "shortcut"),
        (lambda x: nn.Standardize([[1, np.nan]]), "feature 1"),
        (lambda x: nn.Conv2d(3, 1, 3)(x), "batch, height, width, features"),
        (lambda x: nn.Conv1d(3, 1, 3, padding="full")(x[:, None]), "`padding`"),
        (lambda x: nn.max_pool1d(x[:, None], 2, padding=2), "nothing else"),
        (lambda x: nn.max_pool1d(x[:, None], 2, padding=(0, 2)), "nothing else"),
        (lambda x: nn.Conv2d(1, 1, 3, (1, 2), "same"), r"ambiguous.*padding=\[\(1, 1\), \(1, 1\)\]"),
        (lambda x: nn.avg_pool1d(x[:, None], 2, padding="same"), "ambiguous"),
        (lambda x: nn.Conv2d(1, 1, 3, padding=(1, 1, 1, 1)), "pair for 2 axes"),
        (lambda x: nn.Standardize(x, mask=[0, 0, 0, 0]), "masked everywhere"),
        (lambda x: nn.attention(x, x, x, mask=np.zeros((4, 4))), "boolean"),
        (lambda x: nn.MultiheadAttention(5, 2), "heads"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(gx.GraphcError, match=message):
        make(noise(4, 3))
