"""Layers: small classes that own params. Sequences are time-major, and features come last."""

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
