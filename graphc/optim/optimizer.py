"""What all optimizers share: the rate, clipping, accumulation, decay, groups, and skipping bad steps."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from graphc import ops
from graphc.compiler.effects import guard
from graphc.errors import GraphcError
from graphc.graph import dtypes
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable, assign_together
from graphc.ops import operands
from graphc.optim import clipping
from graphc.optim.accumulation import Accumulator, Gradients, by_term
from graphc.optim.migration import StepCount
from graphc.optim.params import looked_up, reaching, trainable, variables_in
from graphc.optim.rate import SCHEDULED, RateVariable, is_schedule
from graphc.optim.schedules import rate_at
from graphc.optim.updates import Updates
from graphc.primitives.lookups import few_rows
from graphc.primitives.markers import ROWWISE
from graphc.runtime.roles import named
from graphc.validation import require_count, require_decay, require_nonnegative, require_positive


class LearningRate:
    """The `lr` of an optimizer. Numbers go to a variable, so that compiled functions follow them."""

    def __init__(self, default: float) -> None:
        self.default = default

    def __get__(self, optimizer: Optimizer | None, owner: type) -> Any:
        if optimizer is None:
            return self.default
        assigned = float(optimizer._rate.value)
        return optimizer._rate.declared if assigned == SCHEDULED else assigned

    def __set__(self, optimizer: Optimizer, lr: Any) -> None:
        if not is_schedule(lr):
            require_nonnegative(lr=lr)
        if not hasattr(optimizer, "_rate"):
            optimizer.steps = StepCount(optimizer)
            optimizer._rate = RateVariable(lr, optimizer.steps)
        elif not is_schedule(lr):
            optimizer._rate.assign(float(lr))
        elif lr is optimizer._rate.declared:
            optimizer._rate.assign(SCHEDULED)
        elif optimizer._grad_norm is None:
            optimizer._rate.declare(lr)
        else:
            raise GraphcError("a schedule is part of the graph, so after `minimize` only a number can be assigned")


@dataclass(eq=False)
class Context:
    """What a rule knows of one param's update. `rate` is a float64 scalar."""

    optimizer: Optimizer
    param: Variable
    rate: Tensor
    updates: Updates
    is_lazy: bool = False  # whether only the rows with a gradient move

    @functools.cached_property
    def t(self) -> Tensor:
        """The number of this update of this param, as a float64 scalar. It is 1 at the first."""
        return self.remember("steps", lambda steps: steps + 1, scalar=True)

    def recall(self, name: str) -> Tensor:
        """The state that is kept under `name` for this param, as it was before this update."""
        return self.optimizer._slot(self.param, name)

    def remember(
        self, name: str, following: Callable[[Tensor], Tensor], initial: float = 0.0, scalar: bool = False
    ) -> Tensor:
        """Advance the state that is kept under `name` for this param, and return its new value."""
        slot = self.optimizer._slot(self.param, name, initial, scalar)
        self.updates[slot] = following(slot)
        return self.updates[slot]

    def average(self, name: str, decay: float | Tensor, value: Tensor) -> Tensor:
        """An exponential moving average of `value`."""
        return self.remember(name, lambda old: decay * old + (1 - decay) * value)

    def scalar(self, value: Tensor) -> Tensor:
        """A float64 scalar in the param's type, so that the elementwise work stays in that type."""
        return value.astype(self.param.dtype)


@dataclass(eq=False)
class Optimizer:
    """The base of the optimizers. A subclass is a dataclass that defines `descent`.

    clip_norm, clip_value: limits on the whole gradient's norm, and then on each of its elements.
    weight_decay: adds this multiple of each param to its clipped gradient.
    accumulate: a param moves at every n-th call that trains it, as if their batches were one.
    average: the decay of a moving average of the params; see `averaged`.
    groups: dicts of "params" and the settings that differ for them, such as "lr" or "lr_scale".
    """

    lr: LearningRate = LearningRate(1e-3)
    _: KW_ONLY
    clip_norm: float | None = None
    clip_value: float | None = None
    weight_decay: float = 0.0
    accumulate: int = 1
    average: float | None = None
    groups: Sequence[Mapping[str, Any]] = ()

    decoupled: ClassVar[bool] = False  # whether weight decay shrinks the params directly
    squares: ClassVar[bool] = True  # whether the state holds squared gradients, which must not overflow
    steps: Variable = dataclasses.field(init=False, repr=False)
    _rate: RateVariable = dataclasses.field(init=False, repr=False)
    _grad_norm: Tensor | None = dataclasses.field(init=False, repr=False, default=None)

    def __post_init__(self) -> None:
        require_positive(**{k: v for k in ("clip_norm", "clip_value") if (v := getattr(self, k)) is not None})
        require_nonnegative(weight_decay=self.weight_decay)
        require_count(accumulate=self.accumulate)
        require_decay(average=self.average or 0)
        self.check()
        self.skipped = ops.state(0, "optimizer.skipped", "int64")
        self.skipped.serves = self.steps.serves
        self._slots: dict[tuple[Variable, str], Variable] = {}
        self._accumulators: dict[Variable, Accumulator] = {}
        self._gradients: dict[Variable, Tensor] = {}  # the latest of each param
        self._tables: set[Variable] = set()  # the params that the loss only looks rows up in
        self._group_of = self._grouped()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and the state, but none of the graphs that `minimize` has seen."""
        return vars(self) | {"_grad_norm": None, "_accumulators": {}, "_gradients": {}}

    def check(self) -> None:
        """Raise if the subclass's own settings make no sense."""

    def descent(self, g: Tensor, context: Context) -> Tensor:
        """What to subtract from a param whose gradient is `g`."""
        raise NotImplementedError

    def ignores_zeros(self) -> bool:
        """Whether a gradient of 0 gives a `descent` of 0 and changes no state. A table then costs its used rows."""
        return False

    @property
    def variables(self) -> dict[str, Variable]:
        """The state that training resumes from. A param's own state appears with `minimize` or `apply`."""
        return named([self._rate, self.steps, self.skipped, *self._slots.values()], [*self._gradients.values()])

    @property
    def rate(self) -> Tensor:
        """The learning rate of the coming update, as a tensor that a function can output."""
        return self._rate.after(self.steps.astype("float64"))

    def rate_of(self, param: Variable, done: Tensor) -> Tensor:
        """The rate of one param after `done` updates, a float64 scalar, with its group's settings."""
        group = self._group_of.get(param, (self, {}))[1]
        rate: Tensor = rate_at(group["lr"], done) if "lr" in group else self._rate.after(done)
        return rate * float(group.get("lr_scale", 1))

    @property
    def grad_norm(self) -> Tensor:
        """The norm of the whole gradient before clipping, for the latest `minimize` or `apply`."""
        if self._grad_norm is None:
            raise GraphcError("there is no gradient yet: call `minimize` or `apply` before reading `grad_norm`")
        return self._grad_norm

    def minimize(self, loss: Any, params: Any = None) -> Updates:
        """The updates of one step downhill, for `params` (params or layers), or else all that reach the loss."""
        reached = reaching(ops.asarray(loss))
        chosen = reached if params is None else trainable(params)
        if not {*chosen} & {*reached}:
            raise GraphcError(
                "the loss does not depend on any of the params to be trained: they are frozen, unused, or only "
                "reached through something without a gradient, such as a comparison, argmax or stop_gradient"
            )
        return self.apply(dict(zip(chosen, ops.grad(loss, chosen))))

    def apply(self, grads: Mapping[Variable, Any]) -> Updates:
        """The updates of one step, from a gradient for each param."""
        gradients = _checked(grads)
        self._gradients |= gradients
        if any(getattr(rule, "lazy", False) for rule, _ in [(self, {}), *self._group_of.values()]):
            self._tables = (self._tables - gradients.keys()) | looked_up(gradients)
        self.steps.serves[:] = dict.fromkeys([*self.steps.serves, *gradients])
        updates, norm = self._accumulated(gradients) if self.accumulate > 1 else self._descended(gradients, {})
        self._grad_norm = norm.astype(dtypes.widest(param.dtype for param in gradients))
        return updates

    def flush(self) -> Updates:
        """The updates that apply at once what `accumulate` has gathered, as at the end of an epoch."""
        if not self._accumulators:
            return Updates()
        due = {param: each.calls > 0 for param, each in self._accumulators.items()}
        gradients = {param: ops.where(due[param], each.gradient({}), 0) for param, each in self._accumulators.items()}
        return self._descended(gradients, due)[0] | {each.calls: 0 for each in self._accumulators.values()}

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside this `with` block the params hold their moving average, to be evaluated or saved."""
        if self.average is None:
            raise GraphcError("this optimizer keeps no moving average: make it with average=0.999, say")
        slots = {param: slot for (param, name), slot in self._slots.items() if name == "average"}
        trained = {param: param.value for param in slots if self._slots[param, "steps"].value}
        try:
            assign_together({param: slots[param].value for param in trained})
            yield
        finally:
            assign_together(trained)

    def _accumulated(self, gradients: Gradients) -> tuple[Updates, Tensor]:
        pooled, parts = by_term(gradients)
        accumulators = {param: Accumulator(self._slot, param, pooled, parts) for param in gradients}
        self._accumulators |= accumulators
        state, due, pooled_gradients = Updates(), {}, {}
        for param, each in accumulators.items():
            state |= each.added(parts)
            pooled_gradients[param], due[param] = each.gradient(state), state[each.calls] >= self.accumulate
            state[each.calls] = ops.where(due[param], 0, state[each.calls])
        updates, norm = self._descended(pooled_gradients, due)
        return updates | state, norm

    def _descended(self, gradients: Gradients, due: Gradients) -> tuple[Updates, Tensor]:
        """The updates and the gradient's norm. A param in `due` moves only if its condition there holds."""
        by_rows = {param for param in gradients if self._moves_by_rows(param) and not due}
        norm = clipping.global_norm(gradients.values(), [gradients[param] for param in by_rows])
        ok = norm < min(self._norm_limit(param) for param in gradients)
        scale = None if self.clip_norm is None else clipping.shrinkage(norm, self.clip_norm)
        moved = functools.reduce(operator.or_, due.values()) if due else 1
        updates = Updates({self.steps: self.steps + moved, self.skipped: guard(self.skipped + ~ok, ok)})
        done, rates = self.steps.astype("float64"), {}
        for param, g in gradients.items():
            rule = self._group_of.get(param, (self,))[0]
            if rule not in rates:
                rates[rule] = self.rate_of(param, done)
            context = Context(self, param, rates[rule], Updates(), self._is_lazy(param))
            context.updates[param] = rule._moved(g if scale is None else g * context.scalar(scale), context)
            for x, value in _tables(context.updates, param):
                if context.is_lazy:
                    value = ops.where(ops.any(g != 0, range(1, g.ndim), keepdims=True), value, x)
                context.updates[x] = ROWWISE(value, g, x) if param in by_rows else value
            new = context.updates[param]
            if self.average is not None:  # the first update's decay is 0, which starts the average there
                context.average("average", context.scalar(ops.minimum(context.t - 1, self.average)), new)
            updates |= {x: ops.where(due[param], value, x) if due else value for x, value in context.updates.items()}
        return updates, norm

    def _is_lazy(self, param: Variable) -> bool:
        return getattr(self._group_of.get(param, (self,))[0], "lazy", False) and param in self._tables

    def _moves_by_rows(self, param: Variable) -> bool:
        """Whether a large table's rows keep their value and state while their gradient is zero."""
        rule = self._group_of.get(param, (self,))[0]
        rests = self._is_lazy(param) or (rule.ignores_zeros() and not rule.weight_decay)
        return rests and self.average is None and param.ndim > 0 and few_rows(2, param.shape)

    def _norm_limit(self, param: Variable) -> float:
        """A step is skipped from this norm on, as the square of the clipped gradient would overflow."""
        rule, root = self._group_of.get(param, (self,))[0], math.sqrt(np.finfo(param.dtype).max)
        return root if self.squares and min(self.clip_norm or root, rule.clip_value or root) >= root else math.inf

    def _moved(self, g: Tensor, context: Context) -> Tensor:
        start: Tensor = context.param
        if self.clip_value is not None:
            g = ops.clip(g, -self.clip_value, self.clip_value)
        if self.weight_decay and self.decoupled:
            start = start * context.scalar(1 - context.rate * self.weight_decay)
        elif self.weight_decay:
            g = g + self.weight_decay * start
        return start - self.descent(g, context)

    def _slot(self, param: Variable, name: str, initial: float = 0.0, scalar: bool = False) -> Variable:
        if (param, name) not in self._slots:
            like = np.zeros(()) if scalar else param.host
            slot = ops.state(np.full_like(like, initial), f"optimizer.{param.name or 'param'}.{name}", like.dtype)
            slot.serves, self._slots[param, name] = [param], slot
        return self._slots[param, name]

    def _grouped(self) -> dict[Variable, tuple[Optimizer, Mapping[str, Any]]]:
        """For each param of a group, an optimizer with the group's settings, and the group."""
        shared = {"lr", "clip_norm", "accumulate", "average", "groups"}
        own = {field.name for field in dataclasses.fields(self) if field.init} - shared
        result: dict[Variable, tuple[Optimizer, Mapping[str, Any]]] = {}
        for group in self.groups:
            if not isinstance(group, Mapping) or "params" not in group or {*group} - own - {"params", "lr", "lr_scale"}:
                allowed = ", ".join(["lr", "lr_scale", *sorted(own)])
                raise GraphcError(f"a group is a dict of 'params' and any of {allowed}, but got {group!r:.100}")
            require_nonnegative(lr_scale=group.get("lr_scale", 1))
            rule = dataclasses.replace(self, groups=(), **{k: v for k, v in group.items() if k in own | {"lr"}})
            for param in variables_in(group["params"]):
                if param in result:
                    raise GraphcError(f"{param!r} is in two groups")
                result[param] = rule, group
        return result


def _tables(updates: Updates, param: Variable) -> list[tuple[Variable, Tensor]]:
    """The updates that have a row for each of the param's."""
    return [(x, value) for x, value in updates.items() if x.shape == param.shape]


def _checked(grads: Any) -> dict[Variable, Tensor]:
    """The gradients in their params' types and order of declaration, which decides the names of the state."""
    if not isinstance(grads, Mapping) or not grads or not all(isinstance(key, Variable) for key in grads):
        raise GraphcError(f"`apply` needs a dict from param to gradient, but got {grads!r:.100}")
    gradients = {}
    for param in variables_in(list(grads)):
        if not param.trainable:
            raise GraphcError(f"{param!r} is a state or a frozen param, so it cannot be trained")
        g = ops.asarray(grads[param], param.dtype)
        gradients[param] = operands.conform(g, param.shape, f"{param!r} cannot take a gradient of shape {g.shape}")
    return gradients
