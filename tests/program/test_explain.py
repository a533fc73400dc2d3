"""The summary with which `explain` begins."""

import linecache
import re

import numpy as np
import pytest

import graphc as gx

xs = gx.input("xs", ("time", "batch", 8))
W, U = gx.param(np.eye(8), "W"), gx.param(np.eye(8), "U")


def summary(step, sequence=xs):
    last = gx.scan(lambda h, x: (step(h, x), None), sequence[0], sequence)[0]
    return gx.compile([xs], last, backend="numpy").explain(brief=True)


def code_after(words, text):
    """The source lines that the row with `words` points to."""
    (row,) = (row for row in text.splitlines() if words in row)
    return "".join(linecache.getline(__file__, int(line)) for line in re.findall(r"test_explain.py:(\d+)", row))


def recurrent(h, x):
    driven = x @ W
    return gx.tanh(h @ U + driven)


def test_it_tells_what_a_step_does_and_what_left_the_loop():
    text = summary(recurrent)
    assert "h @ U" in code_after("each step: product [batch x 8] @ [8 x 8], 1 kernel", text)
    assert "x @ W" in code_after("left its loop, to be done before it", text)
    assert "threads share its batch rows" in text
    assert "products: about 256 FLOP * batch*time" in text and "512 B of variables" in text
    assert len(text.splitlines()) == 6


def mixing(h, x):
    centre = h.mean(0)
    return gx.tanh(h - centre + x)


def calling(h, x):
    root = gx.host_call(np.cbrt, h, like=h)
    return root + x


def branching(h, x):
    return gx.cond(x[0, 0] > 0, lambda: gx.scan(lambda h, _: (h @ U, None), h, length=2)[0], lambda: h)


@pytest.mark.parametrize(
    ("step", "reason", "code"),
    [
        (mixing, "works across its batch rows", "h.mean(0)"),
        (calling, "it calls Python", "np.cbrt"),
        (branching, "whether a branch is taken", "gx.cond"),
    ],
)
def test_it_names_the_line_that_keeps_threads_from_sharing_a_loop(step, reason, code):
    assert code in code_after(reason, summary(step))


def test_a_loop_without_a_batch_says_so():
    assert "its carries have no batch axis" in summary(recurrent, xs[:, 0])


def test_the_listing_follows_the_summary_and_names_only_the_users_lines():
    loss = gx.scan(lambda h, x: (recurrent(h, x), None), xs[0], xs)[0].sum()
    step = gx.compile([xs], loss, gx.optim.Adam().minimize(loss), backend="numpy")
    text = step.explain()
    assert text.startswith(step.explain(brief=True)) and "commit:" in text
    assert set(re.findall(r"(\w+\.py):", text)) == {"test_explain.py"}
