"""Accumulated gradients and `fit`'s scores are those of one large batch."""

import numpy as np
import pytest

import graphc as gx
from graphc import losses, optim
from graphc.optim.pooling import pool
from toolkit_support import assert_close, noise

X, Y = noise(12, 5), noise(12, 3, seed=1)
LABELS = np.int32([0, -100, -100, -100, 2, 1, 1, -100, 0, 2, 2, 1])
MASK = np.float32([1, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0, 1])
QUIET = {"backend": "numpy", "progress": False}


def in_a_scan(z, y):
    return gx.scan(lambda total, pair: (total + losses.squared(*pair, reduction="sum"), None), 0.0, (z.T, y.T))[0]


LOSSES = {
    "mean": lambda z, y, **_: losses.squared(z, y),
    "sum": lambda z, y, **_: losses.absolute(z, y, reduction="sum"),
    "masked": lambda z, y, mask, **_: losses.squared(z, y, mask=mask),
    "ignored": lambda z, labels, **_: losses.cross_entropy(z, labels),
    "class weights": lambda z, labels, **_: losses.cross_entropy(z, labels, weight=[0.1, 0.2, 3.0]),
    "own mean": lambda z, y, **_: 0.5 * gx.mean((z - y) ** 2),
    "own sum": lambda z, y, **_: 0.5 * gx.sum((z - y) ** 2),
    "sum by the batch": lambda z, y, **_: gx.sum((z - y) ** 2) / z.shape[0],
    "reciprocal": lambda z, y, **_: 1 / z.shape[0] * gx.sum((z - y) ** 2),
    "sum of means": lambda z, y, **_: gx.sum(gx.mean((z - y) ** 2, axis=0)),
    "own mask": lambda z, mask, **_: gx.sum(z[:, 0] ** 2 * mask) / (gx.sum(mask) + 1e-9),
    "penalty": lambda z, y, mask, w, **_: losses.squared(z, y, mask=mask) + 0.1 * losses.l2(w),
    "sum and penalty": lambda z, y, w, **_: losses.squared(z, y, reduction="sum") + 0.1 * losses.l2(w),
    "two counts": lambda z, y, labels, mask, **_: losses.cross_entropy(z, labels) + 2 * losses.squared(z, y, mask=mask),
    "learned scale": lambda z, y, mask, w, **_: gx.exp(-w[0, 0]) * losses.squared(z, y, mask=mask) + w[0, 0],
    "root": lambda z, y, **_: gx.sqrt(losses.squared(z, y)),
    "worst": lambda z, y, **_: gx.max((z - y) ** 2),
    "vmap": lambda z, y, **_: gx.mean(gx.vmap(losses.squared)(z, y)),
    "scan": lambda z, y, **_: in_a_scan(z, y),
    "checkpoint": lambda z, y, **_: gx.checkpoint(losses.squared)(z, y),
}


def trained(name, cuts, size="batch", backend="numpy"):
    w = gx.param(noise(5, 3, seed=2))
    inputs = [gx.input(key, (size, *x.shape[1:]), x.dtype) for key, x in zip("xylm", (X, Y, LABELS, MASK))]
    loss = LOSSES[name](z=inputs[0] @ w, y=inputs[1], labels=inputs[2], mask=inputs[3], w=w)
    optimizer = optim.SGD(0.01, momentum=0.5, clip_norm=20.0, accumulate=len(cuts) + 1)
    step = gx.compile(inputs, [], optimizer.minimize(loss), backend=backend)
    for batch in [*zip(*(np.split(x, cuts) for x in (X, Y, LABELS, MASK)))] * 2:
        step(*batch)
    return w.value


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("size", ["batch", "n", 4])
def test_accumulation_equals_one_large_batch(name, size):
    cuts = [4, 8] if size == 4 else [1, 4, 8]
    assert_close(trained(name, cuts, size), trained(name, []))


@pytest.mark.parametrize("name", ["ignored", "two counts"])
def test_accumulation_on_each_backend(backend, name):
    assert_close(trained(name, [1, 4], backend=backend), trained(name, []))


@pytest.mark.parametrize(("reduction", "expected"), [("mean", 1), ("sum", 4)])
def test_batches_of_one_literal_sample(reduction, expected):
    w, y = gx.param([0.0]), gx.input("y", (1,))
    updates = optim.SGD(0.5, accumulate=4).minimize(losses.squared(w, y, reduction=reduction))
    step = gx.compile([y], [], updates, backend="numpy")
    for target in (4, 0, 0, 0):
        step([target])
    assert w.value == expected


@pytest.mark.parametrize("change", [lambda g: g, lambda g: gx.clip(g, -99, 99)])
def test_gradients_that_are_applied_by_hand_count_too(change):
    w, y = gx.param(0.0), gx.input("y", ("n",))
    gradient = gx.grad(gx.mean((w - y) ** 2), w)
    step = gx.compile([y], [], optim.SGD(0.5, accumulate=2).apply({w: change(gradient)}), backend="numpy")
    step([4]), step([0, 0, 0])
    assert w.value == 1


def test_terms_with_counts_in_proportion_share_a_backward_pass():
    x, w = gx.input("x", ("batch", 4)), gx.param(np.ones(4))
    labels = gx.input("labels", ("batch",), "int32")
    assert pool(losses.squared(x * w, x) + gx.mean(x[:, :2]) + 0.1 * losses.l2(w)).is_one_term
    assert pool(losses.cross_entropy(x * w, labels) + 0.3 * losses.cross_entropy(x, labels)).is_one_term


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("batch_size", [1, 5])
def test_the_scores_of_fit_are_those_of_the_whole_data(name, batch_size):
    w, data = gx.param(noise(5, 3)), (X, Y, LABELS, MASK)

    def objective(x, y, labels, mask):
        return LOSSES[name](z=x @ w, y=y, labels=labels, mask=mask, w=w)

    thrice = tuple(np.concatenate([x[4:8]] * 8 + [x]) for x in data)
    history = gx.fit(objective, data, optim.SGD(0.0), batch_size=batch_size, validation=thrice, **QUIET)
    assert_close(history.train["loss"][0], objective(*map(gx.asarray, data)).eval())
    assert_close(history.validation["loss"][0], objective(*map(gx.asarray, thrice)).eval())


def test_metrics_of_any_formula():
    w = gx.param(1.0)

    def objective(x, labels):
        hit, said = (x[:, 0] > 0) & (labels > 0), x[:, 0] > 0
        loss = losses.cross_entropy(x[:, :3] * w, labels)
        metrics = {"perplexity": gx.exp(loss), "precision": hit.sum() / said.sum(), "hits": hit.sum(), "low": x.min()}
        return {"loss": loss, "error": losses.zero_one(x[:, :3], labels)} | metrics

    history = gx.fit(objective, (X, LABELS), optim.SGD(0.0), batch_size=2, **QUIET)
    for name, score in objective(gx.asarray(X), gx.asarray(LABELS)).items():
        assert_close(history.train[name][0], score.eval())


@pytest.mark.parametrize("over_time", [gx.sum, gx.mean])
@pytest.mark.parametrize("over_batch", [gx.sum, gx.mean])
def test_windows_change_no_score(over_time, over_batch):
    w, xs = gx.param(1.0), noise(7, 5) ** 2
    options = {"window": 3, "initial": gx.zeros, "batch_size": 2}
    history = gx.fit(lambda h, x: (h, over_batch(over_time(x * w, 0))), xs, optim.SGD(0.0), **options, **QUIET)
    assert_close(history.train["loss"][0], over_batch(over_time(xs, 0)).eval())


@pytest.mark.parametrize(("batch_size", "accumulate", "whole"), [(4, 4, 12), (2, 4, 8)])
def test_fit_applies_what_is_left_at_the_end_of_each_epoch(batch_size, accumulate, whole):
    def run(batch_size, accumulate):
        gx.seed(0)
        w, optimizer = gx.param(np.zeros((5, 3))), optim.Adam(optim.step_decay(0.1, 1, 0.9), accumulate=accumulate)
        options = {"epochs": 3, "batch_size": batch_size}
        gx.fit(lambda x, labels: losses.cross_entropy(x @ w, labels), (X, LABELS), optimizer, **options, **QUIET)
        return w.value

    assert_close(run(batch_size, accumulate), run(whole, 1))
