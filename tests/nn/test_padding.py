"""Whatever padding holds, it adds nothing to any value, gradient or statistic."""

import functools

import numpy as np
import pytest

import graphc as gx
from graphc import nn
from toolkit_support import assert_close, noise, run

LENGTHS = [7, 4, 0, 1]
VALID = np.arange(7)[:, None] < LENGTHS


def padded(data, filler):
    return np.where(VALID.reshape(VALID.shape + (1,) * (data.ndim - 2)), data, filler).astype(data.dtype)


def assert_rows_are_as_if_alone(apply, params, data, filler, backend="numpy"):
    """`apply(xs, lengths)` gives sequences, and gets None for the lengths of a row that is alone."""

    def results(xs, lengths):
        ys = apply(gx.asarray(xs), lengths)
        return ys, gx.grad(gx.sum(gx.sin(ys)), params)

    ys, gradients = run(results(padded(data, filler), LENGTHS), backend)
    alone = {i: run(results(data[:end, [i]], None)) for i, end in enumerate(LENGTHS) if end}
    expected = np.zeros_like(ys)
    for i, (own, _) in alone.items():
        expected[: len(own), [i]] = own
    assert_close([ys, gradients], [expected, [sum(parts) for parts in zip(*(own for _, own in alone.values()))]])


def test_a_cell_never_takes_the_log_of_padding(backend):
    w, lengths = gx.param([[1.0]]), gx.input("lengths", (2,), "int32")
    xs, start = np.float32([[2, 4], [8, 0]])[..., None], gx.param(np.zeros((2, 1)))
    last, _ = nn.unroll(lambda h, x: (h + gx.log(x) @ w, h), xs, start, lengths=lengths)
    f = gx.compile([lengths], gx.grad(gx.sum(last), [w, start]), backend=backend)
    for ends, expected in (([2, 1], 4.158883), ([0, 1], np.log(4)), ([0, 0], 0)):
        assert_close(f(ends), [np.full((1, 1), expected), np.ones((2, 1))])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_cell_never_meets_an_index_or_a_carry_past_the_end(backend, reverse):
    table = gx.param(noise(3, 2))

    def cell(carry, ids):
        left, h = carry  # the log is of 0 once a row has ended, and the id 0 is out of range
        h = gx.tanh(h + table[ids - 10] * gx.log(left)[:, None])
        return (left - 1, h), h

    def apply(ids, lengths):
        left = gx.asarray(lengths or [ids.shape[0]], "float32")
        return nn.unroll(cell, ids, (left, gx.zeros((ids.shape[1], 2))), lengths=lengths, reverse=reverse)[1]

    assert_rows_are_as_if_alone(apply, [table], np.arange(28, dtype="int32").reshape(7, 4) % 3 + 10, 999, backend)


class Own(nn.GRUCell):
    """Not a stock cell, so padded steps repeat a real one."""


@pytest.mark.parametrize("kind", [nn.GRUCell, Own])
def test_a_carry_that_no_step_reads_does_not_matter(kind):
    cell, start = kind(2, 2), np.float32([[1, 1], [np.nan, 1]])
    resets = [[0, 0], [0, 0], [0, 0]]
    last, ys = nn.unroll(cell, noise(3, 2, 2), start, lengths=[2, 0], resets=resets)
    alone = nn.unroll(cell, noise(3, 2, 2)[:2, :1], start[:1])[1]
    assert_close(*run([gx.grad(gx.sum(y), cell.U) for y in (ys, alone)]))
    np.testing.assert_array_equal(run(last)[1], start[1])


@pytest.mark.parametrize("kind", [nn.GRUCell, Own])
def test_a_carry_of_integers_adapts_to_the_cell(kind):
    cell, data = kind(2, 2), noise(3, 1, 2)
    assert_close(*run([nn.unroll(cell, data, start, lengths=[2]) for start in (np.zeros((1, 2), int), None)]))


def test_a_reset_decides_what_a_padded_step_repeats():
    cell, data = Own(2, 2), noise(3, 1, 2)
    _, ys = nn.unroll(cell, data, np.full((1, 2), np.nan), lengths=[2], resets=[[1], [0], [0]])
    assert_close(*run([gx.grad(gx.sum(y), cell.U) for y in (ys, nn.unroll(cell, data[:2])[1])]))


def test_padded_steps_keep_rows_independent_and_allow_empty_batches(backend):
    cell, xs, lengths = Own(2, 2), gx.input("xs", ("time", "batch", 2)), gx.input("lengths", ("batch",), "int32")
    f = gx.compile([xs, lengths], gx.grad(gx.sum(nn.unroll(cell, xs, lengths=lengths)[1]), cell.U), backend=backend)
    assert f.explain().count("batch independent rows") == 2
    assert not f(np.zeros((0, 2, 2)), [0, 0]).any() and not f(np.zeros((3, 0, 2)), np.zeros(0, int)).any()


def pooling(pool, **options):
    return functools.partial(pool, size=3, padding=(1, 1), **options)


SEQUENCE_LAYERS = {
    "convolution": lambda: nn.Conv1d(2, 3, 3, stride=2, padding=(0, 2)),
    "attention": lambda: nn.MultiheadAttention(2, 2),
    "causal attention": lambda: functools.partial(nn.MultiheadAttention(2, 1), causal=True),
    "max pooling": lambda: nn.Sequential(nn.Linear(2, 2), pooling(nn.max_pool1d, stride=2)),
    "mean pooling": lambda: nn.Sequential(nn.Linear(2, 2), pooling(nn.avg_pool1d)),
    "mean of the data": lambda: nn.Sequential(nn.Linear(2, 2), pooling(nn.avg_pool1d, count_include_pad=False)),
    "network": lambda: nn.Sequential(
        lambda x: gx.log(gx.abs(x)),
        nn.Linear(2, 2),
        nn.Residual(nn.Conv1d(2, 4, 3, 2, 1), gx.tanh, nn.Conv1d(4, 4, 3, 1, "same"), shortcut=nn.Conv1d(2, 4, 1, 2)),
        gx.checkpoint(nn.Sequential(nn.Conv1d(4, 4, 3, 2, "causal"), nn.LayerNorm(4))),
        nn.Residual(nn.MultiheadAttention(4, 2)),
        functools.partial(nn.unroll, nn.GRUCell(4, 2), reverse=True),
        lambda pair: pair[1],
    ),
}


@pytest.mark.parametrize("filler", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("kind", SEQUENCE_LAYERS)
def test_a_padded_batch_equals_its_sequences(kind, filler):
    layer = SEQUENCE_LAYERS[kind]()
    params = list(nn.Sequential(layer).variables.values())
    assert_rows_are_as_if_alone(lambda xs, lengths: layer(xs, lengths=lengths), params, noise(7, 4, 2), filler)


def test_lengths_follow_a_network_of_named_sizes(backend):
    xs, lengths = gx.input("xs", ("time", "batch", 2)), gx.input("lengths", ("batch",), "int32")
    model = nn.Sequential(
        nn.Conv1d(2, 2, 3, 2, 1), functools.partial(nn.max_pool1d, size=2), lambda x, lengths: lengths
    )
    by_hand = nn.output_lengths(nn.output_lengths(lengths, 3, 2, 1), 2, 2)
    found = gx.compile([xs, lengths], [model(xs, lengths=lengths), by_hand], backend=backend)(noise(7, 4, 2), LENGTHS)
    assert [each.tolist() for each in found] == [[2, 1, 0, 0]] * 2


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda x: nn.max_pool1d(x, 2), "pooling would read the padding"),
        (lambda x: nn.BatchNorm(2)(x, training=True), "BatchNorm would read the padding"),
        (lambda x: nn.MultiheadAttention(2, 1)(x), "MultiheadAttention would read the padding"),
        (lambda x: x.mean(0), "needs to take `lengths`"),
    ],
)
def test_a_layer_that_is_not_told_of_padding_is_refused(layer, message):
    with pytest.raises(gx.GraphcError, match=message):
        nn.Sequential(layer)(noise(7, 4, 2), lengths=LENGTHS)


def test_other_options_go_to_the_layers_that_take_them():
    attend, x = nn.MultiheadAttention(2, 1), noise(3, 1, 2)
    model = nn.Sequential(nn.Sequential(gx.tanh), nn.Sequential(attend))
    assert_close(*run([model(x, causal=True), attend(gx.tanh(x), causal=True)]))
    with pytest.raises(gx.GraphcError, match="no layer of this Sequential takes `casual`"):
        model(x, casual=True)


@pytest.mark.parametrize("options", [{"mask": VALID.T[:, None]}, {"causal": True}])
def test_attention_keeps_nan_from_the_queries_that_cannot_see_it(backend, options):
    def results(filler):
        q, k, v = inputs = [gx.param(padded(noise(7, 4, 2, seed=i), filler).swapaxes(0, 1)) for i in range(3)]
        y = nn.attention(q, k, v, **options)
        return y, gx.grad(gx.sum(gx.where(VALID.T[..., None], y * y, 0)), inputs)

    (found, gradients), (expected, clean_gradients) = run([results(np.nan), results(1.0)], backend)
    assert_close([found[VALID.T], gradients], [expected[VALID.T], clean_gradients])
    assert np.isnan(found[1, 4:]).all()


@pytest.mark.parametrize("options", [{"mask": np.tri(3, dtype=bool)}, {"causal": True}])
def test_attention_passes_on_the_nan_that_a_query_sees(options):
    x, layer = noise(3, 1, 2), nn.MultiheadAttention(2, 2)
    x[1, 0, 0] = np.nan
    y, rows = layer(x, **options), x[:, 0]
    results = [
        y[:, 0],
        nn.attention(noise(3, 2), noise(3, 2), rows, **options),
        nn.attention_weights(rows, rows, **options),
    ]
    assert [np.isnan(each).any(-1).tolist() for each in run(results)] == [[False, True, True]] * 3
    first, whole = run([gx.grad(gx.sum(part**2), layer.value.weight) for part in (y[0], y)])
    assert np.isfinite(first).all() and np.isnan(whole).all()


def test_nan_is_traced_through_attention_to_its_source():
    x = gx.input("x", (3, 1, 2))
    f = gx.compile([x], nn.MultiheadAttention(2, 1)(gx.log(x), causal=True), backend="numpy")
    assert str(gx.debug.find_nan(f, -np.ones(x.shape))).startswith("log")


def test_fewer_causal_queries_are_the_last_ones(backend):
    layer, x, data = nn.MultiheadAttention(4, 2), gx.input("x", ("time", 2, 4)), noise(5, 2, 4)
    whole, *lasts = gx.compile([x], [layer(x[-n:], x, causal=True) for n in (9, 1, 3)], backend=backend)(data)
    assert_close([whole, lasts], [run(layer(data, causal=True)), [whole[-1:], whole[-3:]]])
    with pytest.raises(gx.ShapeError, match="5 queries and 2 keys"):
        layer(data, data[:2], causal=True)


@pytest.mark.parametrize("options", [{"mask": VALID}, {"lengths": LENGTHS}])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_counts_only_real_rows(backend, options, training):
    def results(data, **options):
        norm, x = nn.BatchNorm(2), gx.param(data)
        norm.bias.value = [1, 2]
        y = nn.Sequential(norm)(x, training=training, **options)
        return *run([y, *gx.grad(gx.sum(gx.sin(y)), [x, norm.weight, norm.bias])], backend), norm.running_var.value

    data = noise(7, 4, 2)
    (y, dx, *rest), expected = results(padded(data, np.nan), **options), results(data[VALID])
    assert_close([y[VALID], dx[VALID], *rest], expected)
    assert not y[~VALID].any() and not dx[~VALID].any()


def test_batch_norm_needs_two_real_rows_or_none():
    norm, mask = nn.BatchNorm(2), gx.input("mask", (3,), "bool")
    f = gx.compile([mask], norm(noise(3, 2), training=True, mask=mask), backend="numpy")
    assert not f([False] * 3).any() and norm.running_var.value.tolist() == [1, 1]
    with pytest.raises(gx.ShapeError, match="at least 2 values"):
        f([True, False, False])


def test_batch_norm_in_a_cell_counts_only_running_rows(backend):
    norm, data, lengths = nn.BatchNorm(2), noise(4, 3, 2), [3, 2, 1]
    _, ys = nn.unroll(lambda h, x: (h, norm(x, training=True)), data, gx.zeros(3), lengths=lengths)
    ys, steps = run(ys, backend), [data[0], data[1, :2]]  # the third has one row, and the fourth none
    assert_close([ys[0], ys[1, :2]], [(x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) for x in steps], 1e-4)
    assert_close(norm.running_mean.value, 0.1 * np.mean([x.mean(0) for x in steps], 0))


def test_beams_that_have_ended_or_cannot_exist_take_no_step(backend):
    """Token 0 ends a sequence, and has no row in the table; token 3 is never possible."""
    table = gx.param([[0, -np.inf, 0, -np.inf], [0, -np.inf, -np.inf, -np.inf], [np.nan] * 4])

    def step(carry, tokens):
        return carry, table[gx.where(tokens == 0, 99, tokens - 1)] + gx.asarray([0.0, 0, 1, 0])

    tokens, scores = run(nn.beam_search(step, None, [1], end=0, length=4, width=4), backend)
    assert tokens[:, 0].tolist() == [2, 0, 0, 0]
    assert_close(scores, [-np.log1p(np.exp(-1))])
