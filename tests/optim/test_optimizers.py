import math

import numpy as np
import pytest

import graphc as gx
from graphc import optim
from toolkit_support import assert_close, noise, run

GRADIENTS = noise(20, 5) * np.geomspace(3, 0.01, 20, dtype="float32")[:, None]
START = noise(5, seed=1)


def stepper(optimizer, backend="numpy", start=START):
    """A param, and a function that applies the gradient that it is given."""
    w, g = gx.param(start, "w"), gx.input("g", np.shape(start))
    updates = optimizer.apply({w: g})
    return w, gx.compile([g], optimizer.grad_norm, updates, backend=backend)


def path(optimizer, backend="numpy", gradients=GRADIENTS):
    w, step = stepper(optimizer, backend)
    return np.array([(step(g), w.value)[1] for g in gradients])


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("sgd", "SGD", {}),
        ("sgd", "SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
        ("sgd", "SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("adagrad", "Adagrad", {}),
        ("adagrad", "Adagrad", {"initial_accumulator_value": 0.5, "weight_decay": 0.1}),
        ("adadelta", "Adadelta", {}),
        ("rmsprop", "RMSprop", {}),
        ("rmsprop", "RMSprop", {"momentum": 0.5, "centered": True, "alpha": 0.8}),
        ("adam", "Adam", {}),
        ("adam", "Adam", {"lr": 0.1, "betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.1}),
        ("adamw", "AdamW", {}),
        ("adamw", "AdamW", {"lr": 0.1}),
        ("adamax", "Adamax", {}),
        ("nadam", "NAdam", {}),
        ("nadam", "NAdam", {"lr": 0.1, "momentum_decay": 0.5}),
        ("amsgrad", "Adam", {"lr": 0.1, "betas": (0.9, 0.5)}),
    ],
)
def test_twenty_steps_match_pytorch(backend, ours, theirs, options):
    torch = pytest.importorskip("torch")
    w = torch.tensor(START, requires_grad=True)
    peer = getattr(torch.optim, theirs)([w], **options, **({"amsgrad": True} if ours == "amsgrad" else {}))
    for g, found in zip(GRADIENTS, path(optim.BY_NAME[ours](**options), backend)):
        w.grad = torch.tensor(g)
        peer.step()
        assert_close(found, w, 2e-6)


def by_formula(name):
    w, (m, z, u, v, total, largest, top), product = START.astype(float), np.zeros((7, 5)), 1
    for t, g in enumerate(GRADIENTS.astype(float), 1):
        m, z, v, total = 0.9 * m + 0.1 * g, 0.8 * z + 0.2 * g * g, 0.9 * v + g, total + g * g
        largest, top = np.maximum(largest, z), np.maximum(0.8 * top, abs(g) + 0.01)
        delta = np.sqrt((u + 0.01) / (z + 0.01)) * g
        u = 0.8 * u + 0.2 * delta**2
        now, then = (0.9 * (1 - 0.5 * 0.96 ** (0.004 * i)) for i in (t, t + 1))
        product *= now
        mean, root = m / (1 - 0.9**t), np.sqrt(z / (1 - 0.8**t)) + 0.01
        directions = {
            "sgd": g,
            "nesterov": g + 0.9 * v,
            "momentum": m,
            "adagrad": g / (np.sqrt(total) + 0.01),
            "adadelta": delta,
            "rmsprop": g / (np.sqrt(z) + 0.01),
            "textbook rmsprop": g / np.sqrt(z + 0.01),
            "adam": mean / root,
            "textbook adam": m / np.sqrt(z + 0.01),
            "adamw": mean / root + 0.01 * w,
            "adamax": mean / top,
            "nadam": ((1 - now) * g / (1 - product) + then * m / (1 - product * then)) / root,
            "amsgrad": mean / (np.sqrt(largest / (1 - 0.8**t)) + 0.01),
        }
        w = w - 0.1 * directions[name]
    return w


def test_twenty_steps_match_the_formulas(backend):
    adams = ("adam", "adamw", "adamax", "nadam", "amsgrad")
    optimizers = {name: optim.BY_NAME[name](0.1, (0.9, 0.8), 0.01) for name in adams} | {
        "sgd": optim.SGD(0.1),
        "nesterov": optim.SGD(0.1, momentum=0.9, nesterov=True),
        "momentum": optim.Momentum(0.1),
        "adagrad": optim.AdaGrad(0.1, eps=0.01),
        "adadelta": optim.Adadelta(0.1, 0.8, 0.01),
        "rmsprop": optim.RMSProp(0.1, 0.8, 0.01),
        "textbook rmsprop": optim.RMSProp(0.1, 0.8, 0.01, eps_inside_sqrt=True),
        "textbook adam": optim.Adam(0.1, (0.9, 0.8), 0.01, eps_inside_sqrt=True, bias_correction=False),
    }
    assert set(optim.BY_NAME) <= set(optimizers)
    g, params, updates = gx.input("g", (5,)), {name: gx.param(START) for name in optimizers}, {}
    for name, optimizer in optimizers.items():
        updates |= optimizer.apply({params[name]: g})
    step = gx.compile([g], [], updates, backend=backend)
    for gradient in GRADIENTS:
        step(gradient)
    for name, param in params.items():
        np.testing.assert_allclose(param.value, by_formula(name), atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e19), ("float64", 1e200)])
def test_clipping_by_norm_does_not_overflow(backend, dtype, scale):
    a, b, g = gx.param([0.0], dtype=dtype), gx.param([0.0], dtype=dtype), gx.input("g", (2,), dtype)
    optimizer = optim.SGD(1.0, clip_norm=1.0)
    updates = optimizer.apply({a: g[:1], b: g[1:]})
    step = gx.compile([g], optimizer.grad_norm, updates, backend=backend)
    assert step([3 * scale, 4 * scale]) == pytest.approx(5 * scale)
    assert_close([a.value[0], b.value[0]], [-0.6, -0.8])
    step([0.3, 0.4])
    step([0, 0])
    assert_close([a.value[0], b.value[0]], [-0.9, -1.2])


def test_clipping_by_value():
    assert_close(path(optim.SGD(1.0, clip_value=0.5))[0], START - GRADIENTS[0].clip(-0.5, 0.5))


def test_a_non_finite_gradient_changes_nothing_but_the_count_of_skips(backend):
    optimizer = optim.Adam(0.1, clip_value=1.0, average=0.5, accumulate=2)
    _, step = stepper(optimizer, backend)
    for bad in (np.nan, np.inf):
        step(GRADIENTS[0])
        before = {name: each.value for name, each in step.variables.items()}
        with pytest.warns(gx.SkippedStepWarning):
            step([0, 0, bad, 0, 0])
        assert [name for name, old in before.items() if (step.variables[name].value != old).any()] == [
            "optimizer.skipped"
        ]
    assert optimizer.skipped.value == 2
    with pytest.raises(gx.DivergedError), pytest.warns(gx.SkippedStepWarning):
        for _ in range(100):
            step([np.nan] * 5)


def rates(optimizer, count):
    return -np.diff(path(optimizer, gradients=np.ones((count, 5)))[:, 0], prepend=START[0])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (optim.step_decay(1.0, every=2, factor=0.5), [1, 1, 0.5, 0.5, 0.25]),
        (optim.exponential_decay(1.0, 0.25, every=2), [1, 0.5, 0.25, 0.125]),
        (optim.cosine_decay(1.0, 3, final=0.2), [1, 0.8, 0.4, 0.2, 0.2]),
        (optim.warm_up(1.0, 4), [0.25, 0.5, 0.75, 1, 1]),
        (optim.warm_up(optim.cosine_decay(1.0, 2), 2), [0.5, 1, 1, 0.5, 0]),
        (lambda step: 1 / (step + 1), [1, 1 / 2, 1 / 3]),
    ],
)
def test_schedules(schedule, expected):
    assert_close(rates(optim.SGD(schedule), len(expected)), expected)


@pytest.mark.parametrize("lr", [1.0, optim.step_decay(1.0, 100)])
def test_an_assigned_rate_holds_from_the_next_call(backend, lr):
    optimizer = optim.SGD(lr)
    w, step = stepper(optimizer, backend, 0.0)
    step(1)
    optimizer.lr = 0.5
    step(1)
    optimizer.lr *= 0.5
    step(1)
    assert (optimizer.lr, w.value) == (0.25, -1.75)
    optimizer.lr = lr
    step(1)
    assert w.value == -2.75
    with pytest.raises(gx.GraphcError, match="only a number"):
        optimizer.lr = optim.warm_up(1.0, 5)


def test_the_rate_may_be_an_input():
    w, lr = gx.param(1.0), gx.input("lr", ())
    gx.compile([lr], [], optim.SGD(lr).minimize(w * w), backend="numpy")(0.25)
    assert w.value == 0.5


def test_accumulation_equals_one_step_on_the_mean_gradient():
    options = {"lr": optim.exponential_decay(0.1, 0.5), "clip_norm": 0.5}
    found = path(optim.AdamW(accumulate=4, **options))
    assert_close(found[3::4], path(optim.AdamW(**options), gradients=GRADIENTS.reshape(5, 4, 5).mean(1)))
    assert (found[:3] == START).all() and (found[4:7] == found[3]).all()


def test_the_moving_average_is_lent_to_the_params():
    optimizer = optim.SGD(1.0, average=0.75)
    w, step = stepper(optimizer, start=8.0)
    with optimizer.averaged():
        assert w.value == 8
    step(4)
    step(4)
    with pytest.raises(KeyError), optimizer.averaged():
        assert w.value == 0.75 * 4
        raise KeyError
    assert w.value == 0


def test_groups_have_their_own_settings():
    a, b, c = (gx.param(1.0) for _ in range(3))
    groups = [{"params": [a], "lr": 0.5, "weight_decay": 0.0}, {"params": b, "lr_scale": 0.1}]
    optimizer = optim.SGD(1.0, weight_decay=1.0, groups=groups)
    step = gx.compile([], [], optimizer.minimize(a + b + c), backend="numpy")
    optimizer.lr = 2.0
    step()
    assert_close([a.value, b.value, c.value], [0.5, 0.6, -3])


def test_only_unfrozen_params_with_a_gradient_are_trained():
    body, norm, head, target = gx.nn.Linear(2, 2), gx.nn.BatchNorm(2), gx.nn.Linear(2, 1), gx.param(1.0)
    model = gx.nn.Sequential(body, norm, head).freeze()
    loss = gx.sum(model(noise(3, 2), training=True)) * gx.stop_gradient(target)

    def trained(params=None):
        return {each for each in optim.AdamW().minimize(loss, params) if not each.name.startswith("optimizer")}

    with pytest.raises(gx.GraphcError, match="frozen"):
        trained()
    head.unfreeze()
    assert trained() == trained(model) == {head.weight, head.bias}
    model.unfreeze()
    assert trained(norm.variables.values()) == {norm.weight, norm.bias}
    assert len(trained()) == 6


def test_params_are_found_through_every_kind_of_control_flow():
    a, b, c, d = params = [gx.param(2.0) for _ in range(4)]
    looped = gx.scan(lambda h, _: (h * a, None), 1.0, length=2)[0] + gx.while_loop(
        lambda h: h < 3, lambda h: h * b, 1.0, 9
    )
    loss = looped + gx.cond(c > 0, lambda: c * c, lambda: c) + gx.grad(d**3 / 3, d)
    gx.compile([], [], optim.SGD(1.0).minimize(loss), backend="numpy")()
    assert [param.value for param in params] == [-2] * 4


def test_merging_refuses_two_updates_of_a_variable():
    w, count = gx.param(1.0, "w"), gx.state(0)
    updates = optim.SGD().minimize(w * w)
    for merged in (updates | {count: count + 1}, {count: count + 1} | updates):
        assert set(merged) == {*updates, count} and count not in updates
        for clash in (lambda m: m | {w: w}, lambda m: {w: w} | m, lambda m: m.__ior__({w: w})):
            with pytest.raises(gx.GraphcError, match=r"'w'.*twice"):
                clash(merged)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: optim.SGD(-1), "`lr`"),
        (lambda w: optim.SGD(math.nan), "`lr`"),
        (lambda w: optim.SGD([w], 0.1), "`lr`"),
        (lambda w: optim.SGD(nesterov=True), "momentum"),
        (lambda w: optim.Adam(betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda w: optim.Adam(clip_norm=0), "clip_norm"),
        (lambda w: optim.Adam(accumulate=0), "accumulate"),
        (lambda w: optim.Adam(groups=[{"params": w, "clip_norm": 1}]), "a group is"),
        (lambda w: optim.Adam(groups=[{"params": w}, {"params": w}]), "two groups"),
        (lambda w: optim.Adam().minimize(w * w), "scalar"),
        (lambda w: optim.Adam().minimize(gx.mean(w > 0)), "comparison"),
        (lambda w: optim.Adam().minimize(gx.losses.zero_one(w, [1, 1]) + gx.losses.l2(w)), "0-1 loss is a step"),
        (lambda w: optim.Adam().apply({w: gx.zeros(3)}), "shape"),
        (lambda w: optim.Adam().apply({gx.state(0.0): 1.0}), "cannot be trained"),
        (lambda w: optim.Adam().averaged().__enter__(), "no moving average"),
        (lambda w: optim.Adam().grad_norm, "no gradient yet"),
        (lambda w: run(optim.SGD(w).rate), "scalar"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(gx.GraphcError, match=message):
        make(gx.param([1.0, 2.0]))
