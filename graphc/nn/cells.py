"""Recurrent cells. Each is a scan's step: `cell(carry, x) -> (carry, y)`."""

from typing import Any

import numpy as np

from graphc import ops
from graphc.errors import GraphcError
from graphc.graph.layers.layer import Layer
from graphc.graph.tensor import Tensor
from graphc.nn import init
from graphc.nn.activations import silu
from graphc.nn.basic import call
from graphc.nn.normalisation import LayerNorm
from graphc.validation import require_count

Activations = dict[str, Tensor]


class Cell(Layer):
    """The base of the cells. A subclass defines `activations`, and `initial` if it carries more than one state."""

    def __init__(self, inputs: int, hidden: int) -> None:
        require_count(inputs=inputs, hidden=hidden)
        self.inputs, self.hidden = inputs, hidden

    def initial(self, batch: Any) -> Any:
        """The carry before the first step."""
        return ops.zeros((batch, self.hidden))

    def activations(self, carry: Any, x: Tensor) -> tuple[Any, Activations]:
        """The next carry, and every gate and state by name. "h" is the output. It may also take `training`."""
        raise NotImplementedError

    def __call__(self, carry: Any, x: Tensor, *, training: bool | None = None) -> tuple[Any, Tensor]:
        carry, named = call(self.activations, carry, x, training=training)
        return carry, named["h"]


class _Dense(Cell):
    """A block of columns for each gate in the input weights W, the recurrent weights U and the bias b."""

    gates = 1

    def __init__(self, inputs: int, hidden: int, bias: bool = True) -> None:
        super().__init__(inputs, hidden)
        width, bound = self.gates * hidden, hidden**-0.5
        self.W = ops.param(init.uniform((inputs, width), bound), "W")
        self.U = ops.param(init.uniform((hidden, width), bound), "U")
        self.b = ops.param(init.uniform(width, bound), "b") if bias else None

    def initial(self, batch: Any) -> Any:
        """A zero state of shape (batch, hidden), in the weights' dtype."""
        return ops.zeros((batch, self.hidden), self.U.dtype)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


class RNNCell(_Dense):
    """Elman's cell, whose `nonlinearity` is "tanh" or "relu". The carry is h."""

    def __init__(self, inputs: int, hidden: int, bias: bool = True, nonlinearity: str = "tanh") -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise GraphcError(f"`nonlinearity` must be 'tanh' or 'relu', but got {nonlinearity!r}")
        super().__init__(inputs, hidden, bias)
        self.nonlinearity = nonlinearity

    def activations(self, carry: Tensor, x: Tensor) -> tuple[Tensor, Activations]:
        """The next h, and the same under the name "h"."""
        sums = _plus(x @ self.W + carry @ self.U, self.b)
        h = ops.tanh(sums) if self.nonlinearity == "tanh" else ops.relu(sums)
        return h, {"h": h}


class GRUCell(_Dense):
    """The gated recurrent unit, with the reset gate applied after the product. The carry is h."""

    gates = 3

    def __init__(self, inputs: int, hidden: int, bias: bool = True) -> None:
        super().__init__(inputs, hidden, bias)
        self.b_candidate = ops.param(init.uniform(hidden, hidden**-0.5), "b_candidate") if bias else None

    def activations(self, carry: Tensor, x: Tensor) -> tuple[Tensor, Activations]:
        """The next h, and by name "h", "reset", "update" and "candidate"."""
        xr, xz, xn = ops.split(_plus(x @ self.W, self.b), 3, axis=-1)
        hr, hz, hn = ops.split(carry @ self.U, 3, axis=-1)
        r, z = ops.sigmoid(xr + hr), ops.sigmoid(xz + hz)
        n = ops.tanh(xn + r * _plus(hn, self.b_candidate))
        h = (1 - z) * n + z * carry
        return h, {"h": h, "reset": r, "update": z, "candidate": n}


class LSTMCell(_Dense):
    """Long short-term memory. The carry is (h, c)."""

    gates = 4

    def initial(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Zero states (h, c), each of shape (batch, hidden)."""
        return super().initial(batch), super().initial(batch)

    def activations(self, carry: Any, x: Tensor) -> tuple[Any, Activations]:
        """The next (h, c), and by name "h", "c", "input", "forget", "candidate" and "output"."""
        h, c = carry
        i, f, g, o = ops.split(self._gate_inputs(_plus(x @ self.W + h @ self.U, self.b)), 4, axis=-1)
        i, f, g, o = ops.sigmoid(i), ops.sigmoid(f), ops.tanh(g), ops.sigmoid(o)
        c = f * c + i * g
        h = o * ops.tanh(self._exposed(c))
        return (h, c), {"h": h, "c": c, "input": i, "forget": f, "candidate": g, "output": o}

    def _gate_inputs(self, sums: Tensor) -> Tensor:
        return sums

    def _exposed(self, c: Tensor) -> Tensor:
        return c


class LayerNormLSTMCell(LSTMCell):
    """An LSTM that normalises its summed pre-activations, and c on its way to h."""

    def __init__(self, inputs: int, hidden: int, bias: bool = True) -> None:
        super().__init__(inputs, hidden, bias)
        self.norm_gates, self.norm_c = LayerNorm(4 * hidden), LayerNorm(hidden)

    def _gate_inputs(self, sums: Tensor) -> Tensor:
        return self.norm_gates(sums)

    def _exposed(self, c: Tensor) -> Tensor:
        return self.norm_c(c)


class GatedLinearCell(Cell):
    """A selective linear recurrence, as in Mamba: c = a·c + (1 - a)·v with a = exp(-Δ·A), and h = c·silu(g).

    Δ, v and g depend on the input alone, so every product leaves the loop. The carry is c.
    """

    def __init__(self, inputs: int, hidden: int, bias: bool = True) -> None:
        super().__init__(inputs, hidden)
        self.W = ops.param(init.uniform((inputs, 3 * hidden), inputs**-0.5), "W")
        self.b = ops.param(np.zeros(3 * hidden), "b") if bias else None
        self.log_rate = ops.param(np.linspace(np.log(0.01), np.log(2), hidden), "log_rate")  # long to short memories

    def activations(self, carry: Tensor, x: Tensor) -> tuple[Tensor, Activations]:
        """The next c, and by name "h", "c", "forget" (a) and "output" (the gate)."""
        delta, v, g = ops.split(_plus(x @ self.W, self.b), 3, axis=-1)
        a = ops.exp(-ops.softplus(delta) * ops.exp(self.log_rate))
        c = a * carry + (1 - a) * v
        gate = silu(g)
        return c, {"h": c * gate, "c": c, "forget": a, "output": gate}


STOCK_CELLS = (RNNCell, GRUCell, LSTMCell, LayerNormLSTMCell, GatedLinearCell)
