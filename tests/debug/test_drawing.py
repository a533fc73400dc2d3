import re
import shutil
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphc as gx

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz's dot is not installed")


def parsed(drawing):
    """The title of each box, and each arrow as (from, to, whether it leads to the next step)."""
    titles = dict(re.findall(r"(n\d+) \[label=<([^<>]*)", re.sub(r".* -> .*", "", drawing.dot)))
    arrows = re.findall(r"(n\d+) -> (n\d+)(.*)", drawing.dot)
    ends = [(b, a, True) if "dir=back" in rest else (a, b, False) for a, b, rest in arrows]
    return list(titles.values()), {(titles[a], titles[b], back) for a, b, back in ends}


def texts(drawing):
    return [text.text for text in ElementTree.fromstring(drawing.svg).findall(".//{*}text")]


@pytest.fixture
def rnn():
    tokens = gx.input("tokens", ("time", "batch"), "int32")
    table, w = gx.param(np.ones((5, 6)), "table"), gx.param(np.eye(6), "W")
    _, hs = gx.scan(lambda h, x: (gx.tanh(h @ w + x),) * 2, gx.zeros((tokens.shape[1], 6)), table[tokens])
    return tokens, hs


def test_tensors_are_drawn_as_declared(rnn):
    drawing = gx.draw({"states": rnn[1]})
    path = ["tokens", "take", "this step", "add", "tanh", "every step", "states"]
    others = [("table", "take"), ("carry, from 0", "matmul"), ("W", "matmul"), ("matmul", "add")]
    forward = {(a, b, False) for a, b in [*pairwise(path), *others]}
    assert parsed(drawing)[1] == forward | {("tanh", "carry, from 0", True)}
    frame = drawing.dot[drawing.dot.index("subgraph") :].split("}")[0]
    assert "scan over time" in frame and "tanh" in frame and "take" not in frame


def test_a_function_is_drawn_as_its_kernels(rnn):
    tokens, hs = rnn
    loss = hs.sum()
    drawing = gx.draw(gx.compile([tokens], loss, gx.optim.SGD(0.1).minimize(loss), backend="numpy"))
    titles, arrows = parsed(drawing)
    assert {"tokens", "W", "output 0", "is the gradient finite?"} <= set(titles)
    assert any(start == "W" and end.startswith("product") for start, end, _ in arrows)
    assert any(back for *_, back in arrows)
    assert drawing.dot.count("subgraph") == 3  # the loops each way, and the commit
    assert "updates W" in drawing.dot


def test_a_wide_commit_is_one_box():
    x = gx.input("x", ())
    states = [gx.state(np.zeros(n)) for n in range(2, 22)]
    drawing = gx.draw(gx.compile([x], None, {each: each + x for each in states}, backend="numpy"))
    assert parsed(drawing) == (["x", "commit"], {("x", "commit", False)})


@needs_dot
def test_the_svg_is_saved_and_shown_inline(rnn, tmp_path):
    drawing = gx.draw(gx.grad(rnn[1].sum(), rnn[1]), tmp_path / "graph.svg")
    assert (tmp_path / "graph.svg").read_text(encoding="utf-8") == drawing._repr_svg_()
    assert {"tokens", "int32[time, batch]", "scan over time", "backward pass"} <= set(texts(drawing))
    assert "commit" in texts(gx.draw(gx.compile([rnn[0]], rnn[1], {gx.state(0): 1}, backend="numpy")))


@needs_dot
def test_names_stay_text():
    names = ["<script>alert(1)</script>", 'a"]; b -> c', "\\N \\G \\", "&amp; &", "<b>é 隠</b>", "x:y", "]]>"]
    inputs = [gx.input(name, (name,)) for name in [*names, "line\nbreak\0"]]
    total = sum(x.sum() for x in inputs)
    for drawing in (gx.draw(total), gx.draw(gx.compile(inputs, total, backend="numpy"))):
        assert {*names, "line\\nbreak\\x00"} <= set(texts(drawing))
        assert "<script" not in drawing.svg


def test_without_dot_the_error_says_what_to_install(rnn, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(gx.GraphcError, match="apt-get install graphviz"):
        gx.draw(rnn[1], tmp_path / "graph.svg")
    gx.draw(rnn[1], tmp_path / "graph.dot")
    assert [path.name for path in tmp_path.iterdir()] == ["graph.dot"]


def test_bad_arguments(tmp_path):
    x = gx.input("x", ())
    with pytest.raises(gx.GraphcError, match="expected tensors"):
        gx.draw(gx.nn.Linear(2, 2))
    with pytest.raises(gx.GraphcError, match=r"\.svg or \.dot"):
        gx.draw(x, tmp_path / "graph.png")
    for _ in range(2000):
        x = gx.sin(x)
    with pytest.raises(gx.GraphcError, match="too many to draw"):
        gx.draw(x)


def test_small_gradients_read_as_in_a_textbook():
    x, a, w = gx.input("x", ()), gx.input("X", ("n", 3)), gx.param(np.ones((3, 2)), "W")
    assert repr(gx.formula(gx.grad(gx.sigmoid(x), x))) == "t1 = sigmoid(x)\nt1 * (1 - t1)"
    assert gx.formula(gx.grad(gx.grad(x**3, x), x)) == "6 * x"
    assert gx.formula(gx.grad(gx.tanh(a @ w).sum(), w)) == "t1 = tanh(X @ W)\nX.T @ (1 - t1 * t1)"
    assert gx.formula({"p": gx.softmax(w[gx.input("i", ("n",), "int32")])}) == "{'p': softmax(W[i])}"


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: x - (y - x) / (x / y) - -(x + y) * -2,
        lambda x, y: (-x) ** y + x ** (y**x) - (x * y) @ (y.T @ x) * (x @ y),
        lambda x, y: gx.where(~((x < y) & (x > 1)) | (x == y), x[::-1], y[:, :1]) / x.shape[0],
        lambda x, y: gx.concat([x.sum(0), gx.logsumexp(y, 1), x.max(1), x[::2].flatten()]) + gx.constant([1.5]),
        lambda x, y: gx.grad((gx.softmax(x @ y) * y).mean() + gx.log(x).var(), x),
    ],
)
def test_a_formula_computes_what_it_stands_for(build):
    x, y = gx.input("x", ("n", "n")), gx.input("t1", ("n", "n"))
    feed = {"x": [[1, 2], [3, 4]], "t1": [[2, 1], [0.5, 4]]}
    *lines, last = gx.formula(build(x, y)).splitlines()
    space = vars(gx) | {"x": x, "t1": y, "n": gx.size("n")}
    exec("\n".join(lines), space)
    assert_allclose(eval(last, space).eval(feed), build(x, y).eval(feed), rtol=1e-4, atol=1e-6)


def test_a_scan_and_its_gradient_read_as_loops():
    xs, w = gx.input("xs", ("time",)), gx.param(0.5, "w")
    last, _ = gx.scan(lambda h, x: (gx.sin(h * w + x), None), 1.0, xs)
    assert gx.formula(last) == "t1 = 1\nfor i in range(time):\n    t1 = sin(t1 * w + xs[i])\nt1"
    *lines, result = gx.formula(gx.grad(last, w)).splitlines()
    space = vars(np) | {"xs": [0.3, -1.0, 2.0], "w": 0.5, "time": 3}
    exec("\n".join(lines), space)
    assert_allclose(eval(result, space), gx.grad(last, w).eval(xs=space["xs"]), rtol=1e-5)


def test_a_formula_grows_no_faster_than_its_graph():
    x = gx.input("x", ())
    for _ in range(1500):
        x = gx.sin(x) * x
    assert len(gx.formula(x)) < 40 * 1500
