"""What all optimizers share: the rate, clipping, accumulation, decay, groups, and skipping bad steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

import graphc as gx
from graphc.errors import GraphcError
from graphc.graph import dtypes
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.ops import operands
from graphc.optim import clipping
from graphc.optim.params import reaching, trainable, variables_in
from graphc.optim.schedules import Rate, rate_at
from graphc.optim.updates import Updates
from graphc.runtime.effects import guard
from graphc.runtime.function import named
from graphc.settings import require_count, require_decay, require_nonnegative, require_positive


class LearningRate:
    """The `lr` of an optimizer. Numbers go to a variable, so that compiled functions follow them."""

    def __init__(self, default: float) -> None:
        self.default = default

    def __get__(self, optimizer: Optimizer | None, owner: type) -> Any:
        if optimizer is None:
            return self.default
        assigned = float(optimizer._assigned_lr.value)
        return optimizer._schedule if assigned < 0 else assigned

    def __set__(self, optimizer: Optimizer, lr: Rate) -> None:
        if not hasattr(optimizer, "_assigned_lr"):
            optimizer._assigned_lr = gx.state(0.0, "optimizer.lr", "float64")
        if not isinstance(lr, Tensor) and not callable(lr):
            require_nonnegative(lr=lr)
            optimizer._assigned_lr.value = lr
        elif lr is optimizer._schedule or optimizer._grad_norm is None:
            optimizer._schedule = lr
            optimizer._assigned_lr.value = -1.0  # no rate is negative, so this hands over to the schedule
        else:
            raise GraphcError("a schedule is part of the graph, so after `minimize` only a number can be assigned")


@dataclass(eq=False)
class Context:
    """What a rule knows of one param's update. `rate` and `t`, which is 1 at the first, are float64 scalars."""

    optimizer: Optimizer
    param: Variable
    rate: Tensor
    t: Tensor
    updates: Updates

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
    accumulate: params move at every n-th call, by the mean gradient of the n calls.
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
    _assigned_lr: Variable = dataclasses.field(init=False, repr=False)
    _schedule: Rate | None = dataclasses.field(init=False, repr=False, default=None)
    _grad_norm: Tensor | None = dataclasses.field(init=False, repr=False, default=None)

    def __post_init__(self) -> None:
        require_positive(**{k: v for k in ("clip_norm", "clip_value") if (v := getattr(self, k)) is not None})
        require_nonnegative(weight_decay=self.weight_decay)
        require_count(accumulate=self.accumulate)
        require_decay(average=self.average or 0)
        self.check()
        self.steps = gx.state(0, "optimizer.steps", "int64")
        self.skipped = gx.state(0, "optimizer.skipped", "int64")
        self._slots: dict[tuple[Variable | None, str], Variable] = {}
        self._group_of = self._grouped()

    def check(self) -> None:
        """Raise if the subclass's own settings make no sense."""

    def descent(self, g: Tensor, context: Context) -> Tensor:
        """What to subtract from a param whose gradient is `g`."""
        raise NotImplementedError

    @property
    def variables(self) -> dict[str, Variable]:
        """The state that training resumes from. A param's own state appears with `minimize` or `apply`."""
        return named([self._assigned_lr, self.steps, self.skipped, *self._slots.values()])

    @property
    def rate(self) -> Tensor:
        """The learning rate of the coming update, as a tensor that a function can output."""
        if self._schedule is None:
            return self._assigned_lr
        scheduled = rate_at(self._schedule, self.steps.astype("float64"))
        return gx.where(self._assigned_lr < 0, scheduled, self._assigned_lr)

    @property
    def grad_norm(self) -> Tensor:
        """The norm of the whole gradient before clipping, for the latest `minimize` or `apply`."""
        if self._grad_norm is None:
            raise GraphcError("there is no gradient yet: call `minimize` or `apply` before reading `grad_norm`")
        return self._grad_norm

    def minimize(self, loss: Any, params: Any = None) -> Updates:
        """The updates of one step downhill, for `params` (params or layers), or else all that reach the loss."""
        reached = reaching(gx.asarray(loss))
        chosen = reached if params is None else trainable(params)
        if not {*chosen} & {*reached}:
            raise GraphcError(
                "the loss does not depend on any of the params to be trained: they are frozen, unused, or only "
                "reached through something without a gradient, such as a comparison, argmax or stop_gradient"
            )
        return self.apply(dict(zip(chosen, gx.grad(loss, chosen))))

    def apply(self, grads: Mapping[Variable, Any]) -> Updates:
        """The updates of one step, from a gradient for each param."""
        gradients = _checked(grads)
        if self.accumulate > 1:
            return self._accumulated(gradients)
        return self._descended(gradients)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside this `with` block the params hold their moving average, to be evaluated or saved."""
        if self.average is None:
            raise GraphcError("this optimizer keeps no moving average: make it with average=0.999, say")
        slots = {param: slot for (param, name), slot in self._slots.items() if param is not None and name == "average"}
        trained = {param: param.value for param in slots if self.steps.value}
        try:
            for param in trained:
                param.value = slots[param].value
            yield
        finally:
            for param, value in trained.items():
                param.value = value

    def _accumulated(self, gradients: dict[Variable, Tensor]) -> Updates:
        calls = self._slot(None, "accumulated", 0, scalar=True)
        due = calls + 1 >= self.accumulate
        sums = {param: self._slot(param, "gradient") for param in gradients}
        means = {param: sums[param] + g / self.accumulate for param, g in gradients.items()}
        updates = self._descended(means)
        for variable, value in updates.items():
            updates[variable] = value if variable is self.skipped else gx.where(due, value, variable)
        emptied = {sums[param]: gx.where(due, 0, mean) for param, mean in means.items()}
        return updates | emptied | {calls: gx.where(due, 0, calls + 1)}

    def _descended(self, gradients: dict[Variable, Tensor]) -> Updates:
        norm = clipping.global_norm(gradients.values())
        finite = gx.isfinite(norm)
        self._grad_norm = norm.astype(dtypes.widest(param.dtype for param in gradients))
        scale = None if self.clip_norm is None else clipping.shrinkage(norm, self.clip_norm)
        updates = Updates({self.steps: self.steps + 1, self.skipped: guard(self.skipped + ~finite, finite)})
        rate, done = self.rate, self.steps.astype("float64")
        for param, g in gradients.items():
            rule, group = self._group_of.get(param, (self, {}))
            own_rate = rate_at(group.get("lr", rate), done) * group.get("lr_scale", 1)
            context = Context(self, param, own_rate, done + 1, updates)
            updates[param] = rule._moved(g if scale is None else g * context.scalar(scale), context)
            if self.average is not None:  # the first update's decay is 0, which starts the average there
                context.average("average", context.scalar(gx.minimum(done, self.average)), updates[param])
        return updates

    def _moved(self, g: Tensor, context: Context) -> Tensor:
        start: Tensor = context.param
        if self.clip_value is not None:
            g = gx.clip(g, -self.clip_value, self.clip_value)
        if self.weight_decay and self.decoupled:
            start = start * context.scalar(1 - context.rate * self.weight_decay)
        elif self.weight_decay:
            g = g + self.weight_decay * start
        return start - self.descent(g, context)

    def _slot(self, param: Variable | None, name: str, initial: float = 0.0, scalar: bool = False) -> Variable:
        if (param, name) not in self._slots:
            like = np.zeros(()) if scalar or param is None else param.host
            owner = "" if param is None else f"{param.name or 'param'}."
            self._slots[param, name] = gx.state(np.full_like(like, initial), f"optimizer.{owner}{name}", like.dtype)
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


def _checked(grads: Any) -> dict[Variable, Tensor]:
    """The gradients in their params' types and order of declaration, which decides the names of the state."""
    if not isinstance(grads, Mapping) or not grads or not all(isinstance(key, Variable) for key in grads):
        raise GraphcError(f"`apply` needs a dict from param to gradient, but got {grads!r:.100}")
    gradients = {}
    for param in variables_in(list(grads)):
        if not param.trainable:
            raise GraphcError(f"{param!r} is a state or a frozen param, so it cannot be trained")
        g = gx.asarray(grads[param], param.dtype)
        gradients[param] = operands.conform(g, param.shape, f"{param!r} cannot take a gradient of shape {g.shape}")
    return gradients
