"""Checking many small cases with one compiled function, since a compile costs far more than a case."""

import numpy as np

import graphc as gx
from graphc.graph import tree


def assert_same(found, expected, label, rtol=1e-5, atol=1e-6):
    expected = np.asarray(expected)
    assert found.shape == expected.shape, f"{label}: shape {found.shape}, not {expected.shape}"
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol, err_msg=label)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=label)


class Batch:
    """Collects tensors with their expected values. Data goes in through inputs, so that nothing is folded."""

    def __init__(self, backend, optimize=True):
        self.options = {"backend": backend, "optimize": optimize}
        self.feed, self.cases = {}, []

    def input(self, value, dtype=None, named=False):
        """An input fed with `value`. If `named`, each size but 1 is a name, and equal sizes share one."""
        array = np.asarray(value)
        dtype = dtype or {"f": "float32", "i": "int32", "b": "bool"}[array.dtype.kind]
        shape = [f"n{size}" if named and size != 1 else size for size in array.shape]
        x = gx.input(f"x{len(self.feed)}", shape, dtype)
        self.feed[x] = array.astype(dtype)
        return x

    def expect(self, tensors, expected, label="", **tolerances):
        """`expected` holds values or tensors, in the structure of `tensors`."""
        for tensor, value in zip(tree.leaves(tensors), tree.leaves_like(tensors, expected), strict=True):
            self.cases.append((tensor, value, f"{label} {tensor!r}", tolerances))

    def run(self):
        assert self.cases, "nothing is expected"
        outputs = [(tensor, value if isinstance(value, gx.Tensor) else None) for tensor, value, *_ in self.cases]
        function = gx.compile(list(self.feed), outputs, **self.options)
        for (found, computed), (tensor, value, label, tolerances) in zip(function(*self.feed.values()), self.cases):
            assert found.dtype == tensor.dtype, label
            assert_same(found, value if computed is None else computed, label, **tolerances)
        return function


def central_differences(function, arrays, step=1e-6):
    """The gradient of a scalar NumPy function with respect to each array, element by element."""
    gradients = []
    for array in arrays:
        gradients.append(np.zeros(array.shape))
        for place in np.ndindex(array.shape):
            middle = array[place]
            array[place] = middle + step
            up = function(*arrays)
            array[place] = middle - step
            gradients[-1][place] = (up - function(*arrays)) / (2 * step)
            array[place] = middle
    return gradients
