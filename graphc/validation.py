"""Checks on the numbers that configure layers, losses and optimizers."""

import math
from numbers import Integral, Real
from typing import Any

from graphc.errors import GraphcError


def _require(ok: bool, name: str, wanted: str, value: Any) -> None:
    if not ok:
        raise GraphcError(f"`{name}` must be {wanted}, but got {value!r:.60}")


def require_count(least: int = 1, **values: Any) -> None:
    for name, value in values.items():
        _require(isinstance(value, Integral) and int(value) >= least, name, f"an integer of at least {least}", value)


def require_nonnegative(**values: Any) -> None:
    for name, value in values.items():
        ok = isinstance(value, Real) and 0 <= float(value) < math.inf
        _require(ok, name, "a finite number that is not negative", value)


def require_positive(**values: Any) -> None:
    for name, value in values.items():
        _require(isinstance(value, Real) and float(value) > 0, name, "a number above 0", value)


def require_fraction(**values: Any) -> None:
    for name, value in values.items():
        _require(isinstance(value, Real) and 0 <= float(value) <= 1, name, "between 0 and 1", value)


def require_decay(**values: Any) -> None:
    for name, value in values.items():
        _require(isinstance(value, Real) and 0 <= float(value) < 1, name, "at least 0 and below 1", value)


def require_flag(**values: Any) -> None:
    for name, value in values.items():
        _require(isinstance(value, bool), name, "True or False", value)
