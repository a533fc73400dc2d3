"""Learning rates that depend on the number of updates made so far. They are computed in the graph."""

import math
from collections.abc import Callable
from functools import partial

from graphc import ops
from graphc.errors import ShapeError
from graphc.graph.tensor import Tensor
from graphc.validation import require_count, require_nonnegative

# From the float64 count of earlier updates, which is 0 at the first, to the rate. Ours are partials, which pickle.
Schedule = Callable[[Tensor], Tensor]
Rate = float | Tensor | Schedule


def rate_at(lr: Rate, step: Tensor) -> Tensor:
    rate = ops.asarray(lr(step) if callable(lr) else lr, "float64")
    if rate.ndim:
        raise ShapeError(f"a learning rate must be a scalar, but got the shape {rate.shape}")
    return rate


def step_decay(lr: float, every: int, factor: float = 0.1) -> Schedule:
    """`lr`, multiplied by `factor` after each `every` updates."""
    require_nonnegative(lr=lr, factor=factor)
    require_count(every=every)
    return partial(_stepped, lr, every, factor)


def _stepped(lr: float, every: int, factor: float, step: Tensor) -> Tensor:
    return _exponential(lr, 1, factor, ops.floor(step / every))


def exponential_decay(lr: float, factor: float, every: int = 1) -> Schedule:
    """`lr`, falling smoothly by `factor` in each `every` updates."""
    require_nonnegative(lr=lr, factor=factor)
    require_count(every=every)
    return partial(_exponential, lr, every, factor)


def _exponential(lr: float, every: int, factor: float, step: Tensor) -> Tensor:
    return lr * factor ** (step / every)


def cosine_decay(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """Half a cosine from `lr` down to `final` in `steps` updates, and `final` from then on."""
    require_nonnegative(lr=lr, final=final)
    require_count(steps=steps)
    return partial(_cosine, lr, steps, final)


def _cosine(lr: float, steps: int, final: float, step: Tensor) -> Tensor:
    return final + (lr - final) * (1 + ops.cos(math.pi * ops.minimum(step / steps, 1))) / 2


def warm_up(lr: Rate, steps: int) -> Schedule:
    """A straight rise over `steps` updates. A schedule given as `lr` starts after them."""
    require_count(steps=steps)
    return partial(_warming, lr, steps)


def _warming(lr: Rate, steps: int, step: Tensor) -> Tensor:
    return ops.minimum((step + 1) / steps, 1) * rate_at(lr, ops.maximum(step - steps, 0))
