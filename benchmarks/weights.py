"""Initial weights, drawn once in NumPy so that every engine starts from the same ones."""

import numpy as np

from graphc.graph.dtypes import Array

Pair = tuple[Array, Array]


class Draw:
    """Nothing starts at exactly 0 or 1, so an engine that left out a bias or a scale would give another loss."""

    def __init__(self, dtype: str) -> None:
        self._rng = np.random.default_rng(0)
        self._dtype = dtype

    def uniform(self, bound: float, *shape: int) -> Array:
        return self._rng.uniform(-bound, bound, shape).astype(self._dtype)

    def table(self, rows: int, width: int) -> Array:
        return self._rng.normal(size=(rows, width)).astype(self._dtype)

    def matrix(self, inputs: int, outputs: int) -> Array:
        return self.uniform(inputs**-0.5, inputs, outputs)

    def dense(self, inputs: int, outputs: int) -> Pair:
        return self.matrix(inputs, outputs), self.uniform(0.1, outputs)

    def norm(self, width: int) -> Pair:
        return 1 + self.uniform(0.1, width), self.uniform(0.1, width)
