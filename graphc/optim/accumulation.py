"""Gathering the gradients of several calls into that of one large batch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from graphc import ops
from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.optim.params import reaching
from graphc.optim.pooling import Pooled, Term, pool
from graphc.optim.updates import Updates
from graphc.primitives.markers import GRADIENT
from graphc.primitives.views import literal_value

Gradients = Mapping[Variable, Tensor]
Slots = Callable[..., Variable]  # `Optimizer._slot`

LEAST_COUNT = 1e-30  # so that a penalty still has its gradient when nothing counts in any call


def by_term(gradients: Gradients) -> tuple[Pooled, list[Gradients]]:
    """The terms of the loss behind the gradients, and the gradients of each.

    Gradients that have been changed since cannot be taken apart, so they pool as the loss's terms do if those agree.
    """
    losses = {_loss_of(x) for x in walk.postorder(gradients.values(), _above_gradients) if x.op is GRADIENT}
    loss = losses.pop() if len(losses) == 1 else None
    pooled = pool(ops.zeros(()) if loss is None else loss)
    if pooled.is_one_term:
        return pooled, [gradients]
    if all(g.op is GRADIENT and g.inputs[0].inputs[2 + g.attrs["position"]] is x for x, g in gradients.items()):
        return pooled, [_gradients(term.value, gradients) for term in pooled.terms]
    alike = all(term.kind == pooled.terms[0].kind for term in pooled.terms)
    return pool(pooled.terms[0].value if alike else ops.zeros(())), [gradients]


def _above_gradients(node: Tensor) -> Iterable[Tensor]:
    return () if node.op is GRADIENT else node.inputs


def _loss_of(gradient: Tensor) -> Tensor | None:
    (request,) = gradient.inputs
    loss, seed, *_ = request.inputs
    is_plain = request.attrs["count"] == 1 and not loss.ndim and not gradient.free and literal_value(seed) == 1
    return loss if is_plain else None


def _gradients(value: Tensor, params: Iterable[Variable]) -> Gradients:
    reached = set(reaching(value))
    chosen = [param for param in params if param in reached]
    return dict(zip(chosen, ops.grad(value, chosen))) if chosen else {}


@dataclass(eq=False)
class _Mean:
    """The state of one term for one param: means over the calls so far, weighted by `count`."""

    count: Variable
    value: Variable | None  # only a formula of the terms needs it
    gradient: Variable | None


class Accumulator:
    """What one param has gathered since it last moved.

    Losses with equally many terms share it, so that functions for batches of different shapes can take turns.
    """

    def __init__(self, slot: Slots, param: Variable, pooled: Pooled, gradients: list[Gradients]) -> None:
        self.param, self._pooled = param, pooled
        total, plain = len(pooled.terms), pooled.is_one_term
        self.calls = slot(param, "accumulated" if plain else f"of{total}.accumulated", scalar=True)
        self._means = [
            _Mean(
                slot(param, prefix + "count", scalar=True),
                None if plain else slot(param, prefix + "value", scalar=True),
                slot(param, prefix + "gradient") if param in each else None,
            )
            for each, prefix in zip(gradients, ("" if plain else f"term{i + 1}of{total}." for i in range(total)))
        ]

    def added(self, gradients: list[Gradients]) -> Updates:
        """The state after one more call. The first of a round takes nothing over from before."""
        updates = Updates({self.calls: self.calls + 1})
        for term, mean, each in zip(self._pooled.terms, self._means, gradients):
            count = ops.maximum(term.count, LEAST_COUNT) if term.kind == "mean" else ops.ones((), "float64")
            earlier = ops.where(mean.count == 0, self.calls * count, mean.count)  # an old file has no count
            updates[mean.count] = ops.where(self.calls == 0, 0, earlier) + count
            share = count / updates[mean.count]
            if term.kind in ("max", "min"):
                share = self._share_of_extreme(term, mean)
            if mean.value is not None:
                updates[mean.value] = _blended(mean.value, term.value.astype("float64"), share)
            if mean.gradient is not None:
                updates[mean.gradient] = _blended(mean.gradient, each[self.param], share)
        return updates

    def _share_of_extreme(self, term: Term, mean: _Mean) -> Tensor:
        wins = term.value > mean.value if term.kind == "max" else term.value < mean.value
        return ((self.calls == 0) | wins).astype("float64")

    def gradient(self, state: Gradients) -> Tensor:
        """The gradient of all the calls together, given the `state` of those variables that have changed."""
        calls, terms = state.get(self.calls, self.calls), self._pooled.terms
        factors = [calls if term.kind == "sum" else ops.ones((), "float64") for term in terms]
        if not self._pooled.is_one_term:
            means = [state.get(x.value, x.value) for x in self._means if x.value is not None]
            values = [factor * mean for factor, mean in zip(factors, means)]
            factors = [a * b for a, b in zip(factors, ops.grad(self._pooled.combined(values), values))]
        parts = [
            factor.astype(self.param.dtype) * state.get(mean.gradient, mean.gradient)
            for factor, mean in zip(factors, self._means)
            if mean.gradient is not None
        ]
        return sum(parts[1:], parts[0]) if parts else ops.asarray(np.zeros_like(self.param.host), self.param.dtype)


def _blended(old: Variable, new: Tensor, share: Tensor) -> Tensor:
    return (1 - share).astype(old.dtype) * old + share.astype(old.dtype) * new
