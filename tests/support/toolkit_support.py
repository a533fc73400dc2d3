"""Shared by the tests of layers, losses and optimizers."""

import numpy as np

import graphc as gx
from graphc.graph import tree


def run(outputs, backend="numpy"):
    return gx.compile([], outputs, backend=backend)()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_close(found, expected, tolerance=2e-5):
    """For arrays, PyTorch's tensors, and equally many of them in any tuples, lists and dicts."""
    if isinstance(found, np.ndarray):
        found, expected = [found], [expected.detach() if hasattr(expected, "detach") else np.asarray(expected)]
    for a, b in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        b = np.asarray(b.detach() if hasattr(b, "detach") else b)
        assert np.shape(a) == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))
