"""An objective, compiled to go through data once at a time."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import graphc as gx
from graphc.errors import GraphcError, ShapeError
from graphc.fitting.data import Data
from graphc.graph import sizes, tree
from graphc.graph.tensor import Tensor
from graphc.nn.basic import call
from graphc.optim.updates import Updates

# From a loss to its updates, and whether they will be committed.
Learn = Callable[[Tensor], tuple[Updates, Tensor]]


class Pass:
    """Trains if it is given `learn`, and otherwise only scores. A carry goes in and out as arrays."""

    def __init__(
        self,
        objective: Callable[..., Any],
        data: Data,
        initial: Callable[[Any], Any] | None,
        learn: Learn | None,
        options: Mapping[str, Any],
    ) -> None:
        self.data = data
        inputs, first = data.inputs(), gx.input("first", (), "bool")
        start = None if initial is None else tree.map_leaves(gx.asarray, initial(gx.size("batch")))
        self._carried = [gx.input(f"carry[{i}]", x.shape, x.dtype) for i, x in enumerate(tree.leaves(start))]
        before = tree.map_leaves(lambda a, b: gx.where(first, a, b), start, tree.refill(start, self._carried))
        arguments = inputs if initial is None else [before, *inputs]
        _require_arity(objective, arguments, data)
        result = call(objective, *arguments, training=learn is not None)
        after, result = (None, result) if initial is None else _pair(result)
        scores = _scores(result)
        updates, ok = (None, gx.asarray(True)) if learn is None else learn(scores["loss"])
        kept = tree.leaves(tree.map_leaves(lambda old, new: gx.where(ok, new, old), before, after))
        self.function = gx.compile([first, *inputs, *self._carried], (scores, ok, kept), updates, **options)

    def calls(self, rng: np.random.Generator | None = None) -> Iterator[dict[str, float]]:
        """After each call, the mean of each score so far. Skipped steps do not count."""
        totals, seen = defaultdict[str, float](float), 0
        for arrays, samples, first in self.data.batches(rng):
            if first:
                carry = [
                    np.zeros([sizes.evaluate(n, {"batch": samples}) for n in x.shape], x.dtype) for x in self._carried
                ]
            scores, ok, carry = self.function(first, *arrays, *carry)
            if ok:
                weight = samples * (len(arrays[0]) if self.data.window else 1)
                seen += weight
                for name, value in scores.items():
                    totals[name] += weight * float(value)
            yield {name: totals[name] / seen if seen else np.nan for name in scores}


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
