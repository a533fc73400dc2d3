"""Each rewrite rule seen to fire without changing the result, and what the rules achieve together."""

import inspect
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphc as gx
from graphc.compiler import (
    differentiate,
    layout_rules,
    loop_rules,
    product_rules,
    rewrite,
    simplify,
    sinking,
    sparse_rules,
    stabilise,
)
from graphc.compiler.precision import in_float64
from graphc.compiler.rewrite import Rule
from graphc.compiler.schedule import Region, schedule
from graphc.graph import sizes, tree, walk
from graphc.graph.context import deriving
from graphc.primitives.lookups import SCATTER
from graphc.primitives.loops import LOOP, Loop
from graphc.primitives.matmul import MATMUL

x = gx.input("x", (3, 4))
xs = gx.input("xs", (5, 3, 4))
w = gx.input("w", (4, 4))
table = gx.input("table", (4, 4))
tokens = gx.input("tokens", (5, 3), "int32")
sized = gx.input("sized", ("n",))
large = gx.param(np.ones((2000, 4)))
INPUTS = [x, xs, w, table, tokens, sized]


def looped(step, sequence=xs):
    return gx.scan(lambda h, each: (gx.tanh(step(h, each)), None), x, sequence)[0]


def slope(y, wrt):
    return gx.grad(gx.sin(y).sum(), wrt)


EXAMPLES = {
    "drop_empty": lambda: gx.exp(x[:0]),
    "skip_empty_loop": lambda: looped(gx.add, xs[:0]),
    "skip_empty_table": lambda: gx.cond(x.max() > 99, lambda: table[:0][tokens[0]], lambda: x),
    "skip_empty_operand": lambda: x[:, :0] @ w[:0],
    "drop_idle_view": lambda: x * sized,
    "fold_size": lambda: x * sized / sized.shape[0],
    "fold_constants": lambda: w + gx.exp(gx.constant(np.eye(4))),
    "compute_before_broadcast": lambda: gx.exp(gx.broadcast_to(x, xs.shape)),
    "drop_neutral_operand": lambda: x * 1,
    "drop_double_negative": lambda: gx.negative(-x),
    "choose_known_branch": lambda: gx.where(True, x, 0),
    "fold_view_of_literal": lambda: x + gx.ones((4, 3)).T,
    "merge_views": lambda: xs[1:][::-2].T.mT,
    "transpose_of_units_is_reshape": lambda: x[:1].T,
    "slice_one_part": lambda: gx.concat([x, w, table])[4:6],
    "transpose_before_broadcast": lambda: gx.broadcast_to(x, xs.shape).mT,
    "reduce_before_transpose": lambda: xs.mT.max((0, 2)),
    "compute_before_transpose": lambda: gx.softmax(xs, 0),
    "drop_marker": lambda: gx.stop_gradient(x),
    "expand_composite": lambda: gx.softmax(x),
    "differentiate": lambda: slope(x, x),
    "merge_gradient_requests": lambda: slope(x @ w, x) @ slope(x @ w, w),
    "log_of_sigmoid": lambda: gx.log(gx.sigmoid(x)),
    "log_of_softmax": lambda: gx.log(gx.softmax(x, 0)),
    "log_of_one_plus": lambda: gx.log(x * x + 1),
    "log1p_of_exp": lambda: gx.log1p(gx.exp(x)),
    "log_of_sum_of_exp": lambda: gx.log(gx.exp(x).sum(0)),
    "exp_minus_one": lambda: gx.exp(x) - 1,
    "spelled_out_sigmoid": lambda: 1 / (1 + gx.exp(x)),
    "spelled_out_softmax": lambda: gx.exp(x) / gx.exp(x).sum(0),
    "put_weights_on_the_right": lambda: looped(lambda h, x: (w @ h.T).T + x),
    "split_concatenated_operand": lambda: looped(lambda h, x: gx.concat([h, x], 1) @ gx.concat([w, table])),
    "merge_sibling_products": lambda: looped(lambda h, x: (h @ w) * (h @ table) + x),
    "sink_output_products": lambda: gx.scan(lambda h, x: (h * x, gx.softmax(h @ w)), x, xs)[1],
    "one_hot_product_is_lookup": lambda: gx.one_hot(tokens, 4) @ w,
    "multiply_table_first": lambda: slope(table[tokens] @ w, [table, w]),
    "multiply_table_before_loop": lambda: looped(lambda h, x: table[h.argmax(1)] @ w + x),
    "hoist": lambda: looped(lambda h, x: h + x @ w),
    "hoist_before_broadcast": lambda: looped(lambda h, x: h * gx.exp(x[0])),
    "stack_without_loop": lambda: gx.vmap(gx.exp)(xs),
    "view_after_stacking": lambda: gx.scan(lambda h, x: (h + x, h.T), x, xs)[1],
    "accumulator_is_total": lambda: gx.scan(lambda total, x: (total + x * x, None), x, xs)[0],
    "total_of_invariant": lambda: gx.scan(lambda total, _: (total + x, None), x, length=3)[0],
    "total_of_products": lambda: slope(looped(lambda h, x: h @ w + x), w),
    "total_of_scatters": lambda: slope(looped(lambda h, x: table[h.argmax(1)] + x), table),
    "total_of_gated": lambda: slope(looped(lambda h, x: gx.cond(x.sum() > 0, lambda: h @ w, lambda: h)), w),
    "total_before_linear": lambda: gx.scan(lambda c, x: ((c[0] * x, c[1] + c[0].sum()), None), (x, 0.0), xs)[0][1],
    "total_of_taken_products": lambda: slope(gx.while_loop(lambda h: h.max() > 0, lambda h: gx.sin(h @ w), x, 5), w),
    "update_only_touched_rows": lambda: gx.optim.SGD(1).minimize(large[tokens].sum())[large],
    "add_only_touched_rows": lambda: xs.at[tokens[0, 0]].add(x),
    "select_written_rows": lambda: gx.where(x.max() > 0, xs.at[tokens[0, 0]].set(x), xs),
    "read_through_write": lambda: large.at[tokens[0]].set(x)[tokens],
    "drop_dead_carries": lambda: gx.scan(lambda c, x: ((c[0] * x, c[1] * x), None), (x, x), xs)[0][0],
}


def _arguments():
    rng = np.random.default_rng(1)
    shapes = [[4 if isinstance(size, gx.Size) else size for size in each.shape] for each in INPUTS]
    return [rng.integers(0, 4, s) if each is tokens else rng.normal(size=s) for each, s in zip(INPUTS, shapes)]


def softmax(a, axis):
    return np.exp(a) / np.exp(a).sum(axis, keepdims=True)


# An example is compared with its unoptimised graph. A rule that fires there too needs a NumPy formula instead, whose
# parameters are named after INPUTS.
FORMULAS = {
    "drop_empty": lambda x: x[:0],
    "skip_empty_loop": lambda x: x,
    "skip_empty_table": lambda x: x,
    "skip_empty_operand": lambda: np.zeros((3, 4)),
    "drop_idle_view": lambda x, sized: x * sized,
    "fold_size": lambda x, sized: x * sized / 4,
    "drop_marker": lambda x: x,
    "expand_composite": lambda x: softmax(x, -1),
    "differentiate": lambda x: np.cos(x),
    "log_of_sigmoid": lambda x: np.log(1 / (1 + np.exp(-x))),
    "log_of_softmax": lambda x: np.log(softmax(x, 0)),
    "log_of_one_plus": lambda x: np.log(x * x + 1),
    "log1p_of_exp": lambda x: np.log(1 + np.exp(x)),
    "log_of_sum_of_exp": lambda x: np.log(np.exp(x).sum(0)),
    "exp_minus_one": lambda x: np.exp(x) - 1,
    "spelled_out_sigmoid": lambda x: 1 / (1 + np.exp(x)),
    "spelled_out_softmax": lambda x: softmax(x, 0),
}


def _expected(name, outputs):
    """Values in which the rule has had no part."""
    if name in FORMULAS:
        given = {each.name: value for each, value in zip(INPUTS, _arguments())}
        return FORMULAS[name](*(given[key] for key in inspect.signature(FORMULAS[name]).parameters))
    plain = gx.compile(INPUTS, outputs, backend="numpy", optimize=False)
    assert name not in plain.step.rewrites, f"{name} would be compared with itself: add it to FORMULAS"
    return plain(*_arguments())


def _agree(found, expected):
    pairs = zip(tree.leaves(found), tree.leaves(expected), strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, rtol=1e-4, atol=1e-5) for a, b in pairs)


@pytest.mark.parametrize("name", EXAMPLES)
def test_rule_fires_and_keeps_the_result(name):
    function = gx.compile(INPUTS, outputs := EXAMPLES[name](), backend="numpy")
    assert function.step.rewrites[name]
    assert {source.file for source in function.step.rewrites.lines[name]} == {__file__}
    assert _agree(function(*_arguments()), _expected(name, outputs))


NEVER_READ = {"drop_empty", "skip_empty_table"}  # one gives no elements, and with the other a call that reads it fails


def _perturbed(tensor):
    if tensor.op is LOOP:
        loop = Loop.of(tensor)
        return loop._replace(initials=[*map(_perturbed, loop.initials)]).node()
    return {"f": lambda: tensor * 1.5 + 0.1, "i": lambda: tensor + 1, "b": lambda: ~tensor}[tensor.dtype.kind]()


def _break_rule(name, monkeypatch):
    """From now on, the rule's first few results are wrong. Not all, since it may fire on the error too."""
    replaced, note, start, improve = set(), rewrite._note, rewrite._Driver.__init__, rewrite._Driver._improve

    def wrong(node, better):
        if node not in replaced:
            return better
        replaced.remove(node)
        with deriving(node.source):
            return _perturbed(better)

    def noting(fired, rule, node):
        note(fired, rule, node)
        if rule == name and fired[rule] <= 4:
            replaced.add(node)

    def starting(driver, rules, fired, chosen):
        start(driver, rules, fired, {node: wrong(node, better) for node, better in chosen.items()})

    monkeypatch.setattr(rewrite, "_note", noting)
    monkeypatch.setattr(rewrite._Driver, "__init__", starting)
    monkeypatch.setattr(rewrite._Driver, "_improve", lambda driver, node: wrong(node, improve(driver, node)))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in NEVER_READ])
def test_the_example_notices_a_wrong_rule(name, monkeypatch):
    outputs = EXAMPLES[name]()
    _break_rule(name, monkeypatch)
    assert not _agree(gx.compile(INPUTS, outputs, backend="numpy")(*_arguments()), _expected(name, outputs))


def test_a_cast_made_idle_is_dropped():
    wide, result = in_float64([x, x.astype("float64")])
    function, values = gx.compile([wide], result, backend="numpy"), _arguments()[0]
    assert function.step.rewrites["drop_idle_cast"]
    assert np.array_equal(function(values), values)


def test_every_rule_has_an_example():
    modules = (differentiate, layout_rules, loop_rules, product_rules, simplify, sinking, sparse_rules, stabilise)
    members = [each for module in modules for name, each in vars(module).items() if not name.startswith("_")]
    rules = [each for each in members if isinstance(each, Rule)]
    rules += [differentiate.expansion(), simplify.expansion(()), *loop_rules.batching()]
    surveys = [
        each
        for each in members
        if isinstance(each, types.FunctionType) and each.__annotations__.get("return") == dict[gx.Tensor, gx.Tensor]
    ]
    assert {each.name for each in rules} | {each.__name__ for each in surveys} == {*EXAMPLES, "drop_idle_cast"}


def test_unoptimised_applies_only_what_it_must():
    outputs = [example() for example in EXAMPLES.values()]
    fired = gx.compile(INPUTS, outputs, backend="numpy", optimize=False).step.rewrites
    assert set(fired) == {each.name for each in (*simplify.REQUIRED, *stabilise.RULES)} | {
        "differentiate",
        "expand_composite",
    }


HIDDEN, EMBED, VOCABULARY = 6, 5, 7


def _weights(*shape):
    return gx.param(gx.random.generator().normal(0, 0.4, shape))


def joined(width):
    weights, bias = _weights(HIDDEN + width, 4 * HIDDEN), _weights(4 * HIDDEN)
    return lambda h, x: gx.split(gx.concat([h, x], axis=-1) @ weights + bias, 4, axis=-1)


def two_products(width):
    from_x, from_h = _weights(width, 4 * HIDDEN), _weights(HIDDEN, 4 * HIDDEN)
    return lambda h, x: gx.split(x @ from_x + h @ from_h, 4, axis=-1)


def matrix_per_gate(width):
    pairs = [(_weights(width, HIDDEN), _weights(HIDDEN, HIDDEN)) for _ in range(4)]
    return lambda h, x: [x @ from_x + h @ from_h for from_x, from_h in pairs]


def joined_per_gate(width):
    matrices = [_weights(HIDDEN, width + HIDDEN) for _ in range(4)]
    return lambda h, x: [gx.concat([x, h], axis=-1) @ matrix.T for matrix in matrices]


def columns(width):
    """Features on the first axis, as the textbook has them."""
    matrices = [_weights(HIDDEN, HIDDEN + width) for _ in range(4)]
    return lambda h, x: [(matrix @ gx.concat([h.T, x.T])).T for matrix in matrices]


def columns_two_products(width):
    from_x, from_h = _weights(4 * HIDDEN, width), _weights(4 * HIDDEN, HIDDEN)
    return lambda h, x: [gate.T for gate in gx.split(from_x @ x.T + from_h @ h.T, 4)]


def _training_step(spelling, feeding, batch):
    text = gx.input("text", ("time", *batch), "int32")
    embedding, output = _weights(VOCABULARY, EMBED), _weights(HIDDEN, VOCABULARY)
    gates = spelling(VOCABULARY if "one-hot" in feeding else EMBED)

    def encode(tokens):
        return gx.one_hot(tokens, VOCABULARY) if "one-hot" in feeding else embedding[tokens]

    def lstm(carry, x):
        h, c = carry
        i, f, o, g = gates(h, encode(x) if "inside" in feeding else x)
        c = gx.sigmoid(f) * c + gx.sigmoid(i) * gx.tanh(g)
        h = gx.sigmoid(o) * gx.tanh(c)
        return (h, c), h @ output

    zeros = gx.zeros((*text.shape[1:], HIDDEN))
    _, logits = gx.scan(lstm, (zeros, zeros), text if "inside" in feeding else encode(text))
    loss = -gx.take_along_axis(gx.log_softmax(logits), text[::-1][..., None]).mean()
    return text, [loss, *gx.grad(loss, [node for node in walk.nodes([loss]) if isinstance(node, gx.Variable)])]


def _ops_in_each_loop(function, *ops):
    regions = [item for item in schedule(function.step.outputs).items if isinstance(item, Region)]
    return [sum(item.op in ops for item in region.body.items) for region in regions]


@pytest.mark.parametrize("batch", [("batch",), ()], ids=["batch", "vector"])
@pytest.mark.parametrize("feeding", ["embedded", "embedded inside", "one-hot", "one-hot inside"])
@pytest.mark.parametrize(
    "spelling", [joined, two_products, matrix_per_gate, joined_per_gate, columns, columns_two_products]
)
def test_an_lstm_has_one_product_a_step_each_way(spelling, feeding, batch):
    text, outputs = _training_step(spelling, feeding, batch)
    function = gx.compile([text], outputs, backend="numpy")
    assert _ops_in_each_loop(function, MATMUL, SCATTER) == [1, 1]
    if "one-hot" in feeding:  # the input's product is a lookup: the recurrent and output weights have three each
        assert sum(node.op is MATMUL for node in walk.nodes(function.step.outputs)) == 6
    data = np.random.default_rng(0).integers(0, VOCABULARY, (4, 3)[: text.ndim])
    for found, expected in zip(function(data), gx.compile([text], outputs, backend="numpy", optimize=False)(data)):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_while_loop_has_one_product_a_step_each_way():
    gates = joined(4)
    state = gx.while_loop(lambda h: h.max() < 1, lambda h: sum(gates(h, x)), gx.zeros((3, HIDDEN)), 5)
    weights = [node for node in walk.nodes([state]) if isinstance(node, gx.Variable)]
    function = gx.compile([x], slope(state, weights), backend="numpy")
    assert function.step.rewrites["total_of_taken_products"]  # whose own loop, the third, takes many steps at once
    assert _ops_in_each_loop(function, MATMUL) == [1, 1, 1]


def test_a_table_is_multiplied_for_no_more_rows_than_are_looked_up(backend):
    picks = gx.input("picks", ("n",), "int32")
    y = table[picks] @ w
    inputs, outputs = [table, w, picks], [y, *slope(y, [table, w])]
    function, plain = (
        gx.compile(inputs, outputs, backend=backend),
        gx.compile(inputs, outputs, None, "numpy", optimize=False),
    )
    (product,) = (node for node in walk.nodes(function.step.outputs[:1]) if node.op is MATMUL)
    for indices in ([3], [2, 2, 0], [1, 1, 3, 0], [3, 1, 1, 0, 3, 3]):
        assert sizes.evaluate(product.shape[0], {"n": len(indices)}) == min(len(indices), 4)
        arguments = [*np.random.default_rng(0).normal(size=(2, 4, 4)), indices]
        for found, expected in zip(function(*arguments), plain(*arguments)):
            assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_masks_survive_the_moves_out_of_a_loop():
    def step(h, x):
        root, shared = gx.sqrt(h), gx.sqrt(x[0])
        return gx.where(h > 0, root, h) + gx.where(x[0] > 0, shared, h), gx.where(h > 0, root, h @ w)

    for gradient in gx.compile(INPUTS, slope(gx.scan(step, x, xs)[1], [x, xs]), backend="numpy")(*_arguments()):
        assert np.isfinite(gradient).all()


def test_an_inner_loop_may_serve_both_the_carry_and_a_sunk_output():
    def step(h, _):
        projected = h @ w
        last, ys = gx.scan(lambda c, x: (gx.sin(c + x), c * projected), x, xs)
        return h * last, ys

    outputs = gx.scan(step, x, length=2)
    function, plain = (gx.compile(INPUTS, outputs, backend="numpy", optimize=flag) for flag in (True, False))
    assert function.step.rewrites["sink_output_products"]
    assert_allclose(function(*_arguments())[1], plain(*_arguments())[1], rtol=1e-5, atol=1e-6)


def test_gradients_asked_for_one_by_one_share_a_backward_loop():
    loss = looped(lambda h, x: h @ w + x).sum()
    function = gx.compile(INPUTS, [gx.grad(loss, each) for each in (x, xs, w)], backend="numpy")
    assert _ops_in_each_loop(function, MATMUL) == [1, 1]


def test_vmap_leaves_no_loop():
    each = gx.vmap(lambda x: slope(gx.softmax(x @ w), w))(xs)
    assert _ops_in_each_loop(gx.compile([xs, w], each, backend="numpy")) == []


def test_a_product_without_a_gradient_gets_none():
    _, (first, second) = gx.scan(lambda h, x: (h * x, (h @ w, h @ table)), x, xs)
    function = gx.compile(INPUTS, [second, gx.grad(first.sum(), x)], backend="numpy")
    arguments = _arguments()
    arguments[3][0, 0] = np.inf
    assert np.isfinite(function(*arguments)[1]).all()


def test_an_inner_loop_that_starts_from_the_carry_keeps_the_product_that_its_outputs_use():
    sequence, weights = gx.input("sequence", ("time", 2, 3)), gx.param(np.arange(9).reshape(3, 3))

    def step(h, element):
        return h + element, gx.scan(lambda c, _: (0.5 * c, c * (h @ weights)), h, length=2)[1]

    ys, values = gx.scan(step, sequence[0], sequence)[1], np.random.default_rng(0).normal(size=(4, 2, 3))
    optimised, plain = (gx.compile([sequence], ys, backend="numpy", optimize=on)(values) for on in (True, False))
    np.testing.assert_allclose(optimised, plain, rtol=1e-5)
