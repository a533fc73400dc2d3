"""Layers: small classes that own params. Sequences are time-major, and features come last."""

from typing import Any, Protocol

from graphc.graph.layers.layer import Layer
from graphc.nn import init
from graphc.nn.activations import elu, gelu, glu, hardtanh, leaky_relu, mish, selu, silu
from graphc.nn.attend import MultiheadAttention, attention, attention_weights, sinusoidal_positions
from graphc.nn.basic import Dropout, Embedding, Linear, dropout, flatten
from graphc.nn.cells import Cell, GatedLinearCell, GRUCell, LayerNormLSTMCell, LSTMCell, RNNCell
from graphc.nn.convolution import (
    Conv1d,
    Conv2d,
    avg_pool1d,
    avg_pool2d,
    conv1d,
    conv2d,
    max_pool1d,
    max_pool2d,
    output_lengths,
)
from graphc.nn.decoding import beam_search
from graphc.nn.normalisation import BatchNorm, LayerNorm, RMSNorm
from graphc.nn.padding import sequence_mask
from graphc.nn.recurrent import Bidirectional, Stacked, unroll
from graphc.nn.sequential import Residual, Sequential
from graphc.nn.standardize import Standardize

__all__ = [
    "BatchNorm",
    "Bidirectional",
    "Cell",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GRUCell",
    "GatedLinearCell",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "LayerNormLSTMCell",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RNNCell",
    "Residual",
    "Sequential",
    "Stacked",
    "Standardize",
    "attention",
    "attention_weights",
    "avg_pool1d",
    "avg_pool2d",
    "beam_search",
    "conv1d",
    "conv2d",
    "dropout",
    "elu",
    "flatten",
    "from_torch",
    "gelu",
    "glu",
    "hardtanh",
    "init",
    "leaky_relu",
    "max_pool1d",
    "max_pool2d",
    "mish",
    "output_lengths",
    "selu",
    "sequence_mask",
    "silu",
    "sinusoidal_positions",
    "unroll",
]


class _FromTorch(Protocol):
    def __call__(
        self, module: Any, prefix: str = "", *, nonlinearity: str | None = None
    ) -> RNNCell | GRUCell | LSTMCell | Bidirectional | Stacked: ...


from_torch: _FromTorch  # `graphc` binds it to `interop.torch_weights.from_torch`, since imports only run downward
