"""Recurrent cells, for the engines that have no built-in version. The stock ones follow PyTorch's equations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.layers import Cell, Layer, Layers, Tensor
from benchmarks.weights import Draw

Weights = dict[str, Any]


def _single(nn: Layers, project: Layer, hidden: int, advance: Callable[[Tensor, Any], Tensor]) -> Cell:
    """A cell whose carry is its output."""
    return Cell(project, lambda h, x: (advance(h, x),) * 2, lambda batch: nn.zeros(batch, hidden))


def _gated(nn: Layers, project: Layer, hidden: int, gates: Callable[[Tensor, Any], Tensor], read: Layer) -> Cell:
    """The LSTM family: `gates(h, x)` gives the four gates, and `read(c)` is what the output gate lets through."""

    def advance(carry: tuple[Tensor, Tensor], x: Any) -> tuple[tuple[Tensor, Tensor], Tensor]:
        h, c = carry
        i, f, g, o = nn.split(gates(h, x), 4)
        c = nn.sigmoid(f) * c + nn.sigmoid(i) * nn.xp.tanh(g)
        h = nn.sigmoid(o) * read(c)
        return (h, c), h

    return Cell(project, advance, lambda batch: (nn.zeros(batch, hidden), nn.zeros(batch, hidden)))


def rnn(nn: Layers, w: Weights, hidden: int) -> Cell:
    u = nn.param(w["h"])
    return _single(nn, nn.linear(*w["x"]), hidden, lambda h, x: nn.xp.tanh(nn.add_product(x, h, u)))


def gru(nn: Layers, w: Weights, hidden: int) -> Cell:
    u, bias = nn.param(w["h"]), nn.param(w["candidate"])

    def advance(h: Tensor, x: Tensor) -> Tensor:
        (xr, xz, xn), (hr, hz, hn) = nn.split(x, 3), nn.split(h @ u, 3)
        candidate = nn.xp.tanh(xn + nn.sigmoid(xr + hr) * (hn + bias))
        return candidate + nn.sigmoid(xz + hz) * (h - candidate)

    return _single(nn, nn.linear(*w["x"]), hidden, advance)


def lstm(nn: Layers, w: Weights, hidden: int) -> Cell:
    u = nn.param(w["h"])
    return _gated(nn, nn.linear(*w["x"]), hidden, lambda h, x: nn.add_product(x, h, u), nn.xp.tanh)


def lnlstm(nn: Layers, w: Weights, hidden: int) -> Cell:
    """An LSTM with layer norm on the gates and on c."""
    project, u = nn.linear(*w["x"]), nn.param(w["h"])
    norm_gates, norm_c = nn.layer_norm(*w["gates"]), nn.layer_norm(*w["c"])
    return _gated(
        nn, project, hidden, lambda h, x: norm_gates(nn.add_product(x, h, u)), lambda c: nn.xp.tanh(norm_c(c))
    )


def mlstm(nn: Layers, w: Weights, hidden: int) -> Cell:
    """A multiplicative LSTM: the input rescales a projection of h, which the gates see in place of h."""
    to_gates, to_scale, um, u = nn.linear(*w["x"]), nn.linear(*w["xm"]), nn.param(w["hm"]), nn.param(w["h"])

    def gates(h: Tensor, x: tuple[Tensor, Tensor]) -> Tensor:
        return nn.add_product(x[0], x[1] * (h @ um), u)

    return _gated(nn, lambda x: (to_gates(x), to_scale(x)), hidden, gates, nn.xp.tanh)


def mgu(nn: Layers, w: Weights, hidden: int) -> Cell:
    """A minimal gated unit: one gate both resets h and mixes in the candidate."""
    project, uf, un = nn.linear(*w["x"]), nn.param(w["hf"]), nn.param(w["hn"])

    def advance(h: Tensor, x: tuple[Tensor, Tensor]) -> Tensor:
        f = nn.sigmoid(nn.add_product(x[0], h, uf))
        return h + f * (nn.xp.tanh(nn.add_product(x[1], f * h, un)) - h)

    return _single(nn, lambda x: tuple(nn.split(project(x), 2)), hidden, advance)


def linear(nn: Layers, w: Weights, hidden: int) -> Cell:
    """A gated linear recurrence: the gate sees only the input, so the loop holds no matrix product."""
    both = nn.linear(*w["x"])

    def project(x: Tensor) -> tuple[Tensor, Tensor]:
        gate, value = nn.split(both(x), 2)
        keep = nn.sigmoid(gate)
        return keep, (1 - keep) * value

    return _single(nn, project, hidden, lambda h, x: x[0] * h + x[1])


@dataclass(frozen=True)
class Kind:
    make: Callable[[Layers, Weights, int], Cell]
    weights: Callable[[Draw, int, int], Weights]  # from the sizes of the input and of h


CELLS = {
    "rnn": Kind(rnn, lambda d, x, h: {"x": d.dense(x, h), "h": d.matrix(h, h)}),
    "gru": Kind(gru, lambda d, x, h: {"x": d.dense(x, 3 * h), "h": d.matrix(h, 3 * h), "candidate": d.uniform(0.1, h)}),
    "lstm": Kind(lstm, lambda d, x, h: {"x": d.dense(x, 4 * h), "h": d.matrix(h, 4 * h)}),
    "lnlstm": Kind(
        lnlstm,
        lambda d, x, h: {"x": d.dense(x, 4 * h), "h": d.matrix(h, 4 * h), "gates": d.norm(4 * h), "c": d.norm(h)},
    ),
    "mlstm": Kind(
        mlstm,
        lambda d, x, h: {"x": d.dense(x, 4 * h), "xm": d.dense(x, h), "hm": d.matrix(h, h), "h": d.matrix(h, 4 * h)},
    ),
    "mgu": Kind(mgu, lambda d, x, h: {"x": d.dense(x, 2 * h), "hf": d.matrix(h, h), "hn": d.matrix(h, h)}),
    "linear": Kind(linear, lambda d, x, h: {"x": d.dense(x, 2 * h)}),
}


def cell(nn: Layers, kind: str, weights: Weights, hidden: int) -> Cell:
    return nn.built_in_cell(kind, weights) or CELLS[kind].make(nn, weights, hidden)


def stack(nn: Layers, kind: str, weights: list[Weights], hidden: int) -> Layer:
    """Layers of one kind of cell, from zero state, over a time-major sequence."""
    if built_in := nn.built_in_stack(kind, weights):
        return built_in
    cells = [cell(nn, kind, each, hidden) for each in weights]

    def run(xs: Tensor) -> Tensor:
        for each in cells:
            xs = nn.unroll(each, xs)
        return xs

    return run
