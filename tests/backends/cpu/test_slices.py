"""Long kernels run in slices, so that Ctrl-C can stop them. That must not change a bit."""

import numpy as np
import pytest

import graphc as gx
from graphc_backends.numba import assembler
from graphc_kernels.cpu import tuning


@pytest.mark.parametrize("threads", [1, 2])
def test_slices_give_the_same_bits(threads, monkeypatch):
    x, w = gx.input("x", ("n", 70)), gx.param(np.random.default_rng(0).normal(size=(70, 90)))
    y = gx.softmax(x @ w)
    running = gx.scan(lambda c, a: (gx.sin(c) + a, c), 0.0, x[:, 0], reverse=True)
    outputs = [y, y.sum(0), x.T @ y, running, gx.grad(running[0], x)]
    data = np.random.default_rng(1).normal(size=(301, 70))
    whole = gx.compile([x], outputs, threads=threads)(data)
    for module in (assembler, tuning):
        monkeypatch.setattr(module, "SLICE_CYCLES", 3000)
    np.testing.assert_equal(gx.compile([x], outputs, threads=threads)(data), whole)
