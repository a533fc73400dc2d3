"""Cells from PyTorch's recurrent modules. PyTorch itself is not needed."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphc import ops
from graphc.errors import GraphcError, ShapeError
from graphc.graph import dtypes
from graphc.graph.dtypes import FLOAT32, FLOAT64, Array
from graphc.nn.cells import GRUCell, LSTMCell, RNNCell
from graphc.nn.recurrent import Bidirectional, Stacked

_Cell = RNNCell | GRUCell | LSTMCell
_BY_GATES: dict[float, type[_Cell]] = {1: RNNCell, 3: GRUCell, 4: LSTMCell}
_WEIGHT = re.compile(r"(weight|bias)_(ih|hh|hr)(_l\d+)?(_reverse)?")


class _Source(NamedTuple):
    weights: dict[str, Array]  # those that no cell has taken yet
    nonlinearity: str | None
    frozen: frozenset[str] = frozenset()
    dropout: float = 0.0


def from_torch(module: Any, prefix: str = "", *, nonlinearity: str | None = None) -> _Cell | Bidirectional | Stacked:
    """What computes the same as a torch.nn.LSTM, GRU or RNN, or one of their cells, under `unroll`.

    module: the module itself, which also gives its nonlinearity, dropout and frozen weights; or a state dict.
    prefix: the module's place in a larger model, such as "encoder.lstm".
    nonlinearity: "tanh" or "relu", for the state dict of a plain RNN, which does not tell.

    Like every cell, the result is time-major, whatever `batch_first` was.
    """
    prefix = prefix.removesuffix(".")
    if isinstance(module, Mapping):
        source = _Source(_from_state_dict(module, prefix), nonlinearity)
    elif hasattr(module, "named_modules"):
        source = _from_module(module, prefix, nonlinearity)
    else:
        raise GraphcError(f"expected a PyTorch module or its .state_dict(), but got {module!r:.60}")
    left = source.weights
    if "weight_hr_l0" in left:
        raise GraphcError("an LSTM with `proj_size` has no counterpart among the cells")
    numbered = itertools.takewhile(lambda s: "weight_ih" + s in left, (f"_l{i}" for i in itertools.count()))
    layers = [_layer(source, suffix) for suffix in ([""] if "weight_ih" in left else list(numbered))]
    if left:
        raise GraphcError(f"these are not weights of a recurrent module: {', '.join(left)}")
    return layers[0] if len(layers) == 1 else Stacked(*layers, dropout=source.dropout)


def _from_state_dict(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Array]:
    start = prefix + "." if prefix else ""
    own = {name.removeprefix(start): value for name, value in state_dict.items() if name.startswith(start)}
    if any(name.startswith("parametrizations.") for name in own):
        raise GraphcError("a state dict does not say how parametrized weights are computed: pass the module itself")
    if not own.keys() & {"weight_ih", "weight_ih_l0"}:
        raise _not_found(prefix, {name.partition("weight_ih")[0] for name in state_dict if "weight_ih" in name})
    return {name: _array(value, name) for name, value in own.items()}


def _from_module(model: Any, prefix: str, nonlinearity: str | None) -> _Source:
    modules = dict(model.named_modules(remove_duplicate=False))
    recurrent = {name: each for name, each in modules.items() if {"weight_ih", "weight_ih_l0"} & {*dir(each)}}
    if (module := recurrent.get(prefix)) is None:
        raise _not_found(prefix, set(recurrent))
    if nonlinearity not in (None, own := getattr(module, "nonlinearity", nonlinearity)):
        raise GraphcError(f"`nonlinearity` is {nonlinearity!r}, but the module's is {own!r}")
    params = {name: [each] for name, each in module.named_parameters(recurse=False, remove_duplicate=False)}
    if others := [name for name in params if not _WEIGHT.fullmatch(name)]:
        raise GraphcError(
            f"the module has the extra params {', '.join(others)}: if a hook such as pruning or weight_norm computes "
            "its weights from them, remove the hook first"
        )
    params |= {name: list(each.parameters()) for name, each in getattr(module, "parametrizations", {}).items()}
    frozen = frozenset(name for name, parts in params.items() if not any(each.requires_grad for each in parts))
    weights = {name: _array(getattr(module, name), name) for name in params}
    return _Source(weights, own, frozen, getattr(module, "dropout", 0.0))


def _not_found(prefix: str, places: set[str]) -> GraphcError:
    hint = f"try the prefix {' or '.join(map(repr, sorted(places)))}" if places else "nothing has a 'weight_ih'"
    return GraphcError(f"there is no recurrent module under {prefix!r}: {hint}")


def _array(value: Any, name: str) -> Array:
    """NumPy has no bfloat16, which float32 holds exactly."""
    is_bfloat16 = str(getattr(value, "dtype", "")).endswith("bfloat16")
    if hasattr(value, "detach"):
        value = (value.float() if is_bfloat16 else value).detach().cpu()
    elif is_bfloat16:
        value = value.astype(FLOAT32)
    return dtypes.as_numbers(value, repr(name))


def _layer(source: _Source, suffix: str) -> _Cell | Bidirectional:
    forward, other = _cell(source, suffix), f"{suffix}_reverse"
    return Bidirectional(forward, _cell(source, other)) if f"weight_ih{other}" in source.weights else forward


def _cell(source: _Source, suffix: str) -> _Cell:
    """Takes the cell's weights out of the source."""
    left = source.weights
    w, u = (left.pop(name + suffix, np.zeros(0)) for name in ("weight_ih", "weight_hh"))
    if not (w.ndim == u.ndim == 2 and u.size and len(w) == len(u) and len(u) / u.shape[1] in _BY_GATES):
        raise ShapeError(f"weight_ih{suffix} {w.shape} and weight_hh{suffix} {u.shape} are no RNN's, GRU's or LSTM's")
    has_bias = bool(left.keys() & {"bias_ih" + suffix, "bias_hh" + suffix})
    cell = _blank(_BY_GATES[len(u) / u.shape[1]], w.shape[1], u.shape[1], has_bias, source.nonlinearity)

    def put(attribute: str, value: Array, *origins: str) -> None:
        param = ops.param(np.zeros(getattr(cell, attribute).shape), attribute, FLOAT64 if u.dtype == FLOAT64 else None)
        param.value = value
        if all(name + suffix in source.frozen for name in origins):
            param.trainable, param.frozen = False, True
        setattr(cell, attribute, param)

    put("W", w.T, "weight_ih")
    put("U", u.T, "weight_hh")
    if has_bias:
        input_bias, hidden_bias = (_bias(left, name + suffix, len(u)) for name in ("bias_ih", "bias_hh"))
        apart = cell.hidden if isinstance(cell, GRUCell) else 0  # the reset gate scales this part of the hidden bias
        put("b", input_bias + np.pad(hidden_bias[: len(u) - apart], (0, apart)), "bias_ih", "bias_hh")
        if apart:
            put("b_candidate", hidden_bias[-apart:], "bias_hh")
    return cell


def _bias(left: dict[str, Array], name: str, size: int) -> Array:
    if name not in left or left[name].shape != (size,):
        raise ShapeError(f"the module has biases, but {name} of shape ({size},) is not among them")
    return left.pop(name).astype(FLOAT64)


def _blank(kind: type[_Cell], inputs: int, hidden: int, bias: bool, nonlinearity: str | None) -> _Cell:
    if kind is not RNNCell:
        if nonlinearity not in (None, "tanh"):
            raise GraphcError(f"only a plain RNN has a `nonlinearity`, but these are a {kind.__name__}'s weights")
        return kind(inputs, hidden, bias)
    if nonlinearity is None:
        raise GraphcError(
            "weights do not tell a tanh RNN from a relu RNN: pass the module itself, or nonlinearity='tanh' or 'relu'"
        )
    return RNNCell(inputs, hidden, bias, nonlinearity)
