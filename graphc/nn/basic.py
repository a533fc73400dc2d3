"""Dense layers, embeddings, dropout, and ways to join layers."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import graphc as gx
from graphc.graph.tensor import Tensor
from graphc.nn import init
from graphc.nn.layer import Layer
from graphc.ops import operands
from graphc.settings import require_count, require_flag, require_fraction


class Linear(Layer):
    """x @ weight + bias, on the last axis."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        require_count(inputs=inputs, outputs=outputs)
        self.weight = gx.param(init.uniform((inputs, outputs), inputs**-0.5), "weight")
        self.bias = gx.param(init.uniform(outputs, inputs**-0.5), "bias") if bias else None

    def __call__(self, x: Any) -> Tensor:
        y = gx.matmul(x, self.weight)
        return y if self.bias is None else y + self.bias


class Embedding(Layer):
    """A learned vector for each of `count` integers."""

    def __init__(self, count: int, width: int) -> None:
        require_count(count=count, width=width)
        self.weight = gx.param(init.normal((count, width)), "embedding")

    def __call__(self, indices: Any) -> Tensor:
        return gx.take(self.weight, indices, axis=0)


def dropout(x: Any, rate: float, *, training: bool, shared_axes: int | Sequence[int] = ()) -> Tensor:
    """In training, zero each element with probability `rate` and scale up the rest.

    One mask serves along `shared_axes`: 0 gives a time-major sequence the same mask at every step.
    """
    require_fraction(rate=rate)
    require_flag(training=training)
    x = operands.floating(x)
    shared = operands.as_axes(shared_axes, x.ndim)
    if not training or rate == 0:
        return gx.asarray(x)
    keep = gx.random.bernoulli(1 - rate, [1 if axis in shared else size for axis, size in enumerate(x.shape)])
    return gx.where(keep, x * (1 / (1 - rate) if rate < 1 else 0), 0)


class Dropout(Layer):
    """`dropout` as a layer."""

    def __init__(self, rate: float = 0.5, shared_axes: int | Sequence[int] = ()) -> None:
        require_fraction(rate=rate)
        self.rate, self.shared_axes = rate, shared_axes

    def __call__(self, x: Any, *, training: bool) -> Tensor:
        return dropout(x, self.rate, training=training, shared_axes=self.shared_axes)


def flatten(x: Any) -> Tensor:
    """One row of features for each element of the batch."""
    x = gx.asarray(x)
    return gx.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


def call(layer: Callable[..., Any], *arguments: Any, training: bool | None) -> Any:
    """Call a layer or a function, with `training` if it has such a parameter."""
    parameter = inspect.signature(layer).parameters.get("training")
    if parameter is not None and training is not None:
        return layer(*arguments, training=training)
    if parameter is not None and parameter.default is parameter.empty:
        raise gx.GraphcError(f"{type(layer).__name__} differs between training and use: pass training=True or False")
    return layer(*arguments)


class Sequential(Layer):
    """Layers and functions, applied in turn. `training` goes to those that take it."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for layer in layers:
            if not callable(layer):
                raise gx.GraphcError(f"expected layers or functions as separate arguments, but got {layer!r:.60}")
        self.layers = list(layers)

    def __call__(self, x: Any, *, training: bool | None = None) -> Any:
        for layer in self.layers:
            x = call(layer, x, training=training)
        return x


class Residual(Sequential):
    """x + layers(x), or shortcut(x) + layers(x) where the layers change the shape."""

    def __init__(self, *layers: Callable[..., Any], shortcut: Callable[..., Any] | None = None) -> None:
        super().__init__(*layers)
        self.shortcut = shortcut

    def __call__(self, x: Any, *, training: bool | None = None) -> Tensor:
        kept = x if self.shortcut is None else call(self.shortcut, x, training=training)
        terms = [gx.asarray(kept), super().__call__(x, training=training)]
        return gx.add(*operands.same_shape(terms, "a residual block (see `shortcut=`)"))
