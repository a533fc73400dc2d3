"""Attention."""

from typing import Any

import numpy as np

import graphc as gx
from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.graph.tensor import Tensor
from graphc.nn import init
from graphc.nn.basic import Dropout, Linear, call
from graphc.nn.layer import Layer
from graphc.nn.recurrent import sequence_mask
from graphc.ops.operands import floating
from graphc.settings import require_count


def attention_weights(query: Any, key: Any, mask: Any = None, causal: bool = False) -> Tensor:
    """softmax(query @ keyᵀ / sqrt(width)), of shape (..., queries, keys). A query that may see nothing gets zeros."""
    query = floating(query)
    scores = (query * gx.rsqrt(gx.asarray(query.shape[-1], query.dtype))) @ gx.matrix_transpose(key)
    if mask is not None:
        if gx.asarray(mask).dtype.kind == "f":  # an additive mask of 0 and -inf would be read the wrong way round
            raise DTypeError("an attention mask is boolean, and true where a query may look")
        scores = gx.where(mask, scores, -gx.inf)
    if causal:
        scores = gx.where(gx.tril(gx.ones(scores.shape[-2:], "bool")), scores, -gx.inf)
    return gx.softmax(scores)


def attention(query: Any, key: Any, value: Any, mask: Any = None, causal: bool = False) -> Tensor:
    """Scaled dot-product attention on tensors of shape (..., length, width).

    `mask` broadcasts to (..., queries, keys), and is true where a query may look. With `causal`, query i
    sees keys 0 to i.
    """
    return gx.matmul(attention_weights(query, key, mask, causal), value)


class MultiheadAttention(Layer):
    """Attention from a sequence (time, batch, width) to itself, or to a `memory` of the same layout."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        require_count(width=width, heads=heads)
        if width % heads:
            raise GraphcError(f"a width of {width} cannot be divided among {heads} heads")
        self.heads = heads
        self.dropout = Dropout(dropout) if dropout else None
        self.query, self.key, self.value, self.output = layers = [Linear(width, width) for _ in range(4)]
        for layer, weight in zip(layers, np.split(init.xavier_uniform((width, 3 * width)), 3, axis=1)):
            layer.weight.value = weight
        for layer in layers:
            layer.variables["bias"].value = np.zeros(width)

    def __call__(
        self,
        x: Any,
        memory: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        causal: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        """`lengths` hides the padding of what is looked at. `mask` broadcasts to (batch, heads, queries, keys)."""
        memory = gx.asarray(x if memory is None else memory)
        query, key, value = self._split(self.query(x)), self._split(self.key(memory)), self._split(self.value(memory))
        if lengths is not None:
            present = sequence_mask(lengths, memory.shape[0]).T[:, None, None, :]
            mask = present if mask is None else present & mask
        weights = attention_weights(query, key, mask, causal)
        if self.dropout is not None:
            weights = call(self.dropout, weights, training=training)
        mixed = gx.moveaxis(weights @ value, 2, 0)
        return self.output(mixed.reshape(*mixed.shape[:2], self.output.weight.shape[0]))

    def _split(self, x: Tensor) -> Tensor:
        """(time, batch, width) as (batch, heads, time, width / heads)."""
        if x.ndim != 3:
            raise ShapeError(f"MultiheadAttention needs the shape (time, batch, width), but got {x.shape}")
        return gx.moveaxis(x.reshape(*x.shape[:2], self.heads, x.shape[2] // self.heads), 0, 2)


def sinusoidal_positions(time: Any, width: int) -> Tensor:
    """The Transformer's position code, of shape (time, 1, width): sines in even features, cosines in odd ones."""
    require_count(width=width)
    features = np.arange(width)
    angles = gx.arange(time, dtype="float32")[:, None, None] * 10000.0 ** (-(features - features % 2) / width)
    return gx.where(features % 2, gx.cos(angles), gx.sin(angles))
