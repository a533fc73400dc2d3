"""Deciding which values are stored, and which are computed afresh by the kernel that uses them."""

import math
from collections import defaultdict
from collections.abc import Sequence

from graphc.graph import sizes, walk
from graphc.graph.tensor import Tensor
from graphc.primitives.elementwise import CHECK
from graphc.primitives.lookups import TAKE
from graphc.primitives.loops import AT, level
from graphc.primitives.matmul import MATMUL
from graphc.primitives.views import BROADCAST, CONCAT, SLICE
from graphc.program import tuning
from graphc.program.expressions import Expr

_QUICK_OPS = frozenset(
    ["add", "subtract", "multiply", "negative", "relu", "cast", "where", "less", "less_equal", "equal", "not_equal"]
)


def is_index_map(node: Tensor) -> bool:
    return node.op is AT or (node.op.kind == "view" and node.op is not CONCAT)


def count_reads(outputs: Sequence[Tensor]) -> dict[Tensor, float]:
    """The nodes whose elements are used more than once, and how often: inf for those that must be in memory."""
    reads: dict[Tensor, float] = defaultdict(float)
    for output in outputs:
        reads[output] += 1
    for node in reversed(walk.nodes(outputs)):
        if node.op is CHECK:  # every element is checked, whichever of them are used
            reads[node] = math.inf
        for i, x in _distinct_inputs(node):
            reads[x] += _reads_by(node, i, reads[node])
    return {node: count for node, count in reads.items() if count > 1.001}


def is_cheap(expr: Expr) -> bool:
    """Whether computing a value again, such as `x - mean`, beats storing it and reading it back."""
    parts = walk.postorder([expr], lambda part: part.args)
    loads = [part.known_view for part in parts if part.name == "load"]
    large = [view for view in loads if all(stride != 0 or size == 1 for size, stride in zip(view.shape, view.strides))]
    work = [part for part in parts if part.args]
    in_order = all(view.strides[-1:] == (1,) for view in large)
    quick = len(work) <= tuning.MAX_RECOMPUTED_OPS and all(part.name in _QUICK_OPS for part in work)
    return len(large) <= 1 and in_order and quick


def _distinct_inputs(node: Tensor) -> list[tuple[int, Tensor]]:
    if node.op.kind == "elementwise":
        return [(0, x) for x in dict.fromkeys(node.inputs)]
    return list(enumerate(node.inputs))


def _reads_by(node: Tensor, i: int, own_reads: float) -> float:
    x = node.inputs[i]
    if node.op is MATMUL or (node.op is TAKE and i == 0):
        return math.inf
    if node.op is AT:
        around = max((scope for scope in _scopes(node) if scope != level(node.inputs[1])), default=0)
        return own_reads if around <= level(x) else math.inf
    if x.free != node.free and level(x) < level(node):
        return math.inf  # once in every step
    if node.op is BROADCAST:
        return own_reads if node.size == x.size else math.inf
    if node.op is SLICE:
        return own_reads * max(sizes.typical(node.size), 1) / max(sizes.typical(x.size), 1)
    if node.op is TAKE and node.size != x.size:
        return math.inf
    return own_reads if is_index_map(node) else 1


def _scopes(node: Tensor) -> set[int]:
    return {argument.attrs["scope"] for argument in node.free}
