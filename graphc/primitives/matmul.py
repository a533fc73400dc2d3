"""The matrix product: (..., m, k) by (..., k, n), with equal batch axes."""

import numpy as np

from graphc.graph import sizes
from graphc.graph.primitive import Lowering, Onnx, Primitive
from graphc.graph.tensor import Tensor
from graphc.primitives.views import BROADCAST, reshape


def _gradient(g: Tensor, node: Tensor, i: int) -> Tensor:
    a, b = node.inputs
    return MATMUL(g, b.mT) if i == 0 else MATMUL(a.mT, g)


def _batch(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    shared = b.op is BROADCAST and b.inputs[0].shape == b.shape[-2:]
    return by_matrix(a, b.inputs[0]) if shared else MATMUL(a, b)


MATMUL = Primitive(
    "matmul",
    "other",
    lambda a, b: ((*a.shape[:-1], b.shape[-1]), a.dtype),
    np.matmul,
    _gradient,
    _batch,
    doc="The product of each pair of matrices.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx("MatMul"),
)


def by_matrix(a: Tensor, matrix: Tensor) -> Tensor:
    """Every row of `a` times one matrix, as a single tall product."""
    rows = reshape(a, (sizes.product(a.shape[:-1]), a.shape[-1]))
    return reshape(MATMUL(rows, matrix), (*a.shape[:-1], matrix.shape[1]))
