import numpy as np
import pytest

import graphc as gx
from graphc import losses
from toolkit_support import assert_close, noise, run, sigmoid

SCORES = noise(4, 3) * 2
SIGNS = np.sign(noise(4, 3, seed=1))
LABELS = np.array([2, 0, 1, 1])
LOG_P = SCORES - np.log(np.exp(SCORES).sum(-1, keepdims=True))
SHARES = sigmoid(noise(4, 3, seed=2))
FORMULAS = {
    losses.squared: (SHARES, (SCORES - SHARES) ** 2),
    losses.absolute: (SHARES, abs(SCORES - SHARES)),
    losses.hinge: (SIGNS, np.maximum(0, 1 - SIGNS * SCORES)),
    losses.logistic: (SIGNS, np.log1p(np.exp(-SIGNS * SCORES))),
    losses.exponential: (SIGNS, np.exp(-SIGNS * SCORES)),
    losses.zero_one: (SIGNS, np.sign(SCORES) != SIGNS),
    losses.binary_cross_entropy: (SHARES, -SHARES * np.log(sigmoid(SCORES)) - (1 - SHARES) * np.log(sigmoid(-SCORES))),
    losses.cross_entropy: (SHARES, -(SHARES * LOG_P).sum(-1)),
}


def test_losses_match_their_formulas(backend):
    scores = gx.param(SCORES)
    found = run([loss(scores, target, reduction="none") for loss, (target, _) in FORMULAS.items()], backend)
    assert_close(found, [expected for _, expected in FORMULAS.values()])


@pytest.mark.parametrize("loss", FORMULAS)
def test_masked_elements_reach_neither_loss_nor_gradient(backend, loss):
    (target, expected), keep = FORMULAS[loss], np.array([True, False, True, True])
    scores = gx.param(np.where(keep[:, None], SCORES, [np.nan, np.inf, -np.inf]))
    target = np.where(keep[:, None], target, np.nan)
    mean, total = (loss(scores, target, mask=keep, reduction=reduction) for reduction in ("mean", "sum"))
    assert_close(
        run([mean, total, loss(scores, target, mask=keep & False)]), [expected[keep].mean(), expected[keep].sum(), 0]
    )
    gradient = run(gx.grad(mean, scores), backend)
    assert np.isfinite(gradient).all() and not gradient[1].any()


@pytest.mark.parametrize("loss", [loss for loss in FORMULAS if loss is not losses.zero_one])
def test_gradients(loss):
    scores = gx.param(SCORES)
    assert gx.check_grad(loss(scores, FORMULAS[loss][0]), scores) < 1e-5


def test_cross_entropy_with_labels(backend):
    logits, labels = gx.input("logits", ("n", 3)), gx.input("labels", ("n",), "int32")
    loss = losses.cross_entropy(logits, labels, ignore_index=-1)
    f = gx.compile([logits, labels], (loss, gx.grad(loss, logits)), backend=backend)
    assert_close(f(SCORES, LABELS), (-LOG_P[range(4), LABELS].mean(), (np.exp(LOG_P) - np.eye(3)[LABELS]) / 4))
    assert_close(f([[-np.inf, 0, 0]], [1]), (np.log(2), np.array([[0, -0.5, 0.5]])))
    assert_close(f(SCORES, [2, -1, -1, -1])[0], -LOG_P[0, 2])
    assert_close(f(np.full((2, 3), -np.inf), [-1, -1]), (0, np.zeros((2, 3))))
    for label in (3, -2):
        with pytest.raises(gx.OutOfRangeError, match=f"label {label} is out of range for 3"):
            f(SCORES, [0, 0, label, 0])


def test_label_smoothing_mixes_in_the_uniform_distribution():
    smoothed = 0.7 * np.eye(3)[LABELS] + 0.1
    assert_close(run(losses.cross_entropy(SCORES, LABELS, label_smoothing=0.3)), -(smoothed * LOG_P).sum(-1).mean())


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "weight": [1, 2, 0]}])
@pytest.mark.parametrize("filler", [np.nan, np.inf])
def test_ignored_rows_of_logits_reach_no_gradient(backend, options, filler):
    def results(logits, labels, **more):
        logits = gx.param(logits)
        loss = losses.cross_entropy(logits, labels, **options, **more)
        return run([loss, gx.grad(loss, logits)], backend)

    (loss, gradient), logits = results(SCORES, LABELS), np.r_[SCORES, [[filler, 0, 0]]]
    expected = [loss, np.r_[gradient, np.zeros((1, 3))]]
    assert_close(results(logits, [*LABELS, -100]), expected)
    assert_close(results(logits, [*LABELS, 77], mask=[1, 1, 1, 1, 0]), expected)


@pytest.mark.parametrize("weight", [None, np.float32([0, 2, 3]), np.float32([5, 2, 3])])
@pytest.mark.parametrize("smoothing", [0, 0.1, 1])
def test_a_class_of_minus_inf_is_as_if_absent(weight, smoothing):
    def results(logits, labels, weight):
        loss = losses.cross_entropy(logits, labels, weight=weight, label_smoothing=smoothing)
        return run([loss, gx.grad(loss, logits)])

    for labels, fewer in (([1], [0]), ([[0, 0.25, 0.75]], [[0.25, 0.75]])):
        loss, gradient = results(gx.param([[1.0, 2]]), fewer, None if weight is None else weight[1:])
        assert_close(results(gx.param([[-np.inf, 1, 2]]), labels, weight), [loss, np.c_[0, gradient]])


def test_impossible_classes_cost_nothing_unless_they_count(backend):
    smoothed = losses.cross_entropy([[-np.inf, 0, 0]], [1], label_smoothing=0.1)
    weightless = losses.cross_entropy([[-np.inf, 0, 0]] * 2, [0, 1], weight=[0, 1, 1])
    impossible = losses.cross_entropy([[-np.inf, 0, 0]], [0], label_smoothing=0.1)
    assert_close(run([smoothed, weightless, impossible], backend), [np.log(2), np.log(2), np.inf])


@pytest.mark.parametrize("labels", [np.array([2, -100, 1, 0]), SHARES / SHARES.sum(-1, keepdims=True)])
@pytest.mark.parametrize("weight", [None, np.float32([1, 2, 0.5])])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy_matches_pytorch(labels, weight, smoothing):
    torch = pytest.importorskip("torch")
    arguments = [None if x is None else torch.tensor(x) for x in (SCORES, labels, weight)]
    expected = torch.nn.functional.cross_entropy(*arguments, label_smoothing=smoothing)
    assert_close(run(losses.cross_entropy(SCORES, labels, weight=weight, label_smoothing=smoothing)), expected)


def test_extreme_scores_stay_finite(backend):
    z = gx.param([-200.0, 200.0, 0.0, -np.inf])
    for loss in (losses.binary_cross_entropy(z, [1, 1, 1, 0]), losses.logistic(z, [1, 1, 1, -1])):
        assert_close(run([loss * 4, gx.grad(loss * 4, z)], backend), [200 + np.log(2), np.array([-1, 0, -0.5, 0])])
    assert_close(run(losses.cross_entropy([[-np.inf, 0, 0]], [[0, 0.5, 0.5]])), np.log(2))


def test_the_error_rate_counts_nan_and_zero_as_wrong():
    assert run(losses.zero_one([[1, 2], [2, 1], [np.nan, 0], [0, 1]], [1, 1, 0, -100])) == pytest.approx(2 / 3)
    assert run(losses.zero_one([0.0, np.nan, 1.0, -1.0], [1, 1, 1, -1])) == 0.5


def test_penalties_cover_params_but_not_state():
    norm, w = gx.nn.BatchNorm(2), gx.param([-3.0, 4.0])
    assert run([losses.l1([norm, w]), losses.l2({"a": w, "again": w})]) == [9, 25]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.squared(np.zeros((4, 1)), np.zeros(4)), r"equal shapes.*\(4, 1\) and \(4,\)"),
        (lambda: losses.hinge([1.0, 2.0], [0, 1]), "-1 or 1"),
        (lambda: losses.binary_cross_entropy([1.0, 2.0], [-1, 1]), "from 0 to 1"),
        (lambda: losses.cross_entropy(SCORES, LABELS[:, None]), r"need labels of shape \(4,\)"),
        (lambda: losses.cross_entropy(SCORES, LABELS * 1.0), "must be integers"),
        (lambda: losses.cross_entropy(SCORES, LABELS, mask=[1, 0]), "mask"),
        (lambda: losses.cross_entropy(SCORES, LABELS, reduction="avg"), "reduction"),
        (lambda: losses.cross_entropy(SCORES, LABELS, label_smoothing=2), "label_smoothing"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(gx.GraphcError, match=message):
        run(make())
