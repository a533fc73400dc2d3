"""What a model is written in. Each engine fills it in with its own best parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphc.graph.dtypes import Array

LEARNING_RATE, CLIP_NORM = 2e-3, 5.0  # every training step is Adam on clipped gradients

Tensor = Any  # the engine's own array type
Layer = Callable[[Tensor], Tensor]
Step = Callable[[Any, Any], tuple[Any, Any]]


@dataclass(frozen=True)
class Cell:
    """One time step is `advance(carry, project(x))`. Peers run `project` on the whole sequence, before the loop."""

    project: Callable[[Tensor], Any]
    advance: Step
    initial: Callable[[Any], Any]  # batch size -> carry

    def __call__(self, carry: Any, x: Tensor) -> tuple[Any, Tensor]:
        return self.advance(carry, self.project(x))


class Layers(ABC):
    """Methods that take NumPy weights make trainable copies of them, and return a layer."""

    xp: Any  # for what all engines spell as NumPy does
    sigmoid: Layer
    relu: Layer
    gelu: Layer
    softmax: Callable[..., Tensor]  # over the last axis, unless one is given
    logsumexp: Callable[[Tensor, int], Tensor]
    top_k: Callable[[Tensor, int], Any]

    @abstractmethod
    def param(self, array: Array) -> Tensor: ...

    @abstractmethod
    def zeros(self, *shape: Any) -> Tensor: ...

    @abstractmethod
    def split(self, x: Tensor, parts: int) -> Any: ...

    @abstractmethod
    def scan(self, step: Step, init: Any, xs: Any) -> tuple[Any, Tensor]: ...

    @abstractmethod
    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    @abstractmethod
    def layer_norm(self, scale: Array, shift: Array) -> Layer: ...

    @abstractmethod
    def conv_block(self, kernel: Array, scale: Array, shift: Array) -> Layer:
        """A padded 3 x 3 convolution, batch norm, ReLU and 2 x 2 max pooling, with channels last."""

    @abstractmethod
    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """On (batch, head, time, feature)."""

    @abstractmethod
    def embedding(self, table: Array) -> Layer: ...

    @abstractmethod
    def linear(self, weight: Array, bias: Array) -> Layer: ...

    def add_product(self, total: Tensor, x: Tensor, w: Tensor) -> Tensor:
        return total + x @ w

    def batch_first(self, xs: Tensor) -> Tensor:
        return self.xp.swapaxes(xs, 0, 1)

    def built_in_cell(self, kind: str, weights: dict[str, Any]) -> Cell | None:
        """The engine's own version of a cell in `cells.CELLS`, if it has one."""
        return None

    def built_in_stack(self, kind: str, weights: list[dict[str, Any]]) -> Layer | None:
        """The engine's own version of stacked layers of a cell over a whole sequence, if it has one."""
        return None

    def unroll(self, cell: Cell, xs: Tensor) -> Tensor:
        """The cell's outputs along axis 0, with the input's product hoisted by hand."""
        return self.scan(cell.advance, cell.initial(xs.shape[1]), cell.project(xs))[1]
