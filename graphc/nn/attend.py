"""Attention."""

import functools
import math
import operator
from typing import Any

import numpy as np

from graphc import ops
from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.graph.layers.layer import Layer
from graphc.graph.tensor import Tensor
from graphc.nn import init
from graphc.nn.basic import Dropout, Linear, call
from graphc.nn.padding import valid_steps, zeroed
from graphc.ops.operands import floating, promote, require
from graphc.primitives.reductions import MIN
from graphc.validation import require_count


def attention_weights(query: Any, key: Any, mask: Any = None, causal: bool = False) -> Tensor:
    """softmax(query @ keyᵀ / sqrt(width)), of shape (..., queries, keys). A query that may see nothing gets zeros."""
    (query, key), nans = _quarantined(promote(floating(query), key), mask, causal)
    return _marked(_weights(query, key, mask, causal), nans)


def attention(query: Any, key: Any, value: Any, mask: Any = None, causal: bool = False) -> Tensor:
    """Scaled dot-product attention on tensors of shape (..., length, width).

    `mask` broadcasts to (..., queries, keys), and is true where a query may look. With `causal`, the queries belong
    to the last of the keys, and each sees those up to its own.
    """
    query, key, value = promote(floating(query), key, value)
    if value.ndim == 1:  # one number for each key
        return attention(query, key, value[:, None], mask, causal)[..., 0]
    (query, key, value), nans = _quarantined([query, key, value], mask, causal)
    return _marked(_weights(query, key, mask, causal) @ value, nans)


def _weights(query: Tensor, key: Tensor, mask: Any, causal: bool) -> Tensor:
    scores = (query * ops.rsqrt(ops.asarray(query.shape[-1], query.dtype))) @ ops.matrix_transpose(key)
    visible = _visible(query, key, mask, causal)
    return ops.softmax(scores if visible is None else ops.where(visible, scores, -math.inf))


def _visible(query: Tensor, key: Tensor, mask: Any, causal: bool) -> Tensor | None:
    """Where a query may look, in a shape that broadcasts to (..., queries, keys); None for everywhere."""
    visible = None if mask is None else _as_mask(mask)
    if not causal:
        return visible
    earlier = ops.arange(key.shape[-2]) <= _places(query, key)
    return earlier if visible is None else visible & earlier


def _as_mask(mask: Any) -> Tensor:
    flags = ops.asarray(mask)
    if flags.dtype.kind == "f":  # an additive mask of 0 and -inf would be read the wrong way round
        raise DTypeError("an attention mask is boolean, and true where a query may look")
    return flags.astype("bool").reshape(flags.shape or (1,))


def _places(query: Tensor, key: Tensor) -> Tensor:
    """The index of each query's own key, of shape (queries, 1)."""
    if min(query.ndim, key.ndim) < 2:
        raise ShapeError(f"causal attention needs (..., length, width), but got {query.shape} and {key.shape}")
    queries, keys = query.shape[-2], key.shape[-2]
    problem = f"causal attention needs a key for each query, but got {queries} queries and {keys} keys"
    return require(ops.arange(queries)[:, None] + (keys - queries), keys, queries, problem, equal=False)


def _quarantined(inputs: list[Tensor], mask: Any, causal: bool) -> tuple[list[Tensor], Tensor | None]:
    """Queries, keys and values with zeros for NaN and inf; and NaN for each query that meets any of those, else 0.

    A product would otherwise carry NaN through a weight of 0, both forwards and backwards.
    """
    if mask is None and not causal:
        return inputs, None
    # NaN in a row that is not finite. It is made from the data, so that `find_nan` can follow it to its source.
    of_queries, *others = (ops.sum(ops.stop_gradient(x) * 0, -1) for x in inputs)
    (query, key), of_keys = inputs[:2], functools.reduce(operator.add, others)
    of_queries, of_keys = of_queries[..., None], of_keys[..., None, :] if query.ndim > 1 else of_keys
    if mask is None:  # linear in the length, where the general form is quadratic
        places = ops.where(ops.isnan(of_keys), ops.arange(key.shape[-2]), key.shape[-2])
        first_bad = MIN(places, axes=(places.ndim - 1,))  # unlike gx.min, it allows no keys
        nans = of_queries + ops.where(first_bad <= _places(query, key), ops.sum(of_keys, -1, keepdims=True), 0)
    else:
        visible = ops.asarray(_visible(query, key, mask, causal))
        seen = ops.sum(ops.where(visible, of_keys, 0), -1, keepdims=True)
        nans = ops.where(ops.any(visible, -1, keepdims=True), of_queries, 0) + seen
    return [ops.where(ops.isfinite(x), x, 0) for x in inputs], nans


def _marked(y: Tensor, nans: Tensor | None) -> Tensor:
    """Mark the bad rows with NaN by adding it: `where` would keep a loss's NaN out of the gradient."""
    return y if nans is None else y + nans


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
        """`lengths` hides the padding of what is looked at. `mask` broadcasts to (batch, heads, queries, keys).

        In self-attention, padded steps output zeros.
        """
        is_self = memory is None or memory is x
        x, memory = (self._sequences(each) for each in (x, x if memory is None else memory))
        if (valid := valid_steps(memory, lengths, "MultiheadAttention")) is not None:
            present = valid.T[:, None, None, :]
            mask = present if mask is None else present & _as_mask(mask)
            x, memory = zeroed(valid if is_self else None, x), zeroed(valid, memory)
        inputs, nans = _quarantined([ops.moveaxis(each[:, :, None], 0, 2) for each in (x, memory)], mask, causal)
        x, memory = (ops.moveaxis(each[:, 0], 1, 0) for each in inputs)
        query, key, value = self._split(self.query(x)), self._split(self.key(memory)), self._split(self.value(memory))
        weights = _weights(query, key, mask, causal)
        if self.dropout is not None:
            weights = call(self.dropout, weights, training=training)
        mixed = ops.moveaxis(weights @ value, 2, 0)
        y = self.output(mixed.reshape(*mixed.shape[:2], self.output.weight.shape[0]))
        return zeroed(valid if is_self else None, _marked(y, None if nans is None else ops.sum(nans, 1).swapaxes(0, 1)))

    def _sequences(self, x: Any) -> Tensor:
        sequences = promote(x, self.query.weight)[0]
        if sequences.ndim != 3:
            raise ShapeError(f"MultiheadAttention needs the shape (time, batch, width), but got {sequences.shape}")
        return sequences

    def _split(self, x: Tensor) -> Tensor:
        """(time, batch, width) as (batch, heads, time, width / heads)."""
        return ops.moveaxis(x.reshape(*x.shape[:2], self.heads, x.shape[2] // self.heads), 0, 2)


def sinusoidal_positions(time: Any, width: int) -> Tensor:
    """The Transformer's position code, of shape (time, 1, width): sines in even features, cosines in odd ones."""
    require_count(width=width)
    features = np.arange(width)
    angles = ops.arange(time, dtype="float32")[:, None, None] * 10000.0 ** (-(features - features % 2) / width)
    return ops.where(features % 2, ops.cos(angles), ops.sin(angles))
