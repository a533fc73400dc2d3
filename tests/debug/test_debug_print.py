import numpy as np
import pytest

import graphc as gx


def lines(capsys):
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_training_step_prints_once_a_step_and_in_order(backend, reverse, capsys):
    xs, w = gx.input("xs", ("time",)), gx.param(2.0)

    def cell(h, x):
        h = gx.debug.print(h * w + x, "h")
        return h, h * h

    loss = gx.scan(cell, 0.0, xs, reverse=reverse)[1].sum()
    step = gx.compile([xs], gx.grad(loss, w), gx.optim.SGD(0.0).minimize(loss), backend=backend)
    assert not lines(capsys)
    steps = [2, 1, 0] if reverse else [0, 1, 2]
    for _ in range(2):
        assert step([1, 1, 1]) == 2 * 3 * 1 + 2 * 7 * 5
        assert lines(capsys) == [f"[step {t}] h: {h}.0" for t, h in zip(steps, [1, 3, 7])]
    step([])
    assert not lines(capsys)


def test_nested_scans_print_even_what_could_leave_them(backend, capsys):
    xs, w = gx.input("xs", (2, 2, 1)), gx.param([[3.0]])

    def row(c, x):
        c, ys = gx.scan(lambda d, a: (d * a, a @ gx.debug.print(w, "w is {:.1f}", w[0, 0])), c, x)
        return c, ys

    last, ys = gx.scan(row, w[0], xs)
    gx.compile([xs], (ys, gx.grad(last.sum() + (ys * ys).sum(), w)), backend=backend)(np.ones((2, 2, 1)))
    assert lines(capsys) == [f"[step {i}, {j}] w is 3.0" for i in range(2) for j in range(2)]


def test_values_pass_unchanged_and_the_default_label_is_the_line(capsys):
    given = {"a": np.float32([np.nan, -0.0]), "b": np.array(2**62 + 1), "c": np.array(True)}
    found = gx.compile([], gx.debug.print(given), backend="numpy")()
    assert {key: x.tobytes() for key, x in found.items()} == {key: x.tobytes() for key, x in given.items()}
    assert lines(capsys)[0].startswith("test_debug_print.py:")


def test_a_checkpointed_scan_prints_its_own_steps(capsys):
    xs = gx.input("xs", ("time",))
    gx.scan(lambda h, x: (gx.debug.print(h + x, "h"), None), 0.0, xs, checkpoint_every=2)[0].eval(xs=[1, 1, 1])
    assert lines(capsys) == [f"[step {t}] h: {t + 1}.0" for t in range(3)]


def test_a_finished_while_loop_is_silent(backend, capsys):
    x = gx.input("x", (), "int32")
    gx.compile([x], gx.while_loop(lambda n: n < 2, lambda n: gx.debug.print(n, "{n}") + 1, x, 9), backend=backend)(0)
    assert lines(capsys) == ["[step 0] {n}: 0", "[step 1] {n}: 1"]


def test_a_gradient_prints_from_the_last_step_to_the_first(backend, capsys):
    watch = gx.custom_grad(lambda h: (h, lambda g: gx.debug.print(g, "g")))
    x = gx.input("x", ())
    gx.compile([x], gx.grad(gx.scan(lambda h, _: (watch(h) * 2, None), x, length=3)[0], x), backend=backend)(1)
    assert lines(capsys) == ["[step 2] g: 2.0", "[step 1] g: 4.0", "[step 0] g: 8.0"]


def test_mistakes_are_explained():
    x = gx.zeros(2)
    with pytest.raises(gx.GraphcError, match="result must be used"):
        gx.debug.print("x is {}", x)
    with pytest.raises(gx.GraphcError, match=r"cannot fill in '\{\} \{\}'.*test_debug_print.py"):
        gx.debug.print(x, "{} {}", x).eval()
