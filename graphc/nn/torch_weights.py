"""Cells from the weights of PyTorch's recurrent modules. PyTorch itself is not needed."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.errors import GraphcError, ShapeError
from graphc.graph import dtypes
from graphc.graph.dtypes import Array
from graphc.nn.cells import GRUCell, LSTMCell, RNNCell
from graphc.nn.recurrent import Bidirectional, Stacked

_Cell = RNNCell | GRUCell | LSTMCell
_BY_GATES: dict[float, type[_Cell]] = {1: RNNCell, 3: GRUCell, 4: LSTMCell}


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> _Cell | Bidirectional | Stacked:
    """What computes the same as a torch.nn.LSTM, GRU or tanh RNN, or one of their cells, under `unroll`.

    `prefix` is the module's place in a larger model, such as "encoder.lstm.".
    """
    if not isinstance(state_dict, Mapping):
        raise GraphcError(f"expected a module's .state_dict(), but got {state_dict!r:.60}")
    prefix = prefix if not prefix or prefix.endswith(".") else prefix + "."
    left = {
        name.removeprefix(prefix): dtypes.as_numbers(value, repr(name))
        for name, value in state_dict.items()
        if name.startswith(prefix)
    }
    numbered = itertools.takewhile(lambda s: "weight_ih" + s in left, (f"_l{i}" for i in itertools.count()))
    suffixes = [""] if "weight_ih" in left else list(numbered)
    if not suffixes:
        places = sorted({name.partition("weight_ih")[0] for name in state_dict if "weight_ih" in name})
        hint = f"try the prefix {' or '.join(map(repr, places))}" if places else "it has no 'weight_ih'"
        raise GraphcError(f"the state dict holds no recurrent module under {prefix!r}: {hint}")
    if "weight_hr_l0" in left:
        raise GraphcError("an LSTM with `proj_size` has no counterpart among the cells")
    layers = [_layer(left, suffix) for suffix in suffixes]
    if left:
        raise GraphcError(f"these are not weights of a recurrent module: {', '.join(left)}")
    return layers[0] if len(layers) == 1 else Stacked(*layers)


def _layer(left: dict[str, Array], suffix: str) -> _Cell | Bidirectional:
    forward = _cell(left, suffix)
    return Bidirectional(forward, _cell(left, f"{suffix}_reverse")) if f"weight_ih{suffix}_reverse" in left else forward


def _cell(left: dict[str, Array], suffix: str) -> _Cell:
    """Takes the cell's weights out of `left`."""
    w, u = (left.pop(name + suffix, np.zeros(0)) for name in ("weight_ih", "weight_hh"))
    if not (w.ndim == u.ndim == 2 and u.size and len(u) / u.shape[1] in _BY_GATES):
        raise ShapeError(f"weight_ih{suffix} {w.shape} and weight_hh{suffix} {u.shape} are no RNN's, GRU's or LSTM's")
    cell = _BY_GATES[len(u) / u.shape[1]](w.shape[1], u.shape[1])
    input_bias, hidden_bias = (left.pop(name + suffix, np.zeros(len(u))) for name in ("bias_ih", "bias_hh"))
    if isinstance(cell, GRUCell):  # the reset gate scales this part, so it cannot join the other bias
        cell.b_candidate.value = hidden_bias[-cell.hidden :]
        hidden_bias = np.pad(hidden_bias[: -cell.hidden], (0, cell.hidden))
    cell.W.value, cell.U.value, cell.b.value = w.T, u.T, input_bias.astype(np.float64) + hidden_bias
    return cell
