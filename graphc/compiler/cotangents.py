"""Cotangents in flight: how they pass one node, and how they add up.

A cotangent from a branch of `where` keeps the condition as a mask. The mask travels with it through
elementwise ops and views, so that the branch that was not taken adds 0 even if its derivative is NaN.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from graphc import ops
from graphc.graph.dtypes import BOOL
from graphc.graph.tensor import Tensor
from graphc.primitives import views
from graphc.primitives.elementwise import ADD, WHERE, cast
from graphc.primitives.markers import MARK

_MAX_PIECES = 64


@dataclass(frozen=True, eq=False)
class Cotangent:
    value: Tensor
    mask: Tensor | None = None  # outside it the cotangent is zero, whatever `value` holds
    applied: bool = False  # `value` is already zero there

    def settled(self) -> Tensor:
        return self.value if self.mask is None or self.applied else ops.where(self.mask, self.value, 0)


def pull_through(node: Tensor, i: int, cotangent: Cotangent) -> Cotangent | None:
    """The part of the cotangent of input `i` that comes through `node`."""
    gradient, mask = node.op.gradient, cotangent.mask
    assert gradient is not None, f"{node.op} has no gradient"
    if node.op is WHERE:
        taken = node.inputs[0] if i == 1 else ~node.inputs[0]
        return Cotangent(cotangent.value, taken if mask is None else mask & taken)
    if node.op.kind == "elementwise" or node.op is MARK:
        value = gradient(cotangent.value, node, i)
        return None if value is None else Cotangent(value, mask, cotangent.applied and value is cotangent.value)
    value = gradient(cotangent.settled(), node, i)
    if value is None:
        return None
    if mask is None or node.op.kind != "view":
        return Cotangent(value)
    moved = gradient(mask, node, i)
    assert moved is not None
    return Cotangent(value, cast(moved, BOOL), applied=True)


def summed(parts: Sequence[Cotangent]) -> Cotangent:
    if len(parts) == 1:
        return parts[0]
    masks = [part.mask for part in parts if part.mask is not None]
    mask = functools.reduce(operator.or_, dict.fromkeys(masks)) if len(masks) == len(parts) else None
    return Cotangent(_add_all([part.settled() for part in parts]), mask, applied=True)


def _add_all(values: Sequence[Tensor]) -> Tensor:
    """The sum. The gradients of slices are padded with zeros: those are laid side by side, not added."""
    padded: dict[int, list[Tensor]] = defaultdict(list)
    plain: list[Tensor] = []
    for value in values:
        (padded[value.attrs["axis"]] if _is_padded(value) else plain).append(value)
    overlaid = [_overlay(group, axis) if len(group) > 1 else group[0] for axis, group in padded.items()]
    return functools.reduce(ADD, plain + overlaid)


def _is_padded(value: Tensor) -> bool:
    if value.op is not views.CONCAT:
        return False
    literal_sizes = all(isinstance(part.shape[value.attrs["axis"]], int) for part in value.inputs)
    return literal_sizes and any(views.literal_value(part) == 0 for part in value.inputs)


def _overlay(values: Sequence[Tensor], axis: int) -> Tensor:
    """The sum of concatenations along one axis, taken piece by piece."""
    parts = [pair for value in values for pair in zip(value.attrs["starts"], value.inputs)]
    placed = [(start, start + part.shape[axis], part) for start, part in parts if views.literal_value(part) != 0]
    cuts = sorted({0, values[0].shape[axis], *(cut for start, stop, _ in placed for cut in (start, stop))})
    position = {cut: i for i, cut in enumerate(cuts)}
    spans = [range(position[start], position[stop]) for start, stop, _ in placed]
    if sum(map(len, spans)) > max(2 * len(placed), _MAX_PIECES):  # cutting would multiply so many overlaps
        return functools.reduce(ADD, values)
    layers: list[list[Tensor]] = [[] for _ in cuts[1:]]
    for (start, _, part), span in zip(placed, spans):
        for i in span:
            layers[i].append(views.narrow(part, axis, cuts[i] - start, cuts[i + 1] - cuts[i]))
    shape, dtype = values[0].shape, values[0].dtype
    pieces = [
        _add_all(layer) if layer else views.full(views.with_size(shape, axis, stop - start), 0, dtype)
        for layer, (start, stop) in zip(layers, itertools.pairwise(cuts))
    ]
    return views.concat(pieces, axis)
