"""The reference backend: it evaluates the graph with each primitive's NumPy meaning."""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphc.compiler.evaluate import Evaluation
from graphc.compiler.schedule import schedule
from graphc.graph import sizes, walk
from graphc.graph.dtypes import Array
from graphc.graph.variable import Variable, assign_together
from graphc.runtime import memory
from graphc.runtime.backend import Compilation, Run


class Executor:
    precisions = ("float32",)

    def __init__(self, step: Compilation) -> None:
        self.step = step
        self.results = [*step.outputs, *step.updates.values()]
        self.schedule = schedule(self.results)
        self.nodes = walk.nodes(self.results)
        self.variables = [node for node in self.nodes if isinstance(node, Variable)]

    def bind(self, bound: Mapping[str, int]) -> Run:
        stored = [node for node in self.nodes if node.op.kind != "view"] + self.results
        size = sizes.evaluate(sizes.total(node.size * node.dtype.itemsize for node in stored), bound)
        memory.require_memory(size)

        def run(arrays: Sequence[Array]) -> list[Array]:
            try:
                results = self._compute(arrays, bound)
            except MemoryError:
                raise memory.too_large(size, "that much is not free") from None
            assign_together(dict(zip(self.step.updates, results[len(self.step.outputs) :])))
            return results[: len(self.step.outputs)]

        return run

    def _compute(self, arrays: Sequence[Array], bound: Mapping[str, int]) -> list[Array]:
        values = dict(zip(self.step.inputs, arrays)) | {each: each.current() for each in self.variables}
        with np.errstate(all="ignore"):
            Evaluation(values, bound).run(self.schedule)
        return [np.array(values[result], order="C") for result in self.results]
