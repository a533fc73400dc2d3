"""Computing a graph with NumPy, one primitive at a time. This is what every other backend must match."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.compiler.schedule import Region, Schedule
from graphc.graph import sizes
from graphc.graph.dtypes import FLOAT64, Array
from graphc.graph.tensor import Tensor
from graphc.primitives.loops import FINAL, STACK
from graphc.primitives.tuples import result_types


def apply(node: Tensor, arrays: Sequence[Array], bound: Mapping[str, int]) -> Any:
    """The value of one node, given those of its inputs and of the named sizes: an array, or a tuple of them."""
    assert node.op.numpy is not None, f"{node.op} has no value of its own"
    attrs = {key: _bind(value, bound) for key, value in node.attrs.items()}
    value = node.op.numpy(*arrays, **attrs)
    if node.op.kind == "tuple":
        return tuple(np.asarray(array, dtype) for array, (_, dtype) in zip(value, result_types(node), strict=True))
    return np.asarray(value, node.dtype)


def _bind(value: Any, bound: Mapping[str, int]) -> Any:
    return sizes.map_dims(lambda size: sizes.evaluate(size, bound), value)


class Evaluation:
    """One call. `values` starts with those of the inputs and variables."""

    def __init__(self, values: dict[Tensor, Array], bound: Mapping[str, int]) -> None:
        self.values = values
        self.bound = bound

    def run(self, schedule: Schedule) -> None:
        """Compute a schedule's nodes and loops in order, into `values`."""
        for item in schedule.items:
            if isinstance(item, Region):
                self.run_loop(item)
            elif item.op.numpy is not None:
                self.run_node(item)

    def run_node(self, node: Tensor) -> None:
        """Compute one node from its inputs. Override it to compute some ops in another way."""
        self.values[node] = apply(node, [self.values[x] for x in node.inputs], self.bound)

    def run_loop(self, region: Region) -> None:
        """Run a loop's body for each step, and gather its results."""
        loop, values = region.loop, self.values
        gathered = {
            result: np.zeros(_bind(result.shape, self.bound), _gathering_type(result))
            for result in region.results
            if result.op is not FINAL
        }
        state = [values[initial] for initial in loop.initials]
        for step in range(sizes.evaluate(loop.length, self.bound))[:: -1 if loop.reverse else 1]:
            if loop.is_conditional and not state[0]:
                break
            values[loop.step] = np.array(step)
            values.update(zip(loop.carries, state))
            self.run(region.body)
            for result, array in gathered.items():
                if result.op is STACK:
                    array[step] = values[result.inputs[1]]
                else:
                    array += values[result.inputs[1]]
            state = [values[following] for following in loop.nexts]
        for result in region.results:
            final = result.op is FINAL
            array = state[loop.position(result.inputs[1])] if final else gathered[result]
            values[result] = np.asarray(array, result.dtype)


def _gathering_type(result: Tensor) -> np.dtype[Any]:
    return FLOAT64 if result.op is not STACK and result.dtype.kind == "f" else result.dtype
