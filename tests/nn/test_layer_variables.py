"""A layer's variables are found, named and copied, whatever holds them; and `training` reaches what takes it."""

import collections
import copy
import dataclasses
import functools
import logging
import operator
import pickle
import sys
import types

import numpy as np
import pytest

import graphc as gx
from graphc import nn
from graphc.graph.naming import Name
from toolkit_support import assert_close, noise, run

X = noise(4, 2)
SHARED = nn.Linear(2, 2)


def through_a_helper(x):
    return SHARED(x)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    inner: object

    def __call__(self, x):
        return self.inner(x)


class Plain:
    def __init__(self, inner):
        self.inner = inner

    @property
    def chosen(self):
        return self.inner

    def forward(self, x):
        return self.chosen(x)

    @gx.checkpoint
    def recomputed(self, x):
        return self.inner(x)


def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return function(*arguments, **options)

    return wrapper


def forwarding(function):
    return lambda *arguments, **options: function(*arguments, **options)


def by_key(holder, key):
    return lambda x: holder[key](x)


WRAPPERS = {  # each with what it adds to the names
    "checkpoint": (gx.checkpoint, ""),
    "nested": (lambda f: gx.checkpoint(gx.vmap(gx.checkpoint(f))), ""),
    "vmap": (gx.vmap, ""),
    "custom_grad": (lambda f: gx.custom_grad(lambda x: (f(x), lambda g: g)), ""),
    "partial": (functools.partial, ""),
    "partial argument": (lambda f: functools.partial(operator.call, f), ""),
    "bound method": (lambda f: f.__call__, ""),
    "decorator": (decorated, ""),
    "lambda": (forwarding, ""),
    "default": (lambda f: lambda x, inner=f: inner(x), ""),
    "comprehension": (lambda f: lambda x: sum(f(each) for each in [x]), ""),
    "slots": (Slotted, "inner."),
    "property": (lambda f: Plain(f).forward, "inner."),
    "checkpointed method": (lambda f: Plain(f).recomputed, "inner."),
    "deque": (lambda f: by_key(collections.deque([f]), 0), "0."),
    "object array": (lambda f: by_key(np.array([None, f]), 1), "1."),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_block_is_named_frozen_and_copied(kind):
    (wrap, extra), block = WRAPPERS[kind], nn.Linear(2, 2)
    model = nn.Sequential(wrap(block), nn.Linear(2, 1, bias=False))
    names = {f"layers.0.{extra}weight", f"layers.0.{extra}bias", "layers.1.weight"}
    assert set(model.variables) == names and all(type(name) is Name for name in model.variables)
    twin, before = copy.deepcopy(model.freeze()), run(model(X))
    assert set(twin.variables) == names and not block.weight.trainable
    block.weight.value = np.zeros((2, 2))
    assert_close(run(twin(X)), before)
    assert not np.allclose(run(model(X)), before)
    assert all(each.trainable for each in twin.unfreeze().variables.values()) and not block.weight.trainable


def test_files_go_between_a_checkpointed_block_and_a_bare_one(tmp_path):
    wrapped, bare = nn.Sequential(gx.checkpoint(nn.Linear(2, 2))), nn.Sequential(nn.Linear(2, 2))
    gx.save(tmp_path / "file", wrapped.variables)
    gx.load(tmp_path / "file", bare.variables)
    assert_close(run([bare(X), gx.losses.l2(bare)]), run([wrapped(X), gx.losses.l2(wrapped.layers[0])]))
    assert set(copy.deepcopy(wrapped.layers[0]).variables.values()).isdisjoint(wrapped.variables.values())


@pytest.mark.parametrize("function", [lambda x: SHARED(x), lambda x: through_a_helper(x)])
def test_a_function_holds_the_globals_that_it_reads(function):
    model = nn.Sequential(function)
    assert model.variables["layers.0.weight"] is SHARED.weight
    twin = copy.deepcopy(copy.deepcopy(model))
    twin.variables["layers.0.weight"].value = np.zeros((2, 2))
    assert_close(run(twin(X)), np.tile(SHARED.bias.value, (4, 1)))
    assert SHARED.weight.value.all()


def test_a_copy_that_would_share_is_refused():
    class Reader(nn.Layer):
        def __call__(self, x):
            return SHARED(x)

    class Tied(nn.Layer):
        table = SHARED

    this = sys.modules[__name__]
    for model in (Reader(), Tied(), nn.Sequential(lambda x: this.SHARED(x))):
        assert set(model.variables.values()) == {SHARED.weight, SHARED.bias}
        with pytest.raises(gx.GraphcError, match=r"would share.*weight"):
            copy.deepcopy(model)
    assert copy.deepcopy(nn.Sequential(SHARED), {id(SHARED): SHARED}).layers[0] is SHARED


def test_a_function_of_self_holds_only_what_it_reads():
    class Model(nn.Layer):
        def __init__(self):
            self.body = nn.Sequential(lambda x: self.first(x), gx.checkpoint(self.middle))
            self.first, self.second, self.head = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)

        def middle(self, x):
            return self.second(x)

    model = Model()
    model.body.freeze()
    assert [name for name, each in model.variables.items() if each.trainable] == ["head.weight", "head.bias"]
    twin = copy.deepcopy(model)
    assert set(twin.body.variables.values()) == {*twin.first.variables.values(), *twin.second.variables.values()}


def test_optimizers_functions_and_modules_are_not_entered():
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    x, model.optimizer = gx.input("x", ("n", 2)), gx.optim.Adam()
    model.loss = gx.sum(other(model(x)))
    model.step = gx.compile([x], [], model.optimizer.minimize(model.loss), backend="numpy")
    model.more = [sys.modules[__name__], logging.getLogger(), gx.relu, model.step.__call__, Plain, range(10**12)]
    assert list(model.variables) == ["weight", "bias"]


def test_other_holders():
    model, cell = nn.Layer(), Slotted(nn.Linear(1, 1, bias=False))
    model.stack, model.space = nn.Stacked(cell), types.SimpleNamespace(w=gx.param(1.0))
    model.scale, (a, b) = gx.exp(gx.param(0.0)), (gx.param(1.0), gx.param(2.0))
    model.both = lambda: a + b
    assert set(model.variables) == {"stack.cells.0.inner.weight", "space.w", "scale", "both.a", "both.b"}
    twin = copy.deepcopy(model)
    twin.variables["scale"].value = 1
    assert_close(run([model.scale, twin.scale]), [1, np.e])


def test_a_set_gives_no_names():
    model = nn.Layer()
    model.undecayed = {bias := gx.param(0.0)}
    with pytest.raises(gx.GraphcError, match=r"set 'undecayed'.*use a list"):
        model.freeze()
    model.space = types.SimpleNamespace(bias=bias)
    assert list(model.variables) == ["space.bias"]


def test_names_never_collide():
    model, params = nn.Layer(), [gx.param(0.0) for _ in range(4)]
    model.d = {1: params[0], "1": params[1], "a.b": params[2], "a": {"b": params[3]}}
    assert model.variables == dict(zip(["['d'][1]", "d.1", "['d']['a.b']", "d.a.b"], params))


def test_a_layer_without_variables_can_be_pickled():
    assert pickle.loads(pickle.dumps(nn.Dropout(0.25))).rate == 0.25


def dropping(x, training=False):
    return nn.dropout(x, 1.0, training=training)


@pytest.mark.parametrize("wrap", [decorated, forwarding, functools.partial, gx.checkpoint, nn.Sequential])
def test_training_passes_through_wrappers_to_those_that_take_it(wrap):
    for wrapped in (wrap, lambda f: forwarding(gx.checkpoint(wrap(f)))):
        model = nn.Residual(wrapped(gx.relu), wrapped(dropping), shortcut=wrapped(nn.Dropout(1.0)))
        assert not run(model(X, training=True)).any()
        assert_close(run(model(X, training=False)), X + X.clip(0))
        with pytest.raises(gx.GraphcError, match=r"Dropout differs.*training=True"):
            model(X)


def test_a_partial_keeps_the_training_that_it_binds():
    assert_close(run(nn.Sequential(functools.partial(dropping, training=False))(X, training=True)), X)


def test_a_wrapper_that_cannot_pass_training_on_is_refused():
    with pytest.raises(gx.GraphcError, match="dropping takes `training`, but its wrapper does not"):
        nn.Sequential(functools.wraps(dropping)(lambda x: dropping(x)))(X, training=True)


def test_a_layers_own_type_error_is_not_hidden():
    def faulty(x, training=False):
        return gx.relu(x, training=True) if training else x

    with pytest.raises(TypeError, match="training"):
        nn.Sequential(forwarding(faulty))(X, training=True)


def test_training_reaches_a_cells_activations():
    class Dropping(nn.Cell):
        def activations(self, carry, x, training=False):
            return carry, {"h": dropping(x, training)}

    for cell in (Dropping(2, 2), nn.Stacked(gx.checkpoint(Dropping(2, 2)))):
        assert [run(nn.unroll(cell, X[None], training=flag)[1]).any() for flag in (False, True)] == [True, False]
