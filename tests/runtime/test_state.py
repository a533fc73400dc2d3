"""Statistics, counts and draws follow what really happened."""

import numpy as np
import pytest

import graphc as gx
from graphc import nn, optim
from toolkit_support import assert_close, noise

XS = noise(3, 4, 2) + 10


def running_mean(run, backend="numpy"):
    norm = nn.BatchNorm(2, momentum=1.0)
    gx.compile([], run(lambda x: norm(x, training=True).sum()), backend=backend)()
    return norm.running_mean.value


def counted(step, steps):
    xs = gx.asarray(XS)
    return gx.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, c[1] + step(xs[c[0]])), (0, 0.0), 50)[1]


LOOPS = {
    "while": lambda step: counted(step, 3),
    "chunks": lambda step: gx.scan(lambda c, x: (c + step(x), None), 0.0, XS, checkpoint_every=2)[0],
    "cond": lambda step: gx.vmap(lambda x: gx.cond(x[0, 0] > 0, step, lambda x: 0.0, x))(np.concatenate([XS, -XS])),
    "ragged": lambda step: gx.vmap(lambda n: counted(step, n))(np.int32([0, 3, 0])),
    "custom": lambda step: gx.vmap(gx.custom_grad(lambda x: (step(x), lambda g: None)))(XS),
}


@pytest.mark.parametrize("name", LOOPS)
def test_only_the_steps_that_are_taken_count(backend, name):
    assert_close(running_mean(LOOPS[name], backend), XS.mean((0, 1)))


def test_no_step_means_no_update():
    assert not running_mean(lambda step: counted(step, 0)).any()
    uses, xs = gx.state(0), gx.input("xs", ("n",))
    function = gx.compile([xs], gx.vmap(lambda x: gx.with_update(x, uses, uses + 1))(xs), backend="numpy")
    function([]), function([1, 2, 3])
    assert uses.value == 1


def test_updates_apply_in_the_order_of_declaration():
    total = gx.state(1.0)
    first, second = gx.with_update(1.0, total, total * 2), gx.with_update(1.0, total, total + 1)
    gx.compile([], [second, first], backend="numpy")()
    assert total.value == 3


def test_an_update_inside_custom_grad_applies_once():
    norm, x = nn.BatchNorm(2), gx.constant(XS[0])
    y = gx.custom_grad(lambda x: (norm(x, training=True), lambda g: g))(x)
    results = gx.compile([], [y, *gx.grad(y.sum(), [x, norm.bias])], backend="numpy")()
    assert_close(results[1:], [np.ones((4, 2)), np.full(2, 4)])
    assert_close(norm.running_mean.value, 0.1 * XS[0].mean(0))
    in_backward = gx.custom_grad(lambda x: (x, lambda g: norm(g, training=True)))(x)
    with pytest.raises(gx.GraphcError, match="backward cannot update"):
        gx.compile([], in_backward)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"average": 0.5}])
def test_one_optimizer_trains_two_models_as_two_would(options):
    def run(optimizers):
        params = [gx.param(1.0), gx.param(2.0)]
        steps = [gx.compile([], [], each.minimize(w**4), backend="numpy") for w, each in zip(params, optimizers)]
        for step in steps * 6:
            step()
        if "average" not in options:
            return [w.value for w in params]
        with optimizers[0].averaged(), optimizers[1].averaged():
            return [w.value for w in params]

    assert_close(run([optim.Adam(0.1, **options)] * 2), run([optim.Adam(0.1, **options) for _ in range(2)]))


def test_a_param_that_joins_late_starts_its_own_count():
    a, b, optimizer = gx.param(1.0), gx.param(1.0), optim.Adam(0.1)
    early = gx.compile([], [], optimizer.minimize(a * b, a), backend="numpy")
    for _ in range(50):
        early()
    gx.compile([], [], optimizer.minimize(a + b), backend="numpy")()
    assert_close(b.value, 0.9)


@pytest.mark.parametrize("name", ["adam", "amsgrad", "nadam", "rmsprop", "adagrad", "adadelta"])
def test_a_gradient_too_large_to_square_is_skipped(backend, name):
    def run(gradients, **options):
        w, g = gx.param(1.0), gx.input("g", ())
        step = gx.compile([g], [], optim.BY_NAME[name](**options).apply({w: g}), backend=backend)
        for gradient in gradients:
            step(gradient)
        return w.value

    with pytest.warns(gx.SkippedStepWarning):
        assert run([1, 2e22, 1]) == run([1, 1])
    assert run([1, 2e22, 1], clip_norm=1.0) == pytest.approx(run([1, 1, 1]))


def test_seeding_restarts_functions_that_exist(backend):
    actions = gx.random.randint(0, 1000, 8)
    act = gx.compile([], actions, backend=backend)

    def after(seed, function=lambda: act):
        gx.seed(seed)
        function = function()
        return [tuple(function()) for _ in range(3)]

    draws = [after(seed) for seed in range(4)]
    assert len({each for calls in draws for each in calls}) == 12
    assert after(2) == draws[2] == after(2, lambda: gx.compile([], actions, backend=backend))


def test_a_private_seed_leaves_the_callers_draws_alone():
    def draws(between):
        gx.seed(4)
        function = gx.compile([], gx.random.uniform(), backend="numpy")
        first = function()
        between()
        return first, function(), gx.random.uniform().eval(), nn.Linear(1, 1).weight.value.item()

    def private():
        with gx.random.private_seed(4):
            nn.Linear(1, 1), gx.random.uniform(), gx.seed(5)

    assert draws(private) == draws(lambda: None)


@pytest.mark.parametrize(
    "loop", [lambda f: gx.vmap(f)(XS), lambda f: gx.while_loop(lambda x: x.sum() > 0, f, XS, max_steps=2)]
)
def test_a_layer_cannot_be_made_inside_a_loop(loop):
    with pytest.raises(gx.GraphcError, match="all steps would share it"):
        loop(lambda x: nn.Linear(2, 2)(x))
