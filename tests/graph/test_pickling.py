"""Pickles and deep copies of tensors, layers, optimizers and compiled functions."""

import copy
import io
import multiprocessing
import pickle
import threading

import numpy as np
import pytest
from random_programs import Writer

import fault_cases as cases
import fuzz
import graphc as gx
from graphc import nn
from graphc.charlm.alphabet import Alphabet
from graphc.charlm.model import Model
from graphc.charlm.settings import Settings
from graphc.graph import walk

DATA = np.linspace(-1, 1, 5 * 3 * 4, dtype="float32").reshape(5, 3, 4)


def unpickled(x):
    return pickle.loads(pickle.dumps(x))


both_ways = pytest.mark.parametrize("clone", [copy.deepcopy, unpickled])


@gx.custom_grad
def reversed_gradient(x):
    return x, gx.negative


def clipped_gradient(x):
    return x, gx.tanh


class Block(nn.Layer):
    def __init__(self):
        self.linear = nn.Linear(4, 4)
        self.scaled = 0.5 * gx.param(np.ones(4))

    @gx.checkpoint
    def __call__(self, x):
        return self.linear(x) * self.scaled


def unrolled(cell, x):
    return gx.scan(cell, cell.initial(x.shape[1]), x)[1]


CELLS = [nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.LayerNormLSTMCell, nn.GatedLinearCell]
LAYERS = {
    "linear": lambda: nn.Sequential(nn.Linear(4, 4), gx.tanh, nn.Dropout(0.5), nn.Residual(nn.Linear(4, 4), nn.gelu)),
    "norms": lambda: nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4), nn.BatchNorm(4), nn.Standardize(DATA)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 2, 2), nn.flatten),
    "attention": lambda: nn.MultiheadAttention(4, 2),
    "checkpoint": lambda: gx.checkpoint(nn.Linear(4, 4)),
    "vmap": lambda: gx.vmap(nn.Linear(4, 4)),
    "custom_grad": lambda: nn.Sequential(nn.Linear(4, 4), reversed_gradient, gx.custom_grad(clipped_gradient)),
    "method": Block,
}


def value_of(build):
    gx.seed(1)
    return nn.Sequential(build)(gx.constant(DATA), training=True).eval()


def assert_same_but_apart(original, twin):
    assert list(twin.variables) == list(original.variables)
    assert set(twin.variables.values()).isdisjoint(original.variables.values())
    for name, each in original.variables.items():
        np.testing.assert_array_equal(twin.variables[name].value, each.value)


@both_ways
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, clone):
    layer = LAYERS[name]()
    twin = clone(layer)
    assert_same_but_apart(layer, twin)
    np.testing.assert_array_equal(value_of(twin), value_of(layer))


def test_cells_and_the_other_stock_layers():
    stack = nn.Stacked(*(kind(4, 4) for kind in CELLS))
    np.testing.assert_array_equal(*(value_of(lambda x, c=c: unrolled(c, x)) for c in (stack, unpickled(stack))))
    model = Model(Settings(hidden=4, embed=3), Alphabet("abc"))
    for layer in (nn.Embedding(3, 2), nn.Conv2d(2, 2, 1), nn.Bidirectional(nn.GRUCell(2, 2), nn.GRUCell(2, 2)), model):
        assert_same_but_apart(layer, unpickled(layer))


@pytest.mark.parametrize("module", [gx, gx.nn, gx.nn.init, gx.losses, gx.random, gx.optim])
def test_public_functions_are_pickled_by_name(module):
    functions = [
        each for name, each in vars(module).items() if callable(each) and name in getattr(module, "__all__", [name])
    ]
    ours = [each for each in functions if getattr(each, "__module__", "").startswith("graphc")]
    assert ours and all(unpickled(each) == each for each in ours)


def training(backend):
    xs = gx.input("xs", ("time", "batch", 4))
    cell, head = nn.LSTMCell(4, 4), nn.Sequential(nn.BatchNorm(4), nn.Dropout(0.3), nn.Linear(4, 4), nn.Linear(4, 4))
    loss = gx.square(head(unrolled(cell, xs), training=True) - xs).mean()
    optimizer = gx.optim.Adam(gx.optim.cosine_decay(0.01, 100), clip_norm=1.0)
    return gx.compile([xs], {"loss": loss}, optimizer.minimize(loss), backend=backend), head, optimizer


def losses(step, count=3):
    return [float(step(DATA)["loss"]) for _ in range(count)]


@both_ways
def test_a_function_continues_bit_for_bit_on_variables_of_its_own(backend, clone):
    step, *_ = originals = training(backend)
    losses(step)
    twin, head, optimizer = twins = clone(originals)
    for original, each in zip(originals, twins):
        assert_same_but_apart(original, each)
    assert {*head.variables.values(), *optimizer.variables.values()} <= set(twin.variables.values())
    assert losses(twin) == losses(step)
    gx.seed(7)
    assert losses(twin) == losses(step)
    assert_same_but_apart(step, twin)


@both_ways
def test_a_seed_restarts_the_draws_of_a_copy(clone):
    draw = gx.compile([], gx.random.normal((3,)))
    first, twin = draw(), clone(draw)
    assert not np.array_equal(twin(), first)
    gx.seed(0)
    np.testing.assert_array_equal(twin(), first)


@both_ways
def test_variables_keep_their_order_through_copies_of_copies(clone):
    layer = nn.Linear(2, 2)
    layers = [layer, clone(layer), clone(layer)]
    for i, each in enumerate(layers):
        each.weight.value = np.full((2, 2), i)
    third, second, first = clone(clone(layers[::-1]))
    function = gx.compile([], third.weight + second.weight + first.weight, backend="numpy")
    assert [each.value[0, 0] for each in function.variables.values()] == [0, 1, 2]


@both_ways
def test_deep_graphs(clone):
    x = y = gx.input("x", ())
    chain = [y := y + 1 for _ in range(3000)]
    assert clone(y).eval(x=1) == 3001
    twin_x, *twins = clone([x, *chain])
    assert twins[0].inputs[0] is twin_x and twins[-1].inputs[0] is twins[-2]
    assert len(pickle.dumps(chain)) < 2 * len(pickle.dumps(y))


def test_a_pickler_that_is_still_open_does_not_disturb_the_next():
    y = gx.input("x", ())
    for _ in range(2000):
        y = -y
    pickler = pickle.Pickler(io.BytesIO())
    pickler.dump(y)
    assert unpickled(y).eval(x=2) == 2


@both_ways
def test_a_loop_and_its_copy_stay_apart_in_one_graph(clone):
    w = gx.param(2.0)

    def outer(carry, _):
        return gx.scan(lambda c, _: (c + carry * w, None), carry, length=2)[0], None

    y = gx.scan(outer, 1.0, length=2)[0]
    twin, twin_w = clone((y, w))
    twin_w.value = 1
    assert gx.compile([], [y, twin, *gx.grad(y * twin, [w, twin_w])], backend="numpy")() == [25, 9, 180, 300]


@pytest.mark.parametrize("seed", range(25))
def test_random_programs(seed):
    program = fuzz.Program(Writer(seed).program(), seed)
    function = gx.compile([*program.tensors, *program.sizes], program.outputs, program.updates, backend="numpy")
    twin, arguments = unpickled(function), program.arguments({"n": 3, "m": 2}, False)
    np.testing.assert_equal(twin(*arguments), function(*arguments))
    assert_same_but_apart(function, twin)


def test_a_function_is_pickled_between_two_steps():
    step, _ = cases.counting_step("numba")
    done = threading.Event()
    thread = threading.Thread(target=lambda: [step() for _ in iter(done.is_set, True)], daemon=True)
    thread.start()
    try:
        for _ in range(10):
            cases.steps_taken(unpickled(step).variables.values())
    finally:
        done.set()
    thread.join(60)


def in_another_process(step, tensor, norm):
    """The sizes, loops and attached updates that arrive must fit in with those that are declared here."""
    xs = gx.input("more", ("time", "batch", 4))
    total = gx.scan(lambda c, x: (c + x, None), tensor[0], tensor + norm(xs + 5, training=True))[0]
    (original,) = (x for x in walk.nodes([tensor]) if x.op.name == "input")
    result = gx.compile([original, xs], total, backend="numpy")(DATA, DATA)
    return losses(step), result, [each.value for each in norm.variables.values()], step


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_a_pool_of_processes(method):
    step, norm = training("numba")[0], nn.BatchNorm(4)
    tensor = norm(unrolled(nn.GRUCell(4, 4), gx.input("xs", ("time", "batch", 4))), training=True)
    losses(step)
    with multiprocessing.get_context(method).Pool(1) as pool:
        *theirs, returned = pool.apply_async(in_another_process, (step, tensor, norm)).get(cases.TIME_LIMIT)
    np.testing.assert_equal(theirs, list(in_another_process(step, tensor, norm)[:-1]))
    assert_same_but_apart(step, returned)
