"""Indexed writes and sparse updates give the dense result, and touch only their rows."""

import warnings

import numpy as np
import pytest

import graphc as gx
from graphc import optim
from graphc.graph import sizes
from graphc.program.program import kernels
from toolkit_support import assert_close, noise

ROWS = 6000


def largest_pass(items, **bound):
    """The most elements that any kernel sweeps."""
    widths = [kernel.sweep_rows * sweep.width for kernel in kernels(items) for sweep in kernel.sweeps]
    return max(sizes.evaluate(width, dict.fromkeys(sizes.names(width), 5) | bound) for width in widths)


def by_numpy(method, table, key, values):
    table = table.copy()
    if method == "set":
        table[key] = values
    else:
        {"add": np.add, "max": np.maximum, "min": np.minimum}[method].at(table, key, values)
    return table


KEYS = {
    "one row": lambda i: i[0],
    "repeated rows": lambda i: i,
    "a column of each": lambda i: (slice(None), i[0]),
    "pairs": lambda i: (i, np.array([0, 1, 2, 3])),
    "apart": lambda i: (i, slice(None, None, 9), np.array([1, 0, 1, 2])),
    "a slice": lambda i: (slice(3, 5), None, -1),
}


@pytest.mark.parametrize("key", KEYS)
def test_a_write_to_a_state_touches_only_its_rows(backend, key):
    table, i, indices = noise(60, 50, 4), gx.input("i", (4,), "int32"), np.array([7, -2, 7, 30])
    values = noise(*table[KEYS[key](indices)].shape, seed=1)
    states = {method: gx.state(table) for method in ("set", "add", "max", "min")}
    updates = {x: getattr(x.at[KEYS[key](i)], method)(values) for method, x in states.items()}
    function = gx.compile([i], [x[i] for x in states.values()], updates, backend=backend)
    assert_close(function(indices), [table[indices]] * 4)
    for method, x in states.items():
        assert_close(x.value, by_numpy(method, table, KEYS[key](indices), values))
    assert largest_pass(function.step.program.items) < table.size / 4


@pytest.mark.parametrize("method", ["set", "add", "max", "min"])
@pytest.mark.parametrize("rows", [4, ROWS])
def test_gradients(method, rows):
    table, values = gx.param(noise(rows, 2)), gx.param(noise(5, 2, seed=1))
    gx.check_grad(gx.sin(getattr(table.at[np.array([1, 3, 1, 0, 1])], method)(values)[:4]), [table, values])


@pytest.mark.parametrize("rows", [2, ROWS])
def test_ties_share_the_gradient_equally(rows):
    table, values = gx.param(np.ones(rows)), gx.param([1.0, 1.0, 0.0])
    for_table, for_values = gx.grad(table.at[np.zeros(3, int)].max(values)[0], [table, values])
    assert_close([for_table.eval()[:2], for_values.eval()], [np.array([1 / 3, 0]), np.array([1 / 3, 1 / 3, 0])])


def test_a_failed_or_cancelled_write_leaves_the_state(backend):
    state, i, j = gx.state(np.zeros((ROWS, 2))), gx.input("i", (), "int32"), gx.input("j", (), "int32")
    following = gx.cond(i > 0, lambda: state.at[i].set(1).at[i + 1].add(2), lambda: state.at[9].set(5))
    function = gx.compile([i, j], gx.constant([1.0])[j], {state: following}, backend=backend)
    with pytest.raises(gx.OutOfRangeError):
        function(3, 7)
    assert not state.value.any()
    function(3, 0), function(0, 0)
    assert state.value[:11, 0].tolist() == [0, 0, 0, 1, 2, 0, 0, 0, 0, 5, 0]
    assert largest_pass(function.step.program.items) < 99


def test_a_replay_buffer_is_sampled_with_its_new_rows(backend):
    buffer, places = gx.state(noise(ROWS, 3)), gx.input("places", ("n",), "int32")
    rows, wanted = gx.input("rows", ("n", 3)), gx.input("wanted", ("m",), "int32")
    written = buffer.at[places].set(rows)
    function = gx.compile([places, rows, wanted], written[wanted], {buffer: written}, backend=backend)
    for seed, at in enumerate([[5, 9, 5], [2], [9, 0]]):
        expected = by_numpy("set", buffer.value, at, new := noise(len(at), 3, seed=seed))
        assert_close([function(at, new, [9, 5, 2, 0, 77]), buffer.value], [expected[[9, 5, 2, 0, 77]], expected])
    assert largest_pass(function.step.program.items) < 99


def test_the_old_table_outlives_a_write(backend):
    x, i = gx.input("x", ("n", 3)), gx.input("i", (), "int32")
    old = gx.exp(x)
    new = old.at[i].set(old[i - 1])
    outputs = [
        new * old,
        new.at[0].add(new[i]),
        x.at[i].set(0),
        gx.scan(lambda b, t: (b.at[t].set(b[t - 1] + 1), b), old, gx.arange(3)),
    ]
    found, expected = (
        gx.compile([x, i], outputs, backend=name, optimize=name == backend) for name in (backend, "numpy")
    )
    assert_close(found(noise(4, 3), 2), expected(noise(4, 3), 2))


def in_scan(step, buffer, xs):
    return gx.scan(lambda buffer, now: (step(buffer, *now), None), buffer, (gx.arange(xs.shape[0]), xs))[0]


def in_while_loop(step, buffer, xs):
    def body(carry):
        return carry[0] + 1, step(carry[1], carry[0], xs[carry[0]])

    return gx.while_loop(lambda carry: carry[0] < xs.shape[0], body, (0, buffer), 99)[1]


STEPS = {
    "set": lambda buffer, t, x: buffer.at[t].set(gx.tanh(x + buffer[t // 2])),
    "add": lambda buffer, t, x: buffer.at[t // 2].add(x * buffer[t]),
    "max": lambda buffer, t, x: buffer.at[t // 2].max(x),
    "across": lambda buffer, t, x: buffer.at[:2, t % 2].set(x * buffer[t]),
    "masked": lambda buffer, t, x: gx.where(x[0, 0] > 0, buffer.at[t // 2].add(x * buffer[t]), buffer),
    "in a branch": lambda buffer, t, x: gx.cond(
        x[0, 0] > 0,
        lambda: buffer.at[t].set(gx.scan(lambda h, _: (gx.sin(h + x), None), buffer[t // 2], length=2)[0]),
        lambda: buffer.at[0].add(x),
    ),
    "each row's own": lambda buffer, t, x: buffer.at[t + gx.arange(2), gx.arange(2)].set(x + buffer[t]),
}


@pytest.mark.parametrize("loop", [in_scan, in_while_loop])
@pytest.mark.parametrize("step", STEPS)
def test_a_buffer_in_a_loop_is_linear_with_its_gradient(backend, loop, step):
    xs, start = gx.input("xs", ("time", 2, 3)), gx.input("start", ("rows", 2, 3))
    y = loop(STEPS[step], start, xs)
    outputs = [y, gx.grad(gx.sin(y).sum(), [xs, start])]
    function, arguments = gx.compile([xs, start], outputs, backend=backend), (noise(7, 2, 3), noise(9, 2, 3, seed=1))
    assert_close(function(*arguments), gx.compile([xs, start], outputs, backend="numpy", optimize=False)(*arguments))
    bodies = [inner for item in function.step.program.compute for inner in item.body]
    assert largest_pass(bodies, time=ROWS, rows=ROWS) < 99


@pytest.mark.parametrize(("method", "expected"), [("max", [[3, 1, 1], [6, 3, 3]]), ("min", [[1, 1, 1], [1, 3, 3]])])
def test_extremes_add_up_over_steps(method, expected):
    def step(totals, x):
        y = getattr(gx.ones(3).at[np.array([0, 0])], method)(x)
        return (totals[0] + gx.where(x == 3, y, 0), totals[1] + y), None

    xs = gx.input("xs", (3,))
    totals = gx.scan(step, (gx.zeros(3), gx.zeros(3)), xs)[0]
    assert gx.stack(totals).eval(xs=[3, 2, -1]).tolist() == expected


def test_counting_in_a_while_loop_needs_no_room_for_max_steps():
    n, counts = gx.size("n"), gx.input("counts", (ROWS, 4))
    last = gx.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1].at[c[0] // 2].add(1.0)), (0, counts), n)[1]
    assert gx.compile([counts, n], last[:3, 0])(np.zeros((ROWS, 4)), 10**15).tolist() == [2, 1, 0]


OPTIMIZERS = {
    "sgd": lambda: optim.SGD(optim.cosine_decay(0.5, 9)),
    "clipped": lambda: optim.SGD(0.5, clip_norm=0.1, clip_value=0.02),
    "adagrad": lambda: optim.AdaGrad(0.5, clip_norm=0.1, initial_accumulator_value=0.01),
    **{
        f"lazy {name}": lambda name=name: optim.BY_NAME[name](0.1, eps=1e-3, lazy=True)
        for name in ("adamw", "amsgrad", "nadam")
    },
}
TOKENS = [[[1, 5], [5, 5], [-1, 0]], [[7, 8]], [[1, 9], [9, 2]]]


def language_model(optimizer, backend, optimize, dtype="float32"):
    table, weights = gx.param(noise(ROWS, 4), dtype=dtype), gx.param(noise(4, 4), dtype=dtype)
    tokens, scale = gx.input("tokens", ("time", 2), "int32"), gx.input("scale", ())
    last, _ = gx.scan(lambda h, t: (gx.tanh(h @ weights + table[t]), None), table[tokens[0] + 1], tokens)
    loss = gx.mean((last - 1) ** 2) * scale
    updates = optimizer.minimize(loss)
    return gx.compile([tokens, scale], optimizer.grad_norm, updates, backend=backend, optimize=optimize)


@pytest.mark.parametrize(("name", "dtype"), [*((name, "float32") for name in OPTIMIZERS), ("adagrad", "float64")])
def test_an_embedding_costs_the_rows_that_are_looked_up(backend, name, dtype):
    sparse = language_model(OPTIMIZERS[name](), backend, True, dtype)
    dense = language_model(OPTIMIZERS[name](), "numpy", False, dtype)
    for tokens, scale in [*zip(TOKENS, [1, 2, 3]), (TOKENS[0], np.nan), (TOKENS[1], 1)]:
        with warnings.catch_warnings(action="ignore", category=gx.SkippedStepWarning):
            assert_close(sparse(tokens, scale), dense(tokens, scale))
    assert_close(*([each.value for each in step.variables.values()] for step in (sparse, dense)))
    assert largest_pass(sparse.step.program.items) < 99


LOOKUPS = {
    "cond": lambda table, t: gx.cond(t[0] > 1, lambda: gx.sin(table[t]).sum(0), lambda: table[t[1]]),
    "cond in a scan": lambda table, t: gx.scan(
        lambda h, i: (
            gx.cond(i > 1, lambda: gx.scan(lambda h, _: (h * table[i], None), h, length=2)[0], lambda: h),
            None,
        ),
        table[2],
        t,
    )[0],
    "while_loop": lambda table, t: gx.while_loop(
        lambda c: c[0] < t[0], lambda c: (c[0] + 1, c[1] * table[c[0] // 2]), (0, table[t[1]]), 99
    )[1],
    "checkpoint": lambda table, t: gx.checkpoint(lambda t: gx.tanh(table[t]))(t),
}


@pytest.mark.parametrize("where", LOOKUPS)
def test_an_embedding_under_control_flow(backend, where):
    tokens, tables = gx.input("tokens", ("n",), "int32"), [gx.param(noise(ROWS, 4)) for _ in range(2)]
    updates = [optim.AdaGrad(0.5, eps=0.1).minimize(gx.sin(LOOKUPS[where](x, tokens)).sum()) for x in tables]
    sparse = gx.compile([tokens], [], updates[0], backend=backend)
    dense = gx.compile([tokens], [], updates[1], backend="numpy", optimize=False)
    for each in ([3, 5, 0, 5], [0, 7], [6, 1, 2]):
        sparse(each), dense(each)
    assert_close(*(x.value for x in tables))
    assert largest_pass(sparse.step.program.items) < 99


def test_a_handwritten_step_is_sparse_too():
    table, rows = gx.param(noise(ROWS, 4)), gx.input("rows", ("n",), "int32")
    step = gx.compile([rows], [], {table: table - 0.25 * gx.grad(table[rows].sum(), table)})
    step([3, 3, 4])
    assert_close(table.value, by_numpy("add", noise(ROWS, 4), [3, 3, 4], -0.25))
    assert largest_pass(step.step.program.items) < 99


def test_lazy_adam_is_sparse_adam_for_tables_and_adam_for_the_rest():
    torch = pytest.importorskip("torch")
    table, weights, rows = gx.param(noise(9, 4)), gx.param(noise(4, 4)), gx.input("rows", ("n",), "int32")
    loss = gx.relu(table[rows] @ weights).sum()
    step = gx.compile([rows], [], optim.Adam(0.1, eps=0.01, lazy=True).minimize(loss), backend="numpy")
    theirs = [torch.tensor(x.value, requires_grad=True) for x in (table, weights)]
    optimizers = torch.optim.SparseAdam(theirs[:1], 0.1, eps=0.01), torch.optim.Adam(theirs[1:], 0.1, eps=0.01)
    for tokens in ([1, 5, 5], [2], [1, 7], [2, 5]):
        step(tokens)
        (
            torch.nn.functional.embedding(torch.tensor(tokens), theirs[0], sparse=True) @ theirs[1]
        ).relu().sum().backward()
        for each in optimizers:
            each.step(), each.zero_grad()
    assert_close([table.value, weights.value], theirs)


def test_random_keys_write_where_numpy_does():
    rng, table = np.random.default_rng(0), noise(4, 3, 5, 3)
    items = [
        0,
        -2,
        slice(None),
        slice(1, None),
        slice(None, None, -2),
        slice(0),
        np.array([2, -1]),
        np.array([[1], [0]]),
    ]
    for _ in range(200):
        key = [items[i] for i in rng.integers(len(items), size=rng.integers(1, 5))]
        for extra in (None, Ellipsis):
            if rng.random() < 0.3:
                key.insert(rng.integers(len(key) + 1), extra)
        values = noise(*table[tuple(key)].shape, seed=1)
        assert_close(gx.constant(table).at[tuple(key)].add(values).eval(), by_numpy("add", table, tuple(key), values))
