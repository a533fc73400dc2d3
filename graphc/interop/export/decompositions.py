"""Rewriting a graph in the ops that ONNX has: the records' decompositions, and workarounds for ONNX Runtime."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from graphc import ops
from graphc.compiler import simplify
from graphc.compiler.rewrite import rewrite, rule
from graphc.graph import sizes, walk
from graphc.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from graphc.graph.primitive import Onnx, Primitive, rebuild
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.primitives import elementwise as ew
from graphc.primitives import reductions, views
from graphc.primitives.lookups import SCATTER, TAKE
from graphc.primitives.onnx_forms import logical_not, onnx_op
from graphc.program.emit import widens

_LONGEST_NARROW_SUM = 2048


def _at_least_one(rows: Dim) -> Dim:
    """An index whose row goes unused may be 0 even if its table turns out to be empty."""
    return rows + sizes.clamp(1 - rows)


def _take(node: Tensor, table: Tensor, indices: Tensor) -> Tensor:
    return TAKE(views.pad(table, 0, 0, _at_least_one(table.shape[0])), indices)


def _scatter(node: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    wide = widens(node.dtype, node.attrs["combine"], indices.size, node.shape[0]) != 0  # or it may be, in some call
    table = rebuild(node, ew.cast(values, FLOAT64) if wide else values, indices, rows=_at_least_one(node.shape[0]))
    return ew.cast(views.narrow(table, 0, 0, node.shape[0]), node.dtype)


def _sum(node: Tensor, x: Tensor) -> Tensor:
    """ONNX Runtime may add floats in their own type, and float32 stops counting at 2**24."""
    if x.dtype.kind == "i" and not (x.op is ew.CAST and x.inputs[0].dtype == BOOL):
        return _integer_sum(node, ew.cast(x, INT64))
    count = sizes.product(x.shape[axis] for axis in node.attrs["axes"])
    narrow = x.dtype != FLOAT32 or (isinstance(count, int) and count <= _LONGEST_NARROW_SUM)
    return ew.cast(rebuild(node, x if narrow else ew.cast(x, FLOAT64)), node.dtype)


def _integer_sum(node: Tensor, x: Tensor) -> Tensor:
    """ONNX Runtime adds integers in float64, which is exact for parts of 22 bits."""
    totals = []
    for shift in (0, 22, 44):
        part = x & (2**22 - 1)
        totals.append(rebuild(node, part) * 2**shift)
        x = onnx_op("Div", x - part, ops.full_like(x, 2**22))
    return ew.cast(totals[0] + totals[1] + totals[2], node.dtype)


def _anywhere(found: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reductions.MAX(ew.cast(found, INT32), axes=axes) > 0


def _extreme(node: Tensor, x: Tensor) -> Tensor:
    """ONNX leaves open whether a NaN is passed on."""
    result = node.op(x, **node.attrs)
    if x.dtype.kind != "f":
        return result
    return ops.where(_anywhere(logical_not(x == x), node.attrs["axes"]), math.nan, result)


def _softmax(node: Tensor, x: Tensor) -> Tensor:
    """ONNX gives NaN for a row that is all -inf."""
    op, masked = ("Softmax", 0) if node.op is reductions.SOFTMAX else ("LogSoftmax", -math.inf)
    return ops.where(_anywhere(logical_not(x == -math.inf), (x.ndim - 1,)), onnx_op(op, x, axis=-1), masked)


_WORKAROUNDS: dict[Primitive, Callable[..., Tensor]] = {
    TAKE: _take,
    SCATTER: _scatter,
    reductions.SUM: _sum,
    reductions.MAX: _extreme,
    reductions.MIN: _extreme,
    reductions.SOFTMAX: _softmax,
    reductions.LOG_SOFTMAX: _softmax,
}


def _decomposition(op: Primitive) -> Callable[..., Tensor] | None:
    return op.export.decomposition if isinstance(op.export, Onnx) else None


@rule()
def decompose_again(node: Tensor) -> Tensor | None:
    """One decomposition may use an op that needs another."""
    decomposition = _decomposition(node.op)
    return decomposition(node, *node.inputs) if decomposition and node.op.export == Onnx(None, decomposition) else None


def decomposed(graph: Sequence[Tensor]) -> list[Tensor]:
    def change(node: Tensor, inputs: list[Tensor]) -> Tensor:
        decomposition = _WORKAROUNDS.get(node.op) or _decomposition(node.op)
        return decomposition(node, *inputs) if decomposition else walk.with_inputs(node, inputs)

    rules = (*simplify.REQUIRED, simplify.expansion(()), decompose_again)
    return rewrite(walk.transform(graph, change), rules, Counter())
