"""Fusion, by the kernels and the stored buffers that typical graphs come to."""

import numpy as np
import pytest

import graphc as gx
from graphc.program import arena, tuning
from graphc.program.program import kernels


def program_of(function, *shapes, dtypes=()):
    types = [*dtypes, *["float32"] * len(shapes)]
    inputs = [gx.input(f"x{i}", shape, dtype) for i, (shape, dtype) in enumerate(zip(shapes, types))]
    return gx.compile(inputs, function(*inputs), backend="numpy").step.program


def summary(program):
    """Each kernel, a row kernel as its number of sweeps; and how many temporaries go through memory."""
    shapes = [len(kernel.sweeps) if kernel.kind == "rows" else kernel.kind for kernel in kernels(program.compute)]
    return shapes, sum(buffer.role == "temporary" for buffer in arena.buffers_of(program.compute))


def gates(z, c):
    i, f, o, g = gx.split(z, 4, axis=-1)
    c = gx.sigmoid(f) * c + gx.sigmoid(i) * gx.tanh(g)
    return gx.sigmoid(o) * gx.tanh(c), c


def layer_norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)
    return centred / gx.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * scale


X = ("rows", 64)
FUSED = {
    "a chain": (lambda x, y: gx.tanh(x * y + 1) - gx.exp(x), [X, X], [1], 0),
    "gates": (gates, [("rows", 256), X], [1], 0),
    "a value with two users": (lambda x: (gx.sin(e := gx.exp(x)), gx.cos(e)), [X], [1], 0),
    "views": (lambda x, b: gx.tanh(x[::-1, ::2].T + b[:, None]), [X, (32,)], [1], 0),
    "softmax": (gx.softmax, [X], [5], 0),
    "layer norm": (layer_norm, [X, (64,)], [5], 0),
    "two reductions of one input": (lambda x: (gx.exp(x).sum(-1), x.max(-1)), [X], [2], 0),
    "a sum across rows": (lambda x: gx.tanh(x).sum(0), [X], ["columns", 1], 1),
    "pooling": (lambda x: gx.relu(x.reshape(-1, 32, 2).max(-1)), [X], [1], 0),
    "a concatenation": (lambda x, y: gx.concat([gx.tanh(x), gx.exp(y)], axis=-1), [X, X], [1], 0),
    "an outer product": (lambda a, b: gx.tanh(a @ b), [("rows", 2), (2, 64)], [1], 0),
    "a dense layer": (lambda x, w, b: gx.relu(x @ w + b), [X, (64, 32), (32,)], ["product", 1], 1),
}
KEPT_APART = {
    "rows that need all others": (lambda x: x - x.max(0), [X], ["columns", 1], 1),
    "a costly value and its transpose": (lambda x: (e := gx.exp(x)) + e.T, [(64, 64)], [1, 1], 1),
    "a costly value and its rows reversed": (lambda x: (e := gx.exp(x)) * e[::-1], [X], [1, 1], 1),
    "a costly value for every row": (lambda x, b: x * gx.exp(b), [X, (64,)], [1, 1], 1),
    "both sides of a product": (lambda x, w: gx.tanh(gx.exp(x) @ w), [X, (64, 64)], [1, "product", 1], 2),
    "unrelated work": (lambda x, y: (gx.exp(x), gx.exp(y)), [X, X], [1, 1], 0),
}


@pytest.mark.parametrize("name", [*FUSED, *KEPT_APART])
def test_kernels_and_stored_buffers(name):
    function, shapes, expected_kernels, stored = (FUSED | KEPT_APART)[name]
    assert summary(program_of(function, *shapes)) == (expected_kernels, stored)


def test_a_lookup_is_a_load_in_the_kernel_that_uses_it():
    program = program_of(lambda i, table: gx.tanh(table[i]), ("rows",), (100, 64), dtypes=["int32"])
    *checks, user = program.compute
    assert sum(kernel.sweeps[0].work()["check"] for kernel in checks) == 1  # once for each index, not for each column
    assert [len(load.args) for load in user.sweeps[0].loads() if load.view.buffer.role == "input"] == [1]
    assert user.sweeps[0].work()["tanh"] == 1


def test_a_range_and_a_size_read_no_memory():
    (kernel,) = program_of(lambda x: gx.arange(x.shape[0]) + x.shape[0], X).compute
    assert [(len(sweep.indices()), sweep.loads()) for sweep in kernel.sweeps] == [(2, [])]


def test_values_pass_between_sweeps_in_a_buffer_of_one_row():
    (kernel,) = program_of(gx.softmax, X).compute
    assert {access.view.buffer.size for access in kernel.accesses() if access.view.buffer.role == "local"} == {1, 64}


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for i in range(300):
            x = gx.sin(x) + i
        return x

    sizes = [sum(len(sweep.ops) for sweep in kernel.sweeps) for kernel in program_of(chain, X).compute]
    assert 2 <= len(sizes) <= 4 and max(sizes) <= tuning.MAX_KERNEL_OPS


def test_an_update_and_its_moments_are_one_pass():
    x, weight = gx.input("x", X), gx.param(np.ones((64, 32)))
    program = gx.compile([x], [], gx.optim.Adam(0.1).minimize(gx.tanh(x @ weight).sum()), backend="numpy").step.program
    (large,) = [kernel for kernel in program.commit if kernel.rows]
    assert [len(sweep.stores) for sweep in large.sweeps] == [3]
