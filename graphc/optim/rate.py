"""An optimizer's learning rate: what the program declares, what it assigns, and which of them survives a load."""

from __future__ import annotations

import warnings
import zlib
from typing import Any

import numpy as np

from graphc import ops
from graphc.graph import walk
from graphc.graph.dtypes import Array
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.optim.schedules import Rate, rate_at
from graphc.primitives.leaves import INPUT

SCHEDULED = -1.0  # no rate is negative, so this value hands over to the schedule
_PROBED_STEPS = np.unique(np.round(np.geomspace(1, 1e9, 300))) - 1


class RateVariable(Variable):
    """The assigned rate. A saved one comes back only if the program has not changed its rate since."""

    def __init__(self, declared: Rate, steps: Variable) -> None:
        super().__init__(np.zeros(()), "optimizer.lr", trainable=False)
        self.serves, self._steps = steps.serves, steps
        self._first: float | None = None  # what was assigned before the first update
        self._latest: tuple[float, int] | None = None  # the last assignment, and the updates made until then
        self.declare(declared)

    def declare(self, lr: Rate) -> None:
        self.declared, self._declaration = lr, ""
        self.value = SCHEDULED if is_schedule(lr) else lr

    def assign(self, value: float) -> None:
        self.value, self._latest = value, (value, int(self._steps.value))
        if not self._steps.value:
            self._first = value

    def after(self, step: Tensor) -> Tensor:
        """The rate after `step` updates, as a tensor."""
        return ops.where(self < 0, rate_at(self.declared, step), self) if is_schedule(self.declared) else self

    def note(self) -> dict[str, Any]:
        self._declaration = self._declaration or _described(self.declared)
        return {"declared": self._declaration, "first": self._first}

    def restored(self, saved: Array, note: Any) -> Array:
        unused = self._latest == (
            float(self.value),
            int(self._steps.value),
        )  # assigned just now, so meant for what follows
        if note is None:
            return self.value if unused or saved < 0 else self._from_old_file(saved)
        repeats_start = not self._steps.value and note["first"] == self._first
        return saved if note["declared"] == self.note()["declared"] and (repeats_start or not unused) else self.value

    def _from_old_file(self, saved: Array) -> Array:
        if saved != self.value:
            message = (
                f"the file's learning rate, {saved:g}, replaces this optimizer's: the file is too old to say whether "
                "the run had assigned it. To use another, assign `optimizer.lr`"
            )
            warnings.warn(message, OldRateWarning, stacklevel=5)
        return saved


class OldRateWarning(UserWarning):
    """A file of graphc 0.1.0 has changed an optimizer's rate."""


def is_schedule(lr: Rate) -> bool:
    return isinstance(lr, Tensor) or callable(lr)


def _described(lr: Rate) -> str:
    """A schedule is known by its values, which do not depend on how it is written."""
    if not is_schedule(lr):
        return repr(float(lr))  # type: ignore[arg-type]
    rates = ops.vmap(lambda step: rate_at(lr, step))(ops.constant(_PROBED_STEPS, dtype="float64"))
    if any(node.op is INPUT or isinstance(node, Variable) for node in walk.nodes([rates])):
        return "tensor"
    return f"schedule {zlib.crc32(' '.join(f'{rate:.8g}' for rate in rates.eval()).encode()):08x}"
