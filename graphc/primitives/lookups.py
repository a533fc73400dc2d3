"""Reading and accumulating rows by index. The indices are int64 and have already been checked."""

import numpy as np

from graphc import ops
from graphc.graph.dtypes import Array
from graphc.graph.primitive import Lowering, Onnx, Primitive, rebuild
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.primitives.leaves import IOTA
from graphc.primitives.reductions import identity
from graphc.primitives.views import BROADCAST, reshape


def _across_batch(indices: Tensor, rows: Dim) -> Tensor:
    """Batched indices as indices into all the tables laid end to end."""
    batch = indices.shape[0]
    return indices + reshape(IOTA(size=batch), (batch,) + (1,) * (indices.ndim - 1)) * rows


def _take_batch(node: Tensor, table: Tensor, indices: Tensor) -> Tensor:
    if table.op is BROADCAST and table.inputs[0].shape == table.shape[1:]:
        return TAKE(table.inputs[0], indices)
    batch, rows, *rest = table.shape
    return TAKE(reshape(table, (batch * rows, *rest)), _across_batch(indices, rows))


def _scatter(values: Array, indices: Array, rows: int, combine: str) -> Array:
    wide = np.float64 if values.dtype.kind == "f" else values.dtype
    table = np.full((rows, *values.shape[indices.ndim :]), identity(combine, values.dtype), wide)
    getattr(np, combine).at(table, indices, values.astype(wide))
    return table


def _scatter_batch(node: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    batch, rows = indices.shape[0], node.shape[0]
    tables = rebuild(node, values, _across_batch(indices, rows), rows=batch * rows)
    return reshape(tables, (batch, *node.shape))


TAKE = Primitive(
    "take",
    "other",
    lambda table, indices: (indices.shape + table.shape[1:], table.dtype),
    lambda table, indices: table[indices],
    lambda g, node, _: scatter_add(g, node.inputs[1], node.inputs[0].shape[0]),
    _take_batch,
    doc="take(table, indices) is the table's row for each index.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx("Gather"),
)
# Only integers are combined by "maximum", so the gradient is that of "add".
SCATTER = Primitive(
    "scatter",
    "other",
    lambda values, indices, rows, combine: ((rows, *values.shape[indices.ndim :]), values.dtype),
    _scatter,
    lambda g, node, _: TAKE(g, node.inputs[1]),
    _scatter_batch,
)
# A primitive until gradients have been taken, so that a product with it can be seen to be a lookup.
ONE_HOT = Primitive(
    "one_hot",
    "other",
    lambda labels, classes, dtype: ((*labels.shape, classes), dtype),
    batch=rebuild,
    expand=lambda labels, classes, dtype: (labels[..., None] == IOTA(size=classes)).astype(dtype),
)


def scatter_add(values: Tensor, indices: Tensor, rows: Dim) -> Tensor:
    return SCATTER(values, indices, rows=rows, combine="add")


def last_writer(indices: Tensor, rows: Dim) -> Tensor:
    """For each row, the last flat position in `indices` that names it; negative if none does."""
    return SCATTER(IOTA(size=indices.size), ops.reshape(indices, (indices.size,)), rows=rows, combine="maximum")
