"""Compiling grows linearly with the graph. Work is counted in Python calls, which no other process can disturb."""

import itertools
import sys

import numpy as np
import pytest

import graphc as gx

xs = gx.input("xs", ("time", 4, 3))


def custom_gradients_that_close_over_a_param(count):
    w = gx.param(np.ones(3))
    layer = gx.custom_grad(lambda a: (gx.tanh(a * w), lambda g: g * w))

    def step(h, x):
        for _ in range(count):
            h = layer(h + x)
        return h, None

    return gx.grad(gx.scan(step, xs[0], xs)[0].sum(), w)


def scans_in_one_body(count):
    w = gx.param(np.eye(3))

    def step(h, x):
        for _ in range(count):
            h, x = gx.scan(lambda a, b: (gx.tanh(a @ w + b @ w),) * 2, h, x)
        return h, x

    return gx.grad(gx.scan(step, xs[0, 0], xs)[1].sum(), w)


def gradients_for_each_example(count):
    scales = [gx.param(np.ones(3)) for _ in range(count)]

    def slopes(x):
        for scale in scales:
            x = gx.tanh(x * scale)
        return gx.grad(x.sum(), scales)

    return gx.vmap(slopes)(xs)


def calls_to_compile(outputs):
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        assert gx.compile([xs], outputs, backend="numpy").step.program.compute
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize(
    "graph", [custom_gradients_that_close_over_a_param, scans_in_one_body, gradients_for_each_example]
)
def test_four_times_the_graph_takes_about_four_times_the_work(graph):
    small, large = (calls_to_compile(graph(count)) for count in (15, 60))
    assert large < 4.5 * small
