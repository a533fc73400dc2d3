import linecache

import numpy as np
import pytest

import graphc as gx
from graphc.debug import find_nan


def compiled(inputs, outputs, updates=None):
    return gx.compile(inputs, outputs, updates, backend="numpy")


def code(origin):
    return linecache.getline(*origin.source).strip()


def test_forward_in_a_scan_with_nothing_changed(backend):
    xs, w = gx.input("xs", ("time", 2)), gx.param([1.0, 1.0], "w")

    def cell(h, x):
        a = gx.log(x * w)
        return gx.tanh(h + a), None

    loss = (gx.scan(cell, gx.zeros(2), xs)[0] * gx.random.uniform(2)).sum()
    step = gx.compile([xs], loss, gx.optim.Adam().minimize(loss), backend=backend)
    data = np.ones((6, 2))
    before = {name: (each.value.tobytes(), each.version) for name, each in step.variables.items()}
    assert find_nan(step, data) is None
    data[3, 1] = data[5, 0] = -2
    found = find_nan(step, xs=data)
    assert (found.op, found.backward, found.step, found.index) == ("log", False, 3, (1,))
    assert code(found) == "a = gx.log(x * w)"
    assert str(found).splitlines() == [
        f"log at {found.source} made NaN, in step 3",
        "    a = gx.log(x * w)",
        "    log(-2) = NaN at [1] of the shape (2,)",
        "It reaches the output.",
    ]
    assert before == {name: (each.value.tobytes(), each.version) for name, each in step.variables.items()}


@pytest.mark.parametrize("options", [{}, {"clip_value": 1.0}, {"clip_norm": 1.0, "accumulate": 2}])
def test_backward_in_a_scan_behind_a_skipped_step(options):
    xs, w = gx.input("xs", ("time",)), gx.param(1.0)

    def cell(h, x):
        root = gx.sqrt(w * x)
        return h + root, None

    loss, _ = gx.scan(cell, 0.0, xs)
    found = find_nan(compiled([xs], loss, gx.optim.SGD(0.1, **options).minimize(loss)), [1, 0, 4, 0, 9])
    assert (found.op, found.backward, found.step, found.value) == ("sqrt", True, 3, np.inf)  # the last step goes first
    assert code(found) == "root = gx.sqrt(w * x)"
    assert "the gradient of sqrt" in str(found)
    assert "the step is skipped" in found.reached


def test_masks_and_branches_not_taken_are_passed_over():
    x, bias, z = gx.input("x", (2, 3)), gx.input("bias", (3,)), gx.input("z", ())
    masked = gx.where(x > 0, x, -gx.inf) + bias + gx.log(gx.constant([1.0, 1.0, 0.0]))
    harmless = (gx.softmax(masked) * x).sum() + gx.where(x > 0, gx.sqrt(x), 0).sum()
    harmless += gx.cond(z > 5, lambda: gx.log(-z), lambda: z)
    loss = harmless + gx.acos(z)
    function = compiled([x, bias, z], (loss, gx.grad(loss, x), gx.where(x > 0, x, -gx.inf)))
    data = [[1, 2, 3], [-1, -2, -3]], [0, -np.inf, 0]
    assert find_nan(function, *data, 0.5) is None
    assert find_nan(function, *data, 2).op == "acos"


def test_blame_follows_elements_through_views_products_lookups_and_loops():
    x, rows = gx.input("x", (3, 2)), gx.input("rows", ("n",), "int32")
    table = gx.concat([gx.log(x[:1]), gx.sqrt(x[1:2]), gx.asin(x[2:])]) @ gx.ones((2, 2))
    _, ys = gx.scan(lambda c, row: (row, c.sum()), gx.zeros(2), gx.concat([table, table[:1]]))
    moved = gx.zeros(3).at[gx.constant([2, 1, 0])].add(ys[1:])
    function = compiled([x, rows], gx.flip(moved)[rows].max())
    data = np.full((3, 2), -2)
    assert [find_nan(function, data, [row]).op for row in range(3)] == ["log", "sqrt", "asin"]
    assert find_nan(function, data, [2, 1]).op == "sqrt"


def test_a_nan_is_not_blamed_on_a_harmless_inf_beside_it():
    x = gx.input("x", (2,))
    assert find_nan(compiled([x], gx.softmax(gx.log(x + 1) + gx.sqrt(x))), [-1, 1]).op == "sqrt"


def test_an_overflow_is_named_before_the_nan_that_it_causes():
    x = gx.input("x", (2,))
    big = gx.exp(x)
    found = find_nan(compiled([x], big / (big + 2)), [1, 100])
    assert (found.op, found.value, found.operands, found.related.op) == ("exp", np.inf, (100,), "divide")
    assert "Then divide at" in str(found)


def test_a_mask_that_is_multiplied_blames_the_product():
    x = gx.input("x", (2,))
    masked = gx.where(x > 0, x, -gx.inf)
    found = find_nan(compiled([x], (masked * gx.relu(x)).sum()), [1, -1])
    assert (found.op, found.operands, found.related.op) == ("multiply", (-np.inf, 0), "constant")
    assert find_nan(compiled([x], masked.sum()), [1, -1]).op == "constant"


def test_bad_data_and_bad_variables_are_named_only_if_they_are_read():
    x, rows = gx.input("x", ("n",)), gx.input("rows", ("n",), "int32")
    table, mean = gx.param([1.0, np.nan], "table"), gx.state(0.0, "mean")
    function = compiled([x, rows], None, {mean: (table[rows] * x).mean()})
    assert find_nan(function, [1], [0]) is None
    assert find_nan(function, [], []).op == "divide"
    found = find_nan(function, [1, np.inf], [0, 0])
    assert (found.op, found.name, found.index, found.reached) == ("input", "x", (1,), "the update of 'mean'")
    assert str(find_nan(function, [1], [1])).startswith("the variable 'table' at test_find_nan.py")


def test_nested_scans_give_every_step():
    xs = gx.input("xs", (3, 4))
    last, _ = gx.scan(lambda c, row: gx.scan(lambda d, x: (d + 1 / x, None), c, row, reverse=True), 0.0, xs)
    data = np.ones((3, 4))
    data[1, 0] = data[1, 2] = 0
    assert find_nan(compiled([xs], last), data).steps == (1, 2)


@pytest.mark.parametrize("bad", [-1, 0])
def test_checkpoints_do_not_renumber_the_steps(bad):
    xs, w = gx.input("xs", ("time",)), gx.param(1.0)
    cell = gx.checkpoint(lambda h, x: (h + gx.sqrt(w * x), None))
    last, _ = gx.scan(cell, 0.0, xs, checkpoint_every=3)
    found = find_nan(compiled([xs], gx.grad(last, w)), [1, 1, 1, 1, 1, 1, 1, bad])
    assert (found.op, found.backward, found.steps) == ("sqrt", bad == 0, (7,))


def test_a_value_that_the_backward_loop_recomputes_is_still_forward():
    xs, w = gx.input("xs", ("time",)), gx.param(1.0)
    last, _ = gx.scan(lambda h, x: (h + gx.tanh(w * gx.exp(x)), None), 0.0, xs)
    found = find_nan(compiled([xs], gx.grad(last, w)), [0, 100, 0])
    assert (found.op, found.backward, found.step, found.related.backward) == ("exp", False, 1, True)


def test_the_optimizer_and_a_host_call_can_be_the_origin():
    w = gx.param(1.0)
    found = find_nan(compiled([], None, gx.optim.SGD(1e30).minimize(w * 1e30)))
    assert (found.op, found.backward) == ("multiply", False)
    assert find_nan(compiled([], gx.host_call(lambda a: np.nan, w, like=w))).op == "host_call"


def test_a_failed_check_is_traced_if_a_nan_caused_it():
    x, i = gx.input("x", (2,)), gx.input("i", (), "int32")
    function = compiled([x, i], x[i] + gx.random.categorical(gx.log(x)))
    found = find_nan(function, [1, -1], 0)
    assert (found.op, found.reached) == ("log", "a check, which fails")
    with pytest.raises(gx.OutOfRangeError):
        find_nan(function, [1, 1], 2)


def test_it_sees_the_draw_of_the_next_call():
    function = compiled([], gx.sqrt(gx.random.normal(())))
    pairs = [(find_nan(function) is not None, bool(np.isnan(function()))) for _ in range(12)]
    assert set(pairs) == {(True, True), (False, False)}


def test_bad_arguments():
    x = gx.input("x", (2,))
    with pytest.raises(gx.GraphcError, match="compiled function"):
        find_nan(x, [1, 2])
    with pytest.raises(gx.ShapeError, match="'x'"):
        find_nan(compiled([x], x), [1, 2, 3])
