"""Layers: small classes that own params. Sequences are time-major, and features come last."""

from graphc.nn import init
from graphc.nn.basic import Dropout, Embedding, Linear, Residual, Sequential, dropout, flatten
from graphc.nn.cells import Cell, GatedLinearCell, GRUCell, LayerNormLSTMCell, LSTMCell, RNNCell
from graphc.nn.layer import Layer
from graphc.nn.normalisation import BatchNorm, LayerNorm, RMSNorm, Standardize
