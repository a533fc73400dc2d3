"""The size of a whole gradient."""

from collections.abc import Iterable

import graphc as gx
from graphc.graph.tensor import Tensor


def global_norm(gradients: Iterable[Tensor]) -> Tensor:
    """The float64 norm of all the tensors together. It is finite just if all their elements are."""
    parts = list(gradients)
    if any(part.dtype == gx.float64 for part in parts):  # no wider type holds their squares
        return gx.norm(gx.stack([gx.norm(part.astype("float64")) for part in parts]))
    return gx.sqrt(sum((gx.sum(gx.square(part.astype("float64"))) for part in parts), gx.zeros((), "float64")))


def shrinkage(norm: Tensor, limit: float) -> Tensor:
    """min(1, limit / norm)."""
    return gx.where(norm > limit, limit / norm, 1)
