"""Reading, writing and accumulating rows by index. The indices are int64 and have already been checked."""

from collections.abc import Sequence

import numpy as np

from graphc import ops
from graphc.graph import sizes, walk
from graphc.graph.dtypes import Array
from graphc.graph.primitive import Lowering, Onnx, Primitive, like_first, rebuild
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor
from graphc.primitives.leaves import IOTA
from graphc.primitives.reductions import identity
from graphc.primitives.views import BROADCAST, RESHAPE, TRANSPOSE, full, reshape

_LARGE_TABLE = 4096  # elements; a pass over fewer is quicker than finding the repeats among some indices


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
    if combine == "set":
        return _put(np.zeros((rows, *values.shape[indices.ndim :]), values.dtype), values, indices)
    wide = np.float64 if values.dtype.kind == "f" else values.dtype
    table = np.full((rows, *values.shape[indices.ndim :]), identity(combine, values.dtype), wide)
    getattr(np, combine).at(table, indices, values.astype(wide))
    return table


def _put(table: Array, values: Array, indices: Array) -> Array:
    rows, places = np.unique(indices.ravel()[::-1], return_index=True)  # NumPy does not say which repeat wins
    table = table.copy()
    table[rows] = values.reshape(indices.size, *table.shape[1:])[::-1][places]
    return table


def _scatter_gradient(g: Tensor, node: Tensor, _: int) -> Tensor:
    """A maximum or a minimum is shared among its ties."""
    values, indices = node.inputs
    if node.attrs["combine"] == "add":
        return TAKE(g, indices)
    chosen = values == TAKE(node, indices)
    ties = TAKE(scatter_add(chosen.astype(g.dtype), indices, node.shape[0]), indices)
    return ops.where(chosen | (ties == 0), TAKE(g, indices) / ties, 0)  # a NaN equals nothing, and stays


def _put_gradient(g: Tensor, node: Tensor, i: int) -> Tensor:
    _, values, indices = node.inputs
    if i == 0:
        return rebuild(node, g, full(values.shape, 0, g.dtype), indices)
    if indices.size == 1 or node.attrs.get("unique"):
        return TAKE(g, indices)
    wins = last_occurrence(indices.flatten(), node.shape[0]) == IOTA(size=indices.size)
    return ops.where(reshape(wins, indices.shape + (1,) * (node.ndim - 1)), TAKE(g, indices), 0)


def _put_batch(node: Tensor, table: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    batch, rows, *rest = table.shape
    return reshape(
        rebuild(node, reshape(table, (batch * rows, *rest)), values, _across_batch(indices, rows)), table.shape
    )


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
SCATTER = Primitive(
    "scatter",
    "other",
    lambda values, indices, rows, combine: ((rows, *values.shape[indices.ndim :]), values.dtype),
    _scatter,
    _scatter_gradient,
    _scatter_batch,
    doc="""scatter(values, indices) is a table of `rows` rows, each with the values that name it, combined.

    `combine` is "add", "maximum" or "minimum"; or "set", which leaves leftovers in the rows that no index names.""",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
PUT = Primitive(
    "put",
    "other",
    like_first,
    lambda table, values, indices, **_: _put(table, values, indices),
    _put_gradient,
    _put_batch,
    doc="""put(table, values, indices) is the table with those rows replaced, in place if the old one is not needed.

    The last of repeated indices wins, and `unique` says that there are none.""",
    lowering=Lowering.STRUCTURAL,
)
LAST_OCCURRENCE = Primitive(
    "last_occurrence",
    "other",
    like_first,
    expand=lambda indices, rows: TAKE(SCATTER(IOTA(size=indices.size), indices, rows=rows, combine="set"), indices),
    doc="For each of some indices (k,), the last position that has the same one. The table's other rows cost nothing.",
)
ONE_HOT = Primitive(
    "one_hot",
    "other",
    lambda labels, classes, dtype: ((*labels.shape, classes), dtype),
    batch=rebuild,
    expand=lambda labels, classes, dtype: (labels[..., None] == IOTA(size=classes)).astype(dtype),
    doc="A primitive until gradients have been taken, so that a product with it can be seen to be a lookup.",
)


def scatter_add(values: Tensor, indices: Tensor, rows: Dim) -> Tensor:
    return SCATTER(values, indices, rows=rows, combine="add")


def is_scatter_add(x: Tensor) -> bool:
    """Only these scatters are linear in their values."""
    return x.op is SCATTER and x.attrs["combine"] == "add"


def last_writer(indices: Tensor, rows: Dim) -> Tensor:
    """For each row, the last flat position in `indices` that names it; negative if none does."""
    return SCATTER(IOTA(size=indices.size), ops.reshape(indices, (indices.size,)), rows=rows, combine="maximum")


def last_occurrence(indices: Tensor, rows: Dim) -> Tensor:
    return LAST_OCCURRENCE(indices, rows=rows)


def few_rows(count: Dim, table: Shape) -> bool:
    """Whether touching `count` rows is likely to be quicker than a pass over the table."""
    size = sizes.product(table)
    is_large = not isinstance(size, int) or size >= _LARGE_TABLE
    return count == 1 or (is_large and 2 * sizes.typical(count) <= sizes.typical(table[0]))


def writes_behind(x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The table that `x` comes from by writes, reshapes and transposes; and those, in order."""
    path = []
    while x.op in (PUT, RESHAPE, TRANSPOSE):
        path.append(x)
        x = x.inputs[0]
    return x, path[::-1]


def without_puts(graph: Sequence[Tensor]) -> list[Tensor]:
    """The same graph in lookups and scatters, which cost the whole table, for tools that know only those."""

    def change(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is LAST_OCCURRENCE:
            return TAKE(last_writer(inputs[0], node.attrs["rows"]), inputs[0])
        if node.op is not PUT:
            return walk.with_inputs(node, inputs)
        table, values, indices = inputs
        if indices.size == 0:
            return table
        writer = last_writer(indices, table.shape[0])
        new = TAKE(reshape(values, (indices.size, *table.shape[1:])), ops.maximum(writer, 0))
        return ops.where(reshape(writer >= 0, table.shape[:1] + (1,) * (table.ndim - 1)), new, table)

    return walk.transform(graph, change)
