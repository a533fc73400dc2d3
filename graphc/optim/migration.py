"""Optimizer state in files of graphc 0.1.0, which kept one count of updates and of calls for all params."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from graphc.graph.dtypes import Array
from graphc.graph.variable import Migration, Variable

if TYPE_CHECKING:
    from graphc.optim.optimizer import Optimizer


class StepCount(Variable):
    """`optimizer.steps`, which speaks for all the optimizer's state when an old file is loaded."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(np.zeros((), np.int64), "optimizer.steps", trainable=False)
        self.optimizer = optimizer

    def migration(self) -> Migration:
        return _count_for_each_param


def _count_for_each_param(arrays: dict[str, Array], variables: Mapping[str, Variable]) -> None:
    names = {each: name for name, each in variables.items()}
    new: dict[str, Array] = {}
    for steps in sorted((x for x in names if isinstance(x, StepCount) and names[x] in arrays), key=lambda x: x.serial):
        new |= _added_state(steps, arrays, names)
    arrays |= new


def _added_state(steps: StepCount, arrays: dict[str, Array], names: Mapping[Variable, str]) -> dict[str, Array]:
    """Takes out of `arrays` what the new state replaces."""
    optimizer, prefix = steps.optimizer, names[steps].rpartition("optimizer.steps")[0]
    calls = _taken(arrays, f"{prefix}optimizer.accumulated") if optimizer.accumulate > 1 else None
    new: dict[str, Array] = {}
    moved: set[Variable] = set()
    for (param, name), slot in optimizer._slots.items():
        kind = name.rpartition(".")[2]
        if slot not in names or (kind != "steps" and calls is None):
            continue
        if kind == "gradient" and param not in moved:  # it was a sum over `accumulate`, and is now a mean
            moved.add(param)
            if (old := _taken(arrays, f"{prefix}optimizer.{param.name or 'param'}.gradient")) is not None:
                new[names[slot]] = old * (optimizer.accumulate / max(float(calls or 0), 1))
        elif kind in ("steps", "accumulated", "count", "value", "gradient"):
            known = {"steps": arrays[names[steps]], "accumulated": calls}
            new[names[slot]] = np.asarray(known.get(kind, np.zeros_like(slot.host)))
    return new


def _taken(arrays: dict[str, Array], base: str) -> Array | None:
    """The first that is left of `base`, `base_1` and so on."""
    found = [name for name in arrays if re.fullmatch(rf"{re.escape(base)}(_\d+)?", name)]
    return arrays.pop(min(found, key=lambda name: (len(name), name))) if found else None
