"""An evaluation that knows, for every element that is not finite, which op is to blame.

Blame moves with the elements. So it ends where a `where` passes an element over, or where a mask of -inf
turns into 0, and only what does harm is still there at the end.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphc.compiler import evaluate
from graphc.compiler.schedule import Region, Schedule
from graphc.debug.origin import Origin
from graphc.debug.places import Place
from graphc.graph import sizes
from graphc.graph.dtypes import INT64, Array
from graphc.graph.tensor import Tensor
from graphc.primitives.elementwise import WHERE
from graphc.primitives.lookups import SCATTER, TAKE
from graphc.primitives.loops import AT, FINAL, STACK
from graphc.primitives.matmul import MATMUL
from graphc.primitives.reductions import COMBINE
from graphc.primitives.tuples import RESULT

# Blame is the number of an event, and the lowest wins. An infinity that was given is often a mask, so
# those are numbered after all others.
GIVEN = 2**40
NOBODY = 2**62


class Event(NamedTuple):
    origin: Origin
    cause: int  # for a NaN, the event behind the infinity that it was made from


class Blaming(evaluate.Evaluation):
    """`blame` has an array for each value that is not all finite, and None for the others."""

    def __init__(self, values: dict[Tensor, Array], bound: Mapping[str, int]) -> None:
        super().__init__(values, bound)
        self.blame: dict[Tensor, Array | None] = {}
        self.events: dict[int, Event] = {}
        self.node: Tensor | None = None  # the one being computed
        self._numbers: dict[Hashable, int] = {}
        self._loops: list[_LoopBlame] = []
        for node in values:
            self._judge(node, [])

    def run(self, schedule: Schedule) -> None:
        if not self._loops:
            super().run(schedule)
            return
        self._loops[-1].begin_step()
        super().run(schedule)
        self._loops[-1].end_step()

    def run_node(self, node: Tensor) -> None:
        self.node = node
        super().run_node(node)
        self._judge(node, _maker(node).inputs)

    def run_loop(self, region: Region) -> None:
        self._loops.append(_LoopBlame(region, self))
        super().run_loop(region)
        finished = self._loops.pop()
        for result in region.results:
            inherited = finished.blame_of(result)
            self.blame[result] = None if self._is_finite(result) else self._settle(result, inherited, NOBODY)

    def _is_finite(self, node: Tensor) -> bool:
        return node.dtype.kind != "f" or bool(np.isfinite(self.values[node]).all())

    def _judge(self, node: Tensor, inputs: Sequence[Tensor]) -> None:
        if self._is_finite(node):
            self.blame[node] = None
            return
        by_nan, by_inf = (self._inherited(node, inputs, test) for test in (np.isnan, np.isinf))
        self.blame[node] = self._settle(node, np.where(np.isnan(self.values[node]), by_nan, by_inf), by_inf)

    def _inherited(self, node: Tensor, inputs: Sequence[Tensor], test: np.ufunc) -> Any:
        """For each element, the lowest blame among those that it was computed from and that pass `test`."""

        blames = {}
        for x in inputs:
            if (blame := self.blame.get(x)) is not None and (hits := test(self.values[x])).any():
                blames[x] = blame if hits.all() else np.where(hits, blame, NOBODY)
        if not blames:
            return NOBODY
        nobody = (np.broadcast_to(NOBODY, self.values[x].shape) for x in inputs)
        parts = [blames.get(x, none) if x.dtype.kind == "f" else self.values[x] for x, none in zip(inputs, nobody)]
        floats = [part for part, x in zip(parts, inputs) if x.dtype.kind == "f"]
        if node.op.kind == "view" or node.op in (WHERE, TAKE, AT):
            twin = Tensor(node.op, (), node.attrs, node.shape, INT64, node.free, node.source)
            return evaluate.apply(twin, parts, self.bound)
        if node.op.kind == "elementwise":
            return functools.reduce(np.minimum, floats, np.array(NOBODY))
        if node.op in COMBINE:
            return parts[0].min(node.attrs["axes"], keepdims=True)
        if node.op is MATMUL:
            return np.minimum(parts[0].min(-1, keepdims=True), parts[1].min(-2, keepdims=True))
        if node.op is SCATTER:
            table = np.full(self.values[node].shape, NOBODY)
            np.minimum.at(table, parts[1], parts[0])
            return table
        return min((part.min(initial=NOBODY) for part in floats), default=NOBODY)

    def _settle(self, node: Tensor, inherited: Any, causes: Any) -> Array:
        """The blame for `node`, which takes it itself wherever it inherits none."""
        value = self.values[node]
        blame = np.where(np.isfinite(value), NOBODY, inherited)
        for wrong in (np.isnan(value), np.isinf(value)):
            if (fresh := wrong & (blame == NOBODY)).any():
                index = tuple(np.argwhere(fresh)[0].tolist())
                cause = int(np.broadcast_to(causes, value.shape)[index]) if np.isnan(value[index]) else NOBODY
                blame[fresh] = self._record(node, Event(self._origin(node, index, int(fresh.sum())), cause))
        return blame

    def _record(self, node: Tensor, event: Event) -> int:
        origin = event.origin
        # A backward loop computes cheap forward values again. That is the same event, not a new one.
        key = getattr(node.source, "node", node), origin.steps, origin.operation, origin.index, repr(origin.operands)
        number = len(self.events) + (GIVEN if origin.given and np.isinf(origin.value) else 0)
        number = self._numbers.setdefault(key, number)
        self.events.setdefault(number, event)
        return number

    def _steps(self) -> tuple[int, ...]:
        """The steps as the user counts them. A checkpoint is a loop too: of one step, or over chunks of a loop."""
        steps, chunk = [], 0
        for each in self._loops:
            step = chunk * sizes.evaluate(each.loop.length, self.bound) + each.step
            chunk = step if each.loop.recomputes else 0
            steps += [] if each.loop.recomputes else [step]
        return tuple(steps)

    def _origin(self, node: Tensor, index: tuple[int, ...], count: int) -> Origin:
        place, value, given = node.source, self.values[node], node.op.kind == "leaf"
        declared = _maker(place.node if isinstance(place, Place) and not given else node)
        operands = node.inputs if node.op.kind == "elementwise" else ()
        return Origin(
            op="constant" if declared.op.name == "literal" else declared.op.name,
            name=node.name,
            source=place,
            backward=isinstance(place, Place) and place.backward,
            steps=self._steps(),
            value=float(value[index]),
            index=index,
            count=count,
            shape=value.shape,
            operation=_maker(node).op.name,
            operands=tuple(float(self.values[x][index]) for x in operands),
            given=given,
        )


def _maker(node: Tensor) -> Tensor:
    """The node that computes a value: for one of several results, their tuple."""
    return node.inputs[0] if node.op is RESULT else node


class _LoopBlame:
    """Takes blame through one run of a loop, as the evaluation takes the values."""

    def __init__(self, region: Region, evaluation: Blaming) -> None:
        self.region, self.loop = region, region.loop
        self.values, self.blame = evaluation.values, evaluation.blame
        self.state = [self.blame.get(initial) for initial in self.loop.initials]
        self.seen: dict[Tensor, dict[int, Array]] = {result: {} for result in region.results if result.op is not FINAL}

    @property
    def step(self) -> int:
        return int(self.values[self.loop.step])

    def begin_step(self) -> None:
        self.blame.update(zip(self.loop.carries, self.state))

    def end_step(self) -> None:
        self.state = [self.blame.get(following) for following in self.loop.nexts]
        for result, steps in self.seen.items():
            if (blame := self.blame.get(result.inputs[1])) is None:
                continue
            if result.op is STACK:
                steps[self.step] = blame
            else:
                steps[0] = np.minimum(steps.get(0, NOBODY), blame)

    def blame_of(self, result: Tensor) -> Any:
        if result.op is FINAL:
            last = self.state[self.loop.position(result.inputs[1])]
            return NOBODY if last is None else last
        if result.op is not STACK or not self.seen[result]:
            return self.seen[result].get(0, NOBODY)
        stacked = np.full(self.values[result].shape, NOBODY)
        for step, blame in self.seen[result].items():
            stacked[step] = blame
        return stacked
