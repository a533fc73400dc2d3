import tracemalloc

import numpy as np
import pytest

import graphc as gx
from toolkit_support import assert_close, noise, run

X = noise(21, 2)
Y = X @ np.float32([2, -1])
QUIET = {"backend": "numpy", "progress": False}


def regression():
    w = gx.param([0.0, 0.0])
    return w, lambda x, y: gx.losses.squared(x @ w, y)


@pytest.mark.parametrize(("batch_size", "cuts"), [(None, []), (1, range(1, 21)), (8, [8, 16]), (10, [10])])
def test_descent_matches_a_plain_loop(batch_size, cuts):
    (w, objective), expected = regression(), np.zeros(2)
    history = gx.fit(objective, (X, Y), gx.optim.SGD(0.1), epochs=2, batch_size=batch_size, shuffle=False, **QUIET)
    for epoch in range(2):
        errors = []
        for x, y in zip(np.split(X, cuts), np.split(Y, cuts)):
            errors.append(x @ expected - y)
            expected -= 0.1 * 2 * errors[-1] @ x / len(x)
        assert_close(history.train["loss"][epoch], np.mean(np.concatenate(errors) ** 2))
    assert_close(w.value, expected)
    assert history.steps == 2 * (len(cuts) + 1)


def test_shuffling_visits_each_sample_once_and_differs_by_epoch():
    w = gx.param(0.0)
    history = gx.fit(
        lambda x: {"loss": w * w, "mean": gx.mean(x), "first": x[0]}, Y, gx.optim.SGD(), epochs=3, batch_size=8, **QUIET
    )
    assert_close(history.train["mean"], [Y.mean()] * 3)
    assert len(set(history.train["first"])) == 3


def test_steps_may_end_within_an_epoch_and_the_bar_shows_them(capsys):
    optimizer = gx.optim.SGD()
    history = gx.fit(regression()[1], (X, Y), optimizer, steps=4, batch_size=8, validation=(X, Y), backend="numpy")
    assert (history.epochs, optimizer.steps.value) == (2, 4)
    printed = capsys.readouterr()
    assert "4/4" in printed.err and "validation loss" in printed.err and not printed.out


def test_early_stopping_restores_the_best_epoch():
    (w, objective), optimizer = regression(), gx.optim.SGD(0.05)
    history = gx.fit(objective, (X, Y), optimizer, epochs=99, validation=(X, Y / 2), patience=3, **QUIET)
    losses = history.validation["loss"]
    assert 0 < history.best_epoch == np.argmin(losses) == len(losses) - 4
    assert_close(np.mean((X @ w.value - Y / 2) ** 2), min(losses))


def noisy_model():
    gx.seed(0)
    model = gx.nn.Sequential(gx.nn.Linear(2, 4), gx.nn.BatchNorm(4), gx.nn.Dropout(0.2), gx.nn.Linear(4, 1))
    return model, lambda x, y, training: gx.losses.squared(model(x, training=training)[:, 0], y)


def test_a_checkpoint_resumes_exactly(tmp_path):
    def train(epochs, checkpoint):
        model, objective = noisy_model()
        options = {"batch_size": 8, "validation": (X, Y), "patience": 9, "checkpoint": checkpoint}
        history = gx.fit(objective, (X, Y), gx.optim.Adam(0.05), epochs=epochs, **options, **QUIET)
        assert_close(run(objective(X, Y, False)), min(history.validation["loss"]))
        return history, [each.value.tolist() for each in model.variables.values()]

    assert train(2, tmp_path / "run")[0].epochs == 2
    assert train(4, tmp_path / "run") == train(4, None) == train(1, tmp_path / "run")


def test_another_file_is_never_taken_for_a_checkpoint(tmp_path):
    gx.save(tmp_path / "model", {"w": gx.param(1.0)})
    with pytest.raises(gx.GraphcError, match=r"not written by gx\.fit"):
        gx.fit(regression()[1], (X, Y), gx.optim.SGD(), checkpoint=tmp_path / "model", **QUIET)


def test_truncation_carries_the_state_but_not_its_gradient(backend):
    w, xs = gx.param(0.5), noise(7, 3)

    def objective(h, xs):
        h, hs = gx.scan(lambda h, x: (w * h + x,) * 2, h, xs)
        return h, gx.mean(hs)

    options = {"window": 3, "initial": gx.ones, "backend": backend, "progress": False}
    gx.fit(objective, xs, gx.optim.SGD(0.1), epochs=2, **options)
    expected = 0.5
    for _ in range(2):
        h = np.ones(3)
        for window in (xs[:3], xs[3:6], xs[6:]):
            slopes = [np.zeros(3)]
            for x in window:
                slopes.append(h + expected * slopes[-1])
                h = expected * h + x
            expected -= 0.1 * np.mean(slopes[1:])
    assert_close(w.value, expected)


def test_a_skipped_window_poisons_neither_carry_nor_history():
    cell, xs, optimizer = gx.nn.LSTMCell(1, 2), noise(6, 2, 1), gx.optim.SGD()
    xs[2] = np.nan

    def objective(carry, xs):
        carry, hs = gx.scan(cell, carry, xs)
        return carry, gx.mean(hs)

    with pytest.warns(gx.SkippedStepWarning):
        history = gx.fit(objective, xs, optimizer, window=2, initial=cell.initial, **QUIET)
    assert (optimizer.steps.value, optimizer.skipped.value) == (2, 1) and np.isfinite(history.train["loss"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X, Y[1:])}, r"equally many samples.*\(21, 2\) and \(20,\)"),
        ({"data": (X[:0], Y[:0])}, "at least one"),
        ({"data": (X, ["a"] * 21)}, r"data\[1\]"),
        ({"data": X}, r"objective.*1 array"),
        ({"optimizer": "adam"}, "an optimizer"),
        ({"batch_size": 0}, "batch_size"),
        ({"patience": 2}, "`validation`"),
        ({"window": 2}, "`initial`"),
        ({"objective": lambda x, y: y}, "scalar"),
        ({"objective": lambda x, y: None}, "must return a loss"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(gx.GraphcError, match=message):
        gx.fit(**{"objective": regression()[1], "data": (X, Y), "optimizer": gx.optim.SGD()} | options, **QUIET)


def with_nan(array, *rows):
    array = array.copy()
    array[list(rows)] = np.nan
    return array


def test_nan_in_the_validation_data_is_named_before_any_training():
    (w, objective), options = regression(), {"epochs": 9, "patience": 2}
    with pytest.raises(gx.GraphcError, match=r"row 17 of validation\[0\]"):
        gx.fit(objective, (X, Y), gx.optim.SGD(), validation=(with_nan(X, 17), Y), **options, **QUIET)
    assert not w.value.any()

    def masked(x, y):
        return gx.losses.squared(x @ w, y, mask=~gx.isnan(y))

    assert gx.fit(masked, (X, Y), gx.optim.SGD(), validation=(X, with_nan(Y, 17)), **options, **QUIET).epochs == 9


def test_skipped_steps_are_recorded_and_their_rows_named():
    with pytest.warns(gx.SkippedStepWarning) as caught:
        history = gx.fit(regression()[1], (X, with_nan(Y, 3, 11)), gx.optim.SGD(), epochs=2, batch_size=1, **QUIET)
    assert history.skipped == [2, 2]
    assert [each.filename for each in caught if "rows 3, 11 of data[1]" in str(each.message)] == [__file__]
    with pytest.warns(gx.SkippedStepWarning), pytest.raises(gx.DivergedError, match=r"row 3 of data\[1\]"):
        gx.fit(regression()[1], (X, with_nan(Y, 3)), gx.optim.SGD(), epochs=30, **QUIET)


def test_a_finished_schedule_is_named():
    objective, optimizer = regression()[1], gx.optim.SGD(gx.optim.cosine_decay(0.1, 4))
    for _ in range(2):
        gx.fit(objective, (X, Y), optimizer, epochs=2, **QUIET)
    with pytest.raises(gx.GraphcError, match="schedule has finished"):
        gx.fit(objective, (X, Y), optimizer, **QUIET)
    with pytest.warns(UserWarning, match="0 for the run's last 5 steps"):
        gx.fit(objective, (X, Y), gx.optim.SGD(gx.optim.cosine_decay(0.1, 4)), epochs=9, **QUIET)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("validation", [None, (X, Y)])
def test_divergence_leaves_the_best_epoch_in_the_model_and_the_file(tmp_path, validation):
    def run(lr, epochs, checkpoint=tmp_path / "run"):
        w, objective = regression()
        options = {"epochs": epochs, "batch_size": None, "validation": validation, "checkpoint": checkpoint}
        try:
            return gx.fit(objective, (X, Y), gx.optim.SGD(lr), **options, **QUIET).epochs, w.value.tolist()
        except gx.DivergedError as error:
            return str(error), w.value.tolist()

    message, weights = run(lambda step: gx.where(step < 3, 0.1, 1e6), 99)
    assert "after 3 epoch" in message and weights == run(0.1, 3, None)[1]
    assert run(0.1, 5) == run(0.1, 5, None)


def test_validation_sees_the_averaged_weights():
    (w, objective), optimizer = regression(), gx.optim.SGD(0.1, average=0.9)
    history = gx.fit(objective, (X, Y), optimizer, epochs=5, validation=(X, Y), **QUIET)
    last = np.mean((X @ w.value - Y) ** 2)
    with optimizer.averaged():
        assert_close(history.validation["loss"][-1], np.mean((X @ w.value - Y) ** 2))
    assert history.validation["loss"][-1] > 2 * last


def test_an_objective_that_makes_its_own_layer_cannot_be_validated():
    with pytest.raises(gx.GraphcError, match="anew"):
        gx.fit(lambda x: gx.mean(gx.nn.Linear(2, 1)(x)), X, gx.optim.SGD(), validation=X, **QUIET)


@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-12), ("float32", 1)])
def test_float64_data_keeps_its_digits_for_float64_params(dtype, error):
    w, y, seen = gx.param(0.0, dtype=dtype), np.full(4, 1e6 + 1e-3), []
    history = gx.fit(
        lambda y: seen.append(y.dtype) or gx.mean((w - y) ** 2), y, gx.optim.SGD(0.5), validation=y, **QUIET
    )
    assert w.value == pytest.approx(y[0], abs=error * 1e3) and history.validation["loss"][0] < error
    assert seen[-1] == dtype


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frames_are_read_by_column(library):
    frame = pytest.importorskip(library).DataFrame({"size": X[:, 0], "is_red": X[:, 1] > 0})
    plain = np.stack([X[:, 0], X[:, 1] > 0], 1)

    def run(data, validation):
        gx.seed(0)
        return gx.fit(regression()[1], (data, Y), gx.optim.SGD(0.1), validation=(validation, Y), **QUIET)

    assert run(frame, frame[["is_red", "size"]]) == run(plain, plain)
    with pytest.raises(gx.GraphcError, match="is_red"):
        run(frame, frame[["size"]])
    with pytest.raises(gx.DTypeError, match="column 'colour'"):
        run(type(frame)({"size": X[:, 0], "colour": ["red"] * len(X)}), frame)


def test_a_masked_array_is_refused():
    with pytest.raises(gx.GraphcError, match=r"data\[1\] has masked"):
        gx.fit(regression()[1], (X, np.ma.masked_less(Y, 0)), gx.optim.SGD(), **QUIET)


@pytest.mark.parametrize("view", [lambda tokens: tokens, lambda tokens: tokens[:, 1:]])
def test_mapped_data_is_converted_a_batch_at_a_time(tmp_path, view):
    tokens, table = np.memmap(tmp_path / "tokens", "uint16", "w+", shape=(4000, 2000)), gx.param([1.0])
    tracemalloc.start()
    gx.fit(lambda x: table[x].mean(), view(tokens), gx.optim.SGD(), steps=3, **QUIET)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tokens.nbytes / 3
