"""The plain sync mode, in which the ranks together give one process's outputs and updates."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.graph import sizes, walk
from graphc.graph.dtypes import INT64, Array
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.parallel import cuda_devices
from graphc.parallel.exact_split import ExactSplit
from graphc.parallel.function import Request
from graphc.parallel.rounds import LAST, Rounds
from graphc.parallel.splitter import converted
from graphc.parallel.synchronous import InStep
from graphc.runtime.signature import Signature, name_of


class WholeBatch(InStep):
    """A step that gives one process's result on the whole batch.

    Sums that only the outputs and updates read travel with the gradients. Others are exchanged where needed.
    """

    def __init__(self, request: Request, split: ExactSplit, rounds: Rounds) -> None:
        super().__init__(request, split.step, split.gradients)
        self._split, self._rounds = split, rounds
        rounds.place = self._place
        self._channels = self._codecs(self._gradients, self._world.size)
        self._first = self._compile_first(split.first_half(), split.shard.fed)
        (early, scales), (late, outputs, updates) = split.scales(), split.second_half()
        self._scales, self._second = request.compile_second(early, scales), self._compile_second(late, outputs, updates)
        self._signature = Signature(request.inputs, [])
        self._bind = functools.lru_cache(self._signature.bind)
        unsharded = [x for x in self._signature.tensors if not split.batch.axes(x)]
        self._early, self._late = early[len(split.parts) :], late[len(split.parts) + len(split.gradients) :]
        self._common = [*dict.fromkeys([*unsharded, *split.shard.fed[:1], *self._early, *self._late])]
        self._draws_late = bool(split.step.draws) and _reads(outputs, updates, split.step.calls)
        self._axes = [axis for axis in split.row_axes if axis is not None]

    def _step(self, arguments: Sequence[Any], by_name: Mapping[str, Any]) -> list[Array]:
        split, rounds = self._split, self._rounds
        with rounds.call():
            values, bound = self._own_part(arguments, by_name)
            common = self._common_arguments(values, bound)
            if idle := not bound[split.batch.name] and rounds.follow():
                gradients, parts, rows = self._gradients.views, _zeros(split.parts, bound), _zeros(split.rows, bound)
            else:
                gradients, parts, rows = self._first(values, {})
                rounds.barrier(LAST)
        with np.errstate(all="ignore"):  # the update reports what is not finite
            totals = rounds.combine(split.combines, parts)
            scales = [0 if idle else float(x) for x in self._scales(*totals, *map(common.get, self._early))]
            self._gradients.fill_each(gradients, (scales[i] for i in split.scale_of))
        self._add_up(self._channels)
        self._count(rounds.traffic)
        others = map(cuda_devices.to_host, self._second(*totals, *self._gradients.views, *map(common.get, self._late)))
        merged = map(_merged, self._gathered(rows, [axis + 1 for axis in self._axes]), self._axes)
        return [next(others if axis is None else merged) for axis in split.row_axes]

    def _own_part(self, arguments: Sequence[Any], by_name: Mapping[str, Any]) -> tuple[list[Any], dict[str, int]]:
        """The arguments of the first half, and the sizes that they bind."""
        inputs, splitter, place = self._request.inputs, self._request.splitter, []
        if splitter is None:
            values = [*map(_readable, inputs, self._signature.arrange(arguments, by_name))]
        else:
            values, count, start = splitter(arguments, by_name)
            place = [np.array(count, INT64), np.array(start, INT64)]
        return values + place, self._bind(tuple(map(_shape, inputs, values)))

    def _common_arguments(self, values: list[Any], bound: Mapping[str, int]) -> dict[Tensor | Size, Any]:
        """The inputs and sizes that hold no rows. The next meeting makes sure that the ranks agree on them."""
        given = dict(zip([*self._request.inputs, *self._split.shard.fed], values))
        common = {
            x: cuda_devices.to_host(given[x]) if isinstance(x, Tensor) else bound[name_of(x)] for x in self._common
        }
        compared = [*common.values(), self._split.step.calls.value] if self._draws_late else common.values()
        self._rounds.checksum = zlib.crc32(b"".join(np.asarray(each).tobytes() for each in compared))
        return common


def _reads(outputs: Sequence[Tensor], updates: Mapping[Any, Tensor], variable: Tensor) -> bool:
    """Whether anything but its own update reads a variable."""
    return variable in set(walk.nodes([*outputs, *(x for each, x in updates.items() if each is not variable)]))


def _readable(item: Tensor | Size, value: Any) -> Any:
    """An argument whose shape can be read. An array on a GPU stays there."""
    return value if isinstance(item, Tensor) and hasattr(value, "__cuda_array_interface__") else converted(item, value)


def _shape(item: Tensor | Size, value: Any) -> tuple[int, ...]:
    return value.shape if isinstance(item, Tensor) else (value,)


def _zeros(tensors: Sequence[Tensor], bound: Mapping[str, int]) -> list[Array]:
    return [np.zeros([sizes.evaluate(dim, bound) for dim in x.shape], x.dtype) for x in tensors]


def _merged(array: Array, axis: int) -> Array:
    """The three axes (outer, batch, inner) as one."""
    outer, rows, inner = array.shape[axis : axis + 3]
    return array.reshape(*array.shape[:axis], outer * rows * inner, *array.shape[axis + 3 :])
