"""The size of a whole gradient."""

from collections.abc import Iterable

from graphc import ops
from graphc.graph.dtypes import FLOAT64
from graphc.graph.tensor import Tensor
from graphc.primitives.markers import ROWWISE


def global_norm(gradients: Iterable[Tensor], sparse: Iterable[Tensor] = ()) -> Tensor:
    """The float64 norm of all the tensors together. It is finite just if all their elements are.

    Those that are also in `sparse` may be mostly rows of zeros, which then cost nothing.
    """
    parts, tables = list(gradients), set(sparse)
    is_wide = any(part.dtype == FLOAT64 for part in parts)  # then no wider type holds their squares

    def size(part: Tensor) -> Tensor:
        value = ops.norm(part.astype("float64")) if is_wide else ops.sum(ops.square(part.astype("float64")))
        return ROWWISE(value, part) if part in tables else value

    if is_wide:
        return ops.norm(ops.stack(list(map(size, parts))))
    return ops.sqrt(sum(map(size, parts), ops.zeros((), "float64")))


def shrinkage(norm: Tensor, limit: float) -> Tensor:
    """min(1, limit / norm)."""
    return ops.where(norm > limit, limit / norm, 1)
