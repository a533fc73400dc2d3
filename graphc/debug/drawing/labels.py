"""How pictures and formulas alike say things the way that the user wrote them."""

from collections.abc import Sequence
from typing import Any

from graphc.errors import GraphcError
from graphc.graph import tree
from graphc.graph.primitive import require_in_scope
from graphc.graph.tensor import Tensor
from graphc.primitives.elementwise import ADD, CAST, CHECK, LESS, WHERE
from graphc.primitives.views import literal_value


def tensors_in(outputs: Any, wanted: str) -> list[Tensor]:
    found = tree.leaves(outputs)
    if not found or not all(isinstance(y, Tensor) for y in found):
        raise GraphcError(f"expected {wanted}, but got {outputs!r:.60}")
    for y in found:
        require_in_scope(y)
    return found


def shown_with(node: Tensor, inputs: Sequence[Tensor], **attrs: Any) -> Tensor:
    """A copy to look at, and not to compute: it keeps its shape and type whatever its inputs are."""
    if not inputs:
        return node
    return Tensor(node.op, tuple(inputs), node.attrs | attrs, node.shape, node.dtype, node.free, node.source)


def index_behind(node: Tensor, inputs: Sequence[Tensor]) -> Tensor | None:
    """If `node` only widens an index, checks it, or counts it from the end: that index among its new `inputs`."""
    if node.op is CHECK or (node.op is CAST and node.dtype.kind == node.inputs[0].dtype.kind == "i"):
        return inputs[0]
    if node.op is not WHERE:
        return None
    negative, wrapped, index = node.inputs
    wraps = negative.op is LESS and wrapped.op is ADD and negative.inputs[0] is wrapped.inputs[0] is index
    return inputs[2] if wraps and index.op is CHECK else None


def number(node: Tensor) -> str | None:
    """The number that fills `node`, if one does."""
    value = literal_value(node)
    return None if value is None else f"{value:.7g}" if isinstance(value, float) else str(value)
