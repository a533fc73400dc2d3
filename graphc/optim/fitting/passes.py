"""An objective, compiled to go through data one call at a time."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphc import ops
from graphc.compiler import effects
from graphc.errors import DivergedError, DTypeError, GraphcError, ShapeError
from graphc.graph import sizes, streams, tree, walk
from graphc.graph.dtypes import FLOAT64, Array
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.nn.basic import call
from graphc.optim.fitting.data import Batch, Data, Position
from graphc.optim.fitting.scores import Scores, Tally
from graphc.optim.updates import Updates
from graphc.runtime.function import compile


@dataclass
class Epoch:
    """How far one pass through the data has come."""

    position: Position = field(default_factory=Position)
    calls: int = 0
    skipped: int = 0
    tally: Tally = field(default_factory=dict)
    carry: list[Array] = field(default_factory=list)
    suspects: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # rows of NaN in calls that failed


class Graph:
    """The objective on placeholders. A carry goes in and out as arrays."""

    def __init__(
        self, objective: Callable[..., Any], data: Data, initial: Callable[[Any], Any] | None, training: bool
    ) -> None:
        arrays, first = data.inputs(), ops.input("first", (), "bool")
        start = None if initial is None else tree.map_leaves(ops.asarray, initial(ops.size("batch")))
        self._carried = [ops.input(f"carry[{i}]", x.shape, x.dtype) for i, x in enumerate(tree.leaves(start))]
        self.inputs = [first, *arrays, *self._carried]
        self.before = tree.map_leaves(lambda a, b: ops.where(first, a, b), start, tree.refill(start, self._carried))
        arguments = arrays if initial is None else [self.before, *arrays]
        _require_arity(objective, arguments, data)
        result = call(objective, *arguments, training=training)
        pair: tuple[Any, Any] = (None, result) if initial is None else _pair(result)
        self.after, result = pair
        self.scores = _scores(result)
        nodes = walk.nodes(self.scores.values())
        self.params = [x for x in nodes if isinstance(x, Variable) and (x.trainable or x.frozen)]

    def no_carry(self, samples: int) -> list[Array]:
        """What to feed as the carry in a first window, which does not read it."""
        return [np.zeros([sizes.evaluate(n, {"batch": samples}) for n in x.shape], x.dtype) for x in self._carried]


def traced(objective: Callable[..., Any], data: Data, initial: Callable[[Any], Any] | None, training: bool) -> Graph:
    """Float64 data keeps its digits if the model has float64 params, which only tracing it can show."""
    rewind, narrow = streams.bookmark(), None
    try:
        narrow = Graph(objective, data, initial, training)
        if not data.has_float64 or all(param.dtype != FLOAT64 for param in narrow.params):
            return narrow
    except DTypeError:
        if not data.has_float64:
            raise
    rewind()
    data.keeps_float64 = True
    try:
        return Graph(objective, data, initial, training)
    except DTypeError:
        if narrow is None:
            raise
    data.keeps_float64 = False  # a float32 part of the model, such as a carry, cannot take it
    return narrow


class Pass:
    """Trains if it is given `updates`, and otherwise only scores."""

    def __init__(self, graph: Graph, data: Data, updates: Updates | None, options: Mapping[str, Any]) -> None:
        self.graph, self.data, self._scores = graph, data, Scores(graph.scores)
        self._trains = updates is not None
        ok = ops.asarray(True) if updates is None else effects.condition(updates)
        kept = tree.leaves(tree.map_leaves(lambda old, new: ops.where(ok, new, old), graph.before, graph.after))
        self.function = compile(graph.inputs, [self._scores.measured, ok, *kept], updates, **options)

    def calls(self, epoch: Epoch, rng: np.random.Generator | None = None) -> Iterator[None]:
        """Go on with `epoch`, and stop after each call. Skipped steps do not count in the scores."""
        data, epoch.tally = self.data, self._scores.continued(epoch.tally)
        for batch in data.batches(rng, epoch.position):
            carry = self.graph.no_carry(len(batch.rows)) if batch.is_first else epoch.carry
            try:
                measured, ok, *epoch.carry = self.function(np.array(batch.is_first), *batch.arrays, *carry)
            except DivergedError:
                self._note_suspects(epoch, batch)
                raise
            epoch.position, epoch.calls, epoch.skipped = batch.following, epoch.calls + 1, epoch.skipped + (not ok)
            if ok:
                share = len(batch.arrays[0]) / data.time if data.window else 1
                self._scores.add(epoch.tally, measured, batch.is_first, share)
            if not (ok if self._trains else np.isfinite(measured).all()):
                self._note_suspects(epoch, batch)
            yield

    def _note_suspects(self, epoch: Epoch, batch: Batch) -> None:
        for name, rows in self.data.rows_not_finite(batch).items():
            epoch.suspects[name] |= rows

    def whole(self) -> Epoch:
        epoch = Epoch()
        for _ in self.calls(epoch):
            pass
        return epoch

    def scores(self, epoch: Epoch) -> dict[str, float]:
        """NaN if every step was skipped."""
        values = self._scores.values(self._scores.continued(epoch.tally))
        return values if epoch.skipped < epoch.calls else dict.fromkeys(values, math.nan)


def _require_arity(objective: Callable[..., Any], arguments: list[Any], data: Data) -> None:
    try:
        signature = inspect.signature(objective)
        signature.bind(*arguments, **({"training": True} if "training" in signature.parameters else {}))
    except TypeError as error:
        given = f"{'a carry and ' * (len(arguments) - len(data.arrays))}{len(data.arrays)} array(s)"
        raise GraphcError(f"the objective cannot take {given}: {error}. `{data.name}` is a tuple of arrays") from None


def _pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise GraphcError(f"with `initial`, the objective must return (carry, loss), but returned {result!r:.100}")
    return result[0], result[1]


def _scores(result: Any) -> dict[str, Tensor]:
    scores = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in scores or not all(isinstance(score, Tensor) for score in scores.values()):
        raise GraphcError(f"the objective must return a loss, or a dict of 'loss' and metrics, but got {result!r:.100}")
    for name, score in scores.items():
        if score.ndim:
            raise ShapeError(f"the objective's {name!r} must be a scalar, but has the shape {score.shape}")
    return scores
