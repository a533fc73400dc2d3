"""The size of a whole gradient."""

from collections.abc import Iterable

from graphc import ops
from graphc.graph.dtypes import FLOAT64
from graphc.graph.tensor import Tensor


def global_norm(gradients: Iterable[Tensor]) -> Tensor:
    """The float64 norm of all the tensors together. It is finite just if all their elements are."""
    parts = list(gradients)
    if any(part.dtype == FLOAT64 for part in parts):  # no wider type holds their squares
        return ops.norm(ops.stack([ops.norm(part.astype("float64")) for part in parts]))
    return ops.sqrt(sum((ops.sum(ops.square(part.astype("float64"))) for part in parts), ops.zeros((), "float64")))


def shrinkage(norm: Tensor, limit: float) -> Tensor:
    """min(1, limit / norm)."""
    return ops.where(norm > limit, limit / norm, 1)
