import itertools

import numpy as np
import pytest

import graphc as gx
from graphc import nn
from graphc.graph import tree
from toolkit_support import assert_close, noise, run, sigmoid


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def rnn(p, h, c, x):
    return np.tanh(x @ p["W"] + h @ p["U"] + p["b"]), c


def gru(p, h, c, x):
    a, b = np.split(x @ p["W"] + p["b"], 3, -1), np.split(h @ p["U"], 3, -1)
    z = sigmoid(a[1] + b[1])
    return z * h + (1 - z) * np.tanh(a[2] + sigmoid(a[0] + b[0]) * (b[2] + p["b_candidate"])), c


def lstm(p, h, c, x, norm=lambda x: x):
    i, f, g, o = np.split(norm(x @ p["W"] + h @ p["U"] + p["b"]), 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(norm(c)), c


def gated_linear(p, h, c, x):
    delta, v, g = np.split(x @ p["W"] + p["b"], 3, -1)
    c = v + (c - v) * sigmoid(-delta) ** np.exp(p["log_rate"])
    return c * g * sigmoid(g), c


FORMULAS = {
    nn.RNNCell: rnn,
    nn.GRUCell: gru,
    nn.LSTMCell: lstm,
    nn.LayerNormLSTMCell: lambda *arguments: lstm(*arguments, normalised),
    nn.GatedLinearCell: gated_linear,
}


@pytest.mark.parametrize("kind", FORMULAS)
def test_cells_match_their_formulas(backend, kind):
    cell, xs, data = kind(3, 4), gx.input("xs", ("time", "batch", 3)), noise(5, 2, 3)
    _, named = gx.scan(cell.activations, cell.initial(xs.shape[1]), xs)
    found, named = gx.compile([xs], (nn.unroll(cell, xs)[1], named), backend=backend)(data)
    weights, h, c = {name: each.value for name, each in cell.variables.items()}, np.zeros((2, 4)), 0
    for t, x in enumerate(data):
        h, c = FORMULAS[kind](weights, h, c, x)
        assert_close([found[t], named["h"][t]], [h, h])
    assert {each.shape for each in named.values()} == {(5, 2, 4)}


def deep():
    return nn.Stacked(nn.Bidirectional(nn.LSTMCell(3, 2), nn.GRUCell(3, 2)), nn.RNNCell(4, 3))


def test_a_padded_batch_equals_its_sequences_one_by_one(backend):
    model, xs, lengths = deep(), gx.input("xs", ("time", "batch", 3)), gx.input("lengths", ("batch",), "int32")
    params = list(model.variables.values())

    def compiled(inputs, backend, **options):
        last, ys = nn.unroll(model, xs, **options)
        return gx.compile(inputs, (last, ys, gx.grad(gx.sum(ys) + gx.sum(last[1]), params)), backend=backend)

    padded, alone = compiled([xs, lengths], backend, lengths=lengths), compiled([xs], "numpy")
    data, ends = noise(5, 4, 3), [5, 2, 0, 1]
    data[np.arange(5)[:, None] >= ends] = np.nan
    last, ys, gradients = padded(data, ends)
    singles = [alone(data[:end, [i]]) for i, end in enumerate(ends)]
    for i, (end, (own_last, own_ys, _)) in enumerate(zip(ends, singles)):
        assert_close([[x[[i]] for x in tree.leaves(last)], ys[:end, [i]]], [own_last, own_ys])
        assert not ys[end:, i].any()
    assert_close(gradients, [sum(parts) for parts in zip(*(single[2] for single in singles))])
    with pytest.raises(gx.OutOfRangeError, match="length is 6, but the batch has 5"):
        padded(data, [6, 1, 1, 1])


def test_a_reset_divides_a_sequence_in_both_directions(backend):
    model, data, resets = deep(), noise(6, 2, 3), np.zeros((6, 2), bool)
    resets[2, 0] = resets[5, 1] = True
    _, ys = run(nn.unroll(model, data, resets=resets, lengths=[6, 4]), backend)
    pieces = [run(nn.unroll(model, piece)[1]) for piece in (data[:2, :1], data[2:, :1], data[:4, 1:])]
    assert_close([ys[:2, :1], ys[2:, :1], ys[:4, 1:]], pieces)


def test_a_reset_at_the_first_step_overrides_the_given_carry():
    cell, data = nn.GRUCell(3, 2), noise(3, 1, 3)
    assert_close(run(nn.unroll(cell, data, gx.ones((1, 2)), resets=[[1], [0], [0]])), run(nn.unroll(cell, data)))


def test_a_stack_is_a_cell_too():
    stack, data = nn.Stacked(nn.LSTMCell(3, 4), nn.GRUCell(4, 2), dropout=0.5), noise(5, 2, 3)
    stepped = gx.scan(lambda carry, x: stack(carry, x, training=False), stack.initial(2), data)
    used, trained = (run(nn.unroll(stack, data, training=training)) for training in (False, True))
    assert_close(used, run(stepped))
    assert_close(trained[0][0], used[0][0])
    assert not np.allclose(trained[1], used[1])


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}, {"bias": False}])
def test_pytorch_weights_give_the_same_outputs(backend, kind, options):
    torch = pytest.importorskip("torch")
    module, data, lengths = getattr(torch.nn, kind)(3, 4, **options), noise(5, 3, 3), [5, 3, 1]
    packed, _ = module(torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(data), lengths))
    model = nn.from_torch(torch.nn.ModuleDict({"encoder": module}).state_dict(), "encoder", nonlinearity="tanh")
    assert_close(
        run(nn.unroll(model, data, lengths=lengths)[1], backend), torch.nn.utils.rnn.pad_packed_sequence(packed)[0]
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("RNN", {"nonlinearity": "relu", "num_layers": 2}), ("GRU", {"bias": False}), ("LSTM", {"batch_first": True})],
)
def test_pytorch_modules_give_the_same_outputs(kind, options, dtype):
    torch = pytest.importorskip("torch")
    module, data = getattr(torch.nn, kind)(3, 4, **options).to(getattr(torch, dtype)), noise(5, 2, 3)
    torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
    model = nn.from_torch(torch.nn.ModuleDict({"encoder": module}), "encoder.")
    found = run(nn.unroll(model, data)[1])
    assert found.dtype == dtype.replace("bfloat16", "float32")
    assert any(name.endswith("b") for name in model.variables) == module.bias
    if dtype == "bfloat16":
        module.float()  # which also computes the parametrized weight with more digits
    axes = (0, int(module.batch_first))
    expected = module(torch.tensor(data.astype(found.dtype)).swapaxes(*axes))[0].swapaxes(*axes)
    assert_close(found, expected, {"float64": 1e-12, "float32": 2e-5, "bfloat16": 1e-2}[dtype])


def test_pytorch_modules_keep_their_dropout_and_frozen_weights():
    torch = pytest.importorskip("torch")
    module, cell = torch.nn.GRU(3, 4, 2, dropout=0.25), torch.nn.RNNCell(3, 2, bias=False, nonlinearity="relu")
    module.weight_hh_l1.requires_grad = module.bias_hh_l0.requires_grad = False
    model = nn.from_torch(module)
    assert [name for name, each in model.variables.items() if not each.trainable] == [
        "cells.0.b_candidate",
        "cells.1.U",
    ]
    assert model.between.rate == 0.25 and all(each.trainable for each in model.unfreeze().variables.values())
    assert_close(
        run(nn.from_torch(cell)(gx.zeros((5, 2)), gx.asarray(noise(5, 3)))[0]), cell(torch.tensor(noise(5, 3)))
    )
    weights = module.bfloat16().state_dict()
    assert_close(nn.from_torch(weights).cells[0].W.value, weights["weight_ih_l0"].float().T, 0)


def test_pytorch_modules_that_cannot_be_read_are_refused():
    torch, prune = pytest.importorskip("torch"), pytest.importorskip("torch.nn.utils.prune")
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.GRU(3, 4), "weight_hh_l0")
    cases = {
        "pass the module itself": (normed.state_dict(), None),
        "remove the hook": (prune.identity(torch.nn.GRU(3, 4), "weight_hh_l0"), None),
        "the module's is 'tanh'": (torch.nn.RNN(3, 4), "relu"),
        "only a plain RNN": (torch.nn.LSTM(3, 4), "relu"),
        "proj_size": (torch.nn.LSTM(3, 4, proj_size=2), None),
        "try the prefix '0'": (torch.nn.Sequential(torch.nn.GRU(3, 4)), None),
    }
    for message, (module, nonlinearity) in cases.items():
        with pytest.raises(gx.GraphcError, match=message):
            nn.from_torch(module, nonlinearity=nonlinearity)


def test_pytorch_weights_load_without_pytorch():
    weights = {"weight_ih": noise(6, 3), "weight_hh": noise(6, 2), "bias_ih": np.ones(6), "bias_hh": np.arange(6)}
    cell = nn.from_torch(weights)
    assert isinstance(cell, nn.GRUCell) and (cell.W.value == weights["weight_ih"].T).all()
    assert cell.b.value.tolist() == [1, 2, 3, 4, 1, 1] and cell.b_candidate.value.tolist() == [4, 5]


def test_a_wide_beam_finds_the_most_probable_sequence(backend):
    tables = noise(3, 3, 3, seed=1)  # the logits after each pair of tokens; token 0 ends a sequence
    log_p = tables - np.log(np.exp(tables).sum(-1, keepdims=True))
    firsts = gx.input("firsts", ("batch",), "int32")

    def score(first, tokens):
        seen = [first, first, *tokens]
        return sum(log_p[tuple(seen[t : t + 3])] for t in range((*tokens, 0).index(0) + 1) if t < len(tokens))

    def search(width):
        found = nn.beam_search(
            lambda earlier, tokens: (tokens, gx.asarray(tables)[earlier, tokens]),
            firsts,
            firsts,
            end=0,
            length=4,
            width=width,
        )
        return gx.compile([firsts], found, backend=backend)([0, 1, 2])

    (greedy, greedy_scores), (best, best_scores) = search(1), search(27)
    for first in range(3):
        expected = [first, first]
        for t in range(4):
            expected.append(0 if t and expected[-1] == 0 else log_p[expected[-2], expected[-1]].argmax())
        assert greedy[:, first].tolist() == expected[2:]
        highest = max(score(first, tokens) for tokens in itertools.product(range(3), repeat=4))
        assert_close([best_scores[first], score(first, best[:, first])], [highest, highest])
    assert (best_scores > greedy_scores + 0.01).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda xs: nn.unroll(nn.RNNCell(3, 2), xs, lengths=[1, 1, 1]), "`lengths`"),
        (lambda xs: nn.unroll(nn.RNNCell(3, 2), xs, resets=[1, 1]), "`resets`"),
        (lambda xs: nn.unroll(lambda h, x: (h, h), xs), "initial"),
        (lambda xs: nn.unroll(deep(), xs, gx.zeros((2, 3))), "each of 2 cells"),
        (lambda xs: gx.scan(deep(), deep().initial(2), xs), "use gx.nn.unroll"),
        (lambda xs: nn.unroll(nn.Stacked(nn.RNNCell(3, 3), nn.RNNCell(3, 3), dropout=0.1), xs), "training="),
        (lambda xs: nn.from_torch({"rnn.weight_ih_l0": xs[0]}), "try the prefix 'rnn.'"),
        (lambda xs: nn.from_torch({"weight_ih": xs[0], "weight_hh": xs[0]}), "no RNN's"),
        (lambda xs: nn.from_torch({"weight_ih": xs[0], "weight_hh": xs[0, :, :2]}), "tanh RNN from a relu RNN"),
        (lambda xs: nn.RNNCell(3, 2, nonlinearity="gelu"), "`nonlinearity`"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(gx.GraphcError, match=message):
        make(noise(5, 2, 3))
