"""A load gives each variable its own value, and a resumed run is the one that the program declares."""

import copy
import itertools
import pickle
import signal

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import graphc as gx
from graphc import nn, optim
from toolkit_support import assert_close, noise

X = noise(21, 2)
Y = X @ np.float32([2, -1])
QUIET = {"backend": "numpy", "progress": False}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def descent(optimizer):
    w = gx.param(1.0)
    return w, gx.compile([], [], optimizer.minimize(w * w), backend="numpy")


def rate_after_loading(path, saved, loading, assigned=None):
    first = optim.SGD(saved)
    step = descent(first)[1]
    step()
    if assigned is not None:
        first.lr = assigned
    gx.save(path, step.variables)
    w, step = descent(loading)
    gx.load(path, step.variables)
    before = w.value
    step()
    return (1 - w.value / before) / 2


@pytest.mark.parametrize(
    ("saved", "assigned", "declared", "expected"),
    [
        (optim.cosine_decay(0.1, 10), None, 0.001, 0.001),
        (0.1, None, 0.001, 0.001),
        (0.1, 0.05, 0.001, 0.001),
        (0.1, 0.05, 0.1, 0.05),
        (0.1, None, optim.step_decay(0.4, 1, 0.5), 0.2),
        (optim.step_decay(0.4, 1, 0.5), 0.05, lambda step: 0.4 * 0.5**step, 0.05),
        (optim.step_decay(0.4, 1, 0.5), 0.05, optim.step_decay(0.4, 1, 0.25), 0.1),
        (optim.step_decay(0.4, 1, 0.5), None, optim.step_decay(0.4, 1, 0.5), 0.2),
    ],
)
def test_a_changed_declaration_wins_over_the_saved_rate(path, saved, assigned, declared, expected):
    assert rate_after_loading(path, saved, optim.SGD(declared), assigned) == pytest.approx(expected, rel=1e-3)


def test_a_rate_assigned_just_before_a_load_wins(path):
    optimizer = optim.SGD(0.1)
    optimizer.lr = 0.2
    assert rate_after_loading(path, 0.1, optimizer, 0.05) == pytest.approx(0.2)


def test_a_rate_that_both_runs_assign_at_their_start_is_no_change(path):
    def start():
        optimizer = optim.SGD(0.1)
        optimizer.lr = 0.2
        return optimizer, descent(optimizer)[1]

    (first, step), (second, resumed) = start(), start()
    step()
    first.lr = 0.01
    gx.save(path, step.variables)
    gx.load(path, resumed.variables)
    assert second.lr == 0.01
    second.lr = 0.3
    resumed()
    gx.load(path, resumed.variables)  # a rollback
    assert second.lr == 0.01


SHAPES = {
    "chain": lambda a, b, x: b(gx.tanh(a(x))),
    "heads": lambda a, b, x: a(x) + gx.exp(b(x)) * x,
    "halves": lambda a, b, x: gx.concat([a(x), b(x)], -1) @ noise(4, 2),
    "loop": lambda a, b, x: gx.scan(lambda h, _: (gx.tanh(a(h)) * gx.sigmoid(b(h)), None), x, length=2)[0],
}


def two_layers(shape, swapped, penalty=0.01):
    a, b = [nn.Linear(2, 2), nn.Linear(2, 2)][:: -1 if swapped else 1]
    x, optimizer = gx.input("x", ("n", 2)), optim.Adam(0.1)
    loss = gx.mean(SHAPES[shape](a, b, x) ** 2)
    loss = loss + penalty * gx.losses.l2([a, b]) if penalty else loss
    return nn.Sequential(a, b), optimizer, gx.compile([x], loss, optimizer.minimize(loss), backend="numpy")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("by_parts", [False, True])
def test_swapped_declarations_get_their_own_weights_and_moments(path, shape, by_parts):
    def variables(model, optimizer, step):
        return model.variables | optimizer.variables if by_parts else {**step.variables}

    first, second = two_layers(shape, False), two_layers(shape, True)
    first[2](X)
    gx.save(path, variables(*first))
    gx.load(path, variables(*second))
    assert_close([second[2](X) for _ in range(3)], [first[2](X) for _ in range(3)])


def test_another_graph_keeps_the_order_of_declaration_unless_it_contradicts_it(path):
    model, _, step = two_layers("chain", False)
    gx.save(path, step.variables)
    same, _, step = two_layers("chain", False, penalty=0)
    gx.load(path, step.variables)
    assert_close(same(X).eval(), model(X).eval())
    with pytest.raises(gx.GraphcError, match="declared in another order"):
        gx.load(path, two_layers("chain", True, penalty=0)[2].variables)


def test_one_of_two_look_alikes_is_not_guessed(path):
    model, _, step = two_layers("chain", False)
    gx.save(path, step.variables)
    decoder, x = nn.Linear(2, 2), gx.input("x", ("n", 2))
    for variables in (decoder.variables, gx.compile([x], decoder(x), backend="numpy").variables):
        with pytest.raises(gx.GraphcError, match="which is which"):
            gx.load(path, variables, strict=False)
    gx.load(path, {"weight_1": decoder.weight, "bias_1": decoder.bias}, strict=False)
    assert_close(decoder(X).eval(), model.layers[1](X).eval())
    gx.save(path, decoder.variables)
    with pytest.raises(gx.GraphcError, match="which is which"):
        gx.load(path, step.variables, strict=False)


def test_a_layer_of_its_own_shape_is_found_whatever_its_number(path):
    model, x = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2)), gx.input("x", ("n", 2))
    gx.save(path, gx.compile([x], model(x), backend="numpy").variables)
    decoder = nn.Linear(3, 2)
    gx.load(path, decoder.variables, strict=False)
    assert_close(decoder.weight.value, model.layers[1].weight.value)


def test_swapped_optimizers_get_their_own_state(path):
    def build(order):
        (a, b), optimizers = (gx.param(1.0), gx.param(2.0)), [optim.Adam(0.1), optim.Adam(0.1)][::order]
        updates = optimizers[0].minimize(a**2 * b, a) | optimizers[1].minimize(gx.sin(a * b), b)
        return optimizers, gx.compile([], [a, b], updates, backend="numpy")

    (optimizers, first), (_, second) = build(1), build(-1)
    optimizers[1].lr = 0.5
    first()
    gx.save(path, first.variables)
    gx.load(path, second.variables)
    assert [second() for _ in range(3)] == [first() for _ in range(3)]


def test_bfloat16_is_widened(path):
    safetensors.numpy.save_file({"w": np.array([1.5, -3e38], ml_dtypes.bfloat16)}, path)
    gx.load(path, {"w": (w := gx.param([0.0, 0.0]))})
    assert w.value.tolist() == [1.5, float(ml_dtypes.bfloat16(-3e38))]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_and_its_optimizer_trains_on_by_itself(clone):
    def stepper(model, optimizer):
        loss = gx.mean(model(X) ** 2)
        return gx.compile([], loss, optimizer.minimize(loss), backend="numpy")

    pair = nn.Linear(2, 1), optim.Adam(0.1, accumulate=2)
    step = stepper(*pair)
    step(), step(), step()
    other = stepper(*clone(pair))
    assert [other() for _ in range(4)] == [step() for _ in range(4)]


def fit(path, data=(X, Y), optimizer=None, change=lambda y: y, **options):
    gx.seed(0)
    w = gx.param([0.0, 0.0])

    def objective(x, y, training):
        return gx.losses.squared(nn.dropout(x, 0.1, training=training) @ w, change(y))

    history = gx.fit(
        objective, data, optimizer or optim.Adam(0.1), checkpoint=path, **{"batch_size": 4} | options | QUIET
    )
    return history, w.value.tolist()


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({"data": (X, -Y)}, r"data\[1\] has changed"),
        ({"data": (X[1:], Y[1:])}, r"\(21, 2\).*\(20, 2\)"),
        ({"validation": (X, -Y)}, r"validation\[1\] has changed"),
        ({"change": lambda y: -y}, "objective"),
        ({"optimizer": optim.AdamW(0.1)}, "optimizer was Adam, not AdamW"),
        ({"optimizer": optim.Adam(0.1, average=0.9)}, "average"),
    ],
)
def test_another_run_is_refused(path, other, difference):
    fit(path, validation=(X, Y))
    before = path.read_bytes()
    with pytest.raises(gx.GraphcError, match=f"another run.*{difference}.*init_from="):
        fit(path, **{"validation": (X, Y)} | other)
    assert path.read_bytes() == before


def test_a_new_run_starts_from_the_best_weights_of_another(path):
    _, best = fit(path, epochs=9, validation=(X, Y / 2), patience=9)
    history, weights = fit(None, (X, -Y), optim.SGD(0.0), init_from=path)
    assert (weights, history.epochs) == (best, 1)


def test_the_same_data_in_another_form_resumes(path):
    fit(path)
    assert fit(path, (np.asfortranarray(X, "float64"), Y.tolist()), epochs=2) == fit(None, epochs=2)


@pytest.mark.parametrize("batch_size", [2, 10, None])
def test_epochs_count_epochs_whatever_the_batch_size(path, batch_size):
    fit(path, epochs=3)
    history, _ = fit(path, epochs=10, batch_size=batch_size, optimizer=optim.Adam(0.1, accumulate=2))
    assert history.epochs == len(history.train["loss"]) == 10


def test_patience_and_validation_may_be_added(path):
    options = {"validation": (X, Y / 2), "epochs": 30, "patience": 4}
    fit(path, epochs=3, validation=(X, Y / 2))
    assert fit(path, **options) == fit(None, **options)
    path.unlink()
    fit(path, epochs=5)
    history, _ = fit(path, **options)
    assert np.isnan(history.validation["loss"][:5]).all() and history.epochs == history.best_epoch + 5 < 30


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_run_cut_within_an_epoch_resumes_there(path, accumulate):
    def run(path, steps):
        return fit(path, optimizer=optim.Adam(0.1, accumulate=accumulate), steps=steps, validation=(X, Y))

    assert run(path, 7) == run(path, 7) == run(None, 7)
    assert run(path, 13) == run(None, 13)


def test_a_run_cut_within_its_sequences_keeps_their_carry(path):
    def run(path, steps, batch_size=2):
        gx.seed(0)
        cell = nn.GRUCell(1, 2)

        def objective(carry, xs):
            carry, hs = gx.scan(cell, carry, xs)
            return carry, gx.mean(hs**2)

        options = {"window": 2, "initial": cell.initial, "batch_size": batch_size, "checkpoint": path}
        return gx.fit(objective, noise(6, 4, 1), optim.SGD(0.5), steps=steps, **options, **QUIET), cell.U.value.tolist()

    run(path, 2)
    assert run(path, 4) == run(None, 4)
    assert run(path, 9, batch_size=4)[0].epochs == 2


def test_ctrl_c_saves_the_step_that_is_under_way(path):
    def run(path, stop_at=None):
        gx.seed(0)
        w, calls = gx.param([0.0, 0.0]), itertools.count()

        def watch(y):
            if len(y) == 4 and next(calls) == stop_at:
                signal.raise_signal(signal.SIGINT)
            return y

        def objective(x, y):
            return gx.losses.squared(x @ w, gx.host_call(watch, y, like=y))

        history = gx.fit(objective, (X, Y), optim.Adam(0.1), batch_size=4, checkpoint=path, **QUIET)
        return history, w.value.tolist()

    with pytest.raises(KeyboardInterrupt):
        run(path, stop_at=2)
    assert gx.load(path, {}, strict=False)["fit"]["steps"] == 3
    assert run(path) == run(None)


def test_a_finished_run_says_that_new_settings_did_nothing(path):
    fit(path)
    with pytest.warns(UserWarning, match="another lr"):
        fit(path, optimizer=optim.Adam(0.5))
