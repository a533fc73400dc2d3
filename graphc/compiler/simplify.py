"""Local rewrites that keep every value, dtype, NaN and inf."""

import bisect
import functools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from graphc.compiler import evaluate
from graphc.compiler.rewrite import Rule, rule
from graphc.errors import GraphcError
from graphc.graph import sizes
from graphc.graph.primitive import Primitive, rebuild
from graphc.graph.tensor import Tensor
from graphc.ops.operands import common_shape
from graphc.primitives import elementwise as ew
from graphc.primitives import leaves, views
from graphc.primitives.lookups import PUT, SCATTER, TAKE
from graphc.primitives.loops import AT, FINAL, TOTAL, Loop
from graphc.primitives.markers import BRANCH, CUSTOM, GATE, MARK, STOP_GRADIENT
from graphc.primitives.matmul import MATMUL
from graphc.primitives.reductions import COMBINE, SUM, identity
from graphc.primitives.tuples import RESULT
from graphc.primitives.views import BROADCAST, CONCAT, RESHAPE, RESIZE, SLICE, TRANSPOSE, literal_value


@rule()
def drop_empty(node: Tensor) -> Tensor | None:
    if 0 not in node.shape or node.op.kind == "leaf" or node.op is MARK or literal_value(node) is not None:
        return None
    return views.full(node.shape, 0, node.dtype)


@rule(FINAL, TOTAL)
def skip_empty_loop(node: Tensor) -> Tensor | None:
    loop = Loop.of(node.inputs[0])
    if loop.length != 0:
        return None
    return loop.initials[loop.position(node.inputs[1])] if node.op is FINAL else views.full(node.shape, 0, node.dtype)


@rule(TAKE)
def skip_empty_table(node: Tensor) -> Tensor | None:
    """No index can be right, so only their check is left."""
    table, indices = node.inputs
    if table.shape[0] != 0:
        return None
    spread = views.reshape(indices, indices.shape + (1,) * (table.ndim - 1))
    return views.broadcast(ew.cast(spread, node.dtype), node.shape)


@rule(CONCAT, MATMUL, PUT, SCATTER, *COMBINE)
def skip_empty_operand(node: Tensor) -> Tensor | None:
    if all(0 not in x.shape for x in node.inputs):
        return None
    if node.op is PUT:
        return node.inputs[0]
    if node.op is CONCAT:
        return views.concat(node.inputs, node.attrs["axis"])
    combine = COMBINE.get(node.op, node.attrs.get("combine", "add"))
    return views.full(node.shape, identity(combine, node.dtype), node.dtype)


@rule(RESIZE, RESHAPE, BROADCAST, SUM)
def drop_idle_view(node: Tensor) -> Tensor | None:
    return node.inputs[0] if node.inputs[0].shape == node.shape else None


@rule(leaves.SIZE)
def fold_size(node: Tensor) -> Tensor | None:
    return leaves.size_value(node.attrs["size"]) if isinstance(node.attrs["size"], int) else None


@rule()
def fold_constants(node: Tensor) -> Tensor | None:
    if node.op.kind != "elementwise" or any(x.op not in (leaves.LITERAL, leaves.CONSTANT) for x in node.inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            arrays = [evaluate.apply(x, [], {}) for x in node.inputs]
            return leaves.from_array(evaluate.apply(node, arrays, {}))
    except GraphcError:
        return None  # a check that fails: the call reports it


@rule()
def compute_before_broadcast(node: Tensor) -> Tensor | None:
    if node.op.kind != "elementwise" or any(x.op is not BROADCAST for x in node.inputs):
        return None
    small = [x.inputs[0] for x in node.inputs]
    shape = common_shape([x.shape for x in small])
    if shape == node.shape:
        return None
    return views.broadcast(rebuild(node, *(views.broadcast(x, shape) for x in small)), node.shape)


@rule(ew.MULTIPLY, ew.DIVIDE, ew.ADD, ew.SUBTRACT, ew.AND, ew.OR)
def drop_neutral_operand(node: Tensor) -> Tensor | None:
    a, b = node.inputs
    if node.op in (ew.AND, ew.OR) and node.dtype.kind != "b":
        return None
    neutral = node.op in (ew.MULTIPLY, ew.DIVIDE, ew.AND)
    for kept, other in [(a, b)] if node.op in (ew.DIVIDE, ew.SUBTRACT) else [(a, b), (b, a)]:
        if literal_value(other) == neutral and not _changes_a_zero(node, literal_value(other)):
            return kept
    return None


def _changes_a_zero(node: Tensor, zero: float) -> bool:
    """-0.0 + 0.0 is 0.0, and dividing by it tells."""
    if node.dtype.kind != "f" or node.op not in (ew.ADD, ew.SUBTRACT):
        return False
    return (math.copysign(1, zero) > 0) == (node.op is ew.ADD)


@rule(ew.NEGATIVE)
def drop_double_negative(node: Tensor) -> Tensor | None:
    return node.inputs[0].inputs[0] if node.inputs[0].op is ew.NEGATIVE else None


@rule(ew.WHERE)
def choose_known_branch(node: Tensor) -> Tensor | None:
    condition, yes, no = node.inputs
    known = literal_value(condition)
    if known is None:
        return yes if yes is no else None
    return yes if known else no


@rule(ew.CAST)
def drop_idle_cast(node: Tensor) -> Tensor | None:
    return node.inputs[0] if node.inputs[0].dtype == node.dtype else None


@rule(RESHAPE, RESIZE, TRANSPOSE, SLICE, AT)
def fold_view_of_literal(node: Tensor) -> Tensor | None:
    value = literal_value(node.inputs[0])
    return None if value is None else views.full(node.shape, value, node.dtype)


@rule(RESHAPE, BROADCAST, TRANSPOSE, SLICE)
def merge_views(node: Tensor) -> Tensor | None:
    (inner,) = node.inputs
    if inner.op is not node.op:
        return None
    (x,) = inner.inputs
    if node.op is TRANSPOSE:
        return views.transpose(x, [inner.attrs["axes"][axis] for axis in node.attrs["axes"]])
    if node.op is not SLICE:
        return rebuild(node, x)
    first, second = inner.attrs, node.attrs
    if first["axis"] != second["axis"]:
        return None
    start = first["start"] + second["start"] * first["step"]
    return views.narrow(x, first["axis"], start, second["size"], first["step"] * second["step"])


@rule(TRANSPOSE)
def transpose_of_units_is_reshape(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    order = [axis for axis in node.attrs["axes"] if x.shape[axis] != 1]
    return views.reshape(x, node.shape) if order == sorted(order) else None


@rule(SLICE)
def slice_one_part(node: Tensor) -> Tensor | None:
    """A slice that lies within one part of a concatenation reads that part."""
    (whole,) = node.inputs
    axis, start, step, size = (node.attrs[key] for key in ("axis", "start", "step", "size"))
    if whole.op is not CONCAT or whole.attrs["axis"] != axis or step != 1:
        return None
    starts = whole.attrs["starts"]
    i = bisect.bisect(starts, False, key=lambda place: not sizes.is_nonnegative(start - place)) - 1
    part, offset = whole.inputs[i], start - starts[i]
    within = sizes.is_nonnegative(offset) and sizes.is_nonnegative(part.shape[axis] - offset - size)
    return views.narrow(part, axis, offset, size) if within else None


@rule(MARK, STOP_GRADIENT, GATE, BRANCH, CUSTOM)
def drop_marker(node: Tensor) -> Tensor:
    return node.inputs[0]


def expansion(keep: Collection[Primitive]) -> Rule:
    """The rule that spells out composite ops in other primitives, apart from those in `keep`."""

    def expanded(node: Tensor) -> Any:
        return None if node.op.expand is None or node.op in keep else node.op.expand(*node.inputs, **node.attrs)

    expanded_once = functools.cache(expanded)

    @rule()
    def expand_composite(node: Tensor) -> Tensor | None:
        if node.op is RESULT:
            results = expanded_once(node.inputs[0])
            return None if results is None else results[node.attrs["position"]]
        return None if node.op.kind == "tuple" else expanded(node)

    return expand_composite


# Backends rely on these, so they apply even with optimize=False.
REQUIRED: tuple[Rule, ...] = (
    drop_empty,
    skip_empty_loop,
    skip_empty_table,
    skip_empty_operand,
    drop_idle_view,
    fold_size,
)
RULES: tuple[Rule, ...] = (
    fold_constants,
    compute_before_broadcast,
    drop_neutral_operand,
    drop_double_negative,
    choose_known_branch,
    drop_idle_cast,
    fold_view_of_literal,
    merge_views,
    transpose_of_units_is_reshape,
    slice_one_part,
)
