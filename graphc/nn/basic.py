"""Dense layers, embeddings, dropout, and calling a layer with the options that it takes."""

import functools
import inspect
import math
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from graphc import ops, random
from graphc.errors import GraphcError
from graphc.graph import streams
from graphc.graph.layers.layer import Layer
from graphc.graph.tensor import Tensor
from graphc.nn import init
from graphc.ops import operands
from graphc.validation import require_count, require_flag, require_fraction


class Linear(Layer):
    """x @ weight + bias, on the last axis."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        require_count(inputs=inputs, outputs=outputs)
        self.weight = ops.param(init.uniform((inputs, outputs), inputs**-0.5), "weight")
        self.bias = ops.param(init.uniform(outputs, inputs**-0.5), "bias") if bias else None

    def __call__(self, x: Any) -> Tensor:
        y = ops.matmul(x, self.weight)
        return y if self.bias is None else y + self.bias


class Embedding(Layer):
    """A learned vector for each of `count` integers."""

    def __init__(self, count: int, width: int) -> None:
        require_count(count=count, width=width)
        self.weight = ops.param(init.normal((count, width)), "embedding")

    def __call__(self, indices: Any) -> Tensor:
        return ops.take(self.weight, indices, axis=0)


def dropout(x: Any, rate: float, *, training: bool, shared_axes: int | Sequence[int] = ()) -> Tensor:
    """In training, zero each element with probability `rate` and scale up the rest.

    One mask serves along `shared_axes`: 0 gives a time-major sequence the same mask at every step.
    """
    require_fraction(rate=rate)
    require_flag(training=training)
    x = operands.floating(x)
    shared = operands.as_axes(shared_axes, x.ndim)
    if not training or rate == 0:
        return ops.asarray(x)
    keep = random.bernoulli(1 - rate, [1 if axis in shared else size for axis, size in enumerate(x.shape)])
    return ops.where(keep, x * (1 / (1 - rate) if rate < 1 else 0), 0)


class Dropout(Layer):
    """`dropout` as a layer."""

    def __init__(self, rate: float = 0.5, shared_axes: int | Sequence[int] = ()) -> None:
        require_fraction(rate=rate)
        self.rate, self.shared_axes = rate, shared_axes

    def __call__(self, x: Any, *, training: bool) -> Tensor:
        return dropout(x, self.rate, training=training, shared_axes=self.shared_axes)


def flatten(x: Any) -> Tensor:
    """One row of features for each element of the batch."""
    x = ops.asarray(x)
    return ops.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


def call(layer: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a layer or a function with those of `options` that it takes. An option that is None is not passed."""
    given = {name: value for name, value in options.items() if value is not None and takes(layer, name)}
    rewind_draws = streams.bookmark()
    try:
        return layer(*arguments, **given)
    except TypeError as error:
        if "training" not in given and re.search(r"missing \d+ required .*'training'", str(error)):
            inner = str(error).partition("(")[0].removesuffix(".__call__")
            raise GraphcError(f"{inner} differs between training and use: pass training=True or False") from error
        if (refused := _refused_inside_wrapper(error)) not in given:
            raise
    rewind_draws()
    return call(layer, *arguments, **{name: value for name, value in given.items() if name != refused})


def _refused_inside_wrapper(error: TypeError) -> str | None:
    """The option that a function with `**options` passed on to one that does not take it. Only a call can tell."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    if not found or any(found[1] in code.co_varnames for code in codes):  # something did take it, and then failed
        return None
    return found[1] if codes[-1].co_flags & inspect.CO_VARKEYWORDS else None


def takes(layer: Callable[..., Any], name: str) -> bool:
    """Whether `layer` has such a parameter, or may pass one on through `**options`. A partial keeps what it binds."""
    if isinstance(layer, functools.partial):
        return name not in layer.keywords and takes(layer.func, name)
    inner = getattr(layer, "__wrapped__", None)
    try:
        parameters = inspect.signature(layer, follow_wrapped=False).parameters
    except ValueError:  # some built-in functions have no signature, and wrapper objects none of their own
        return inner is not None and takes(inner, name)
    if name in parameters:
        return True
    forwards = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if inner is None:
        return forwards and bool(getattr(layer, "_takes_option", lambda _: True)(name))
    if takes(inner, name) and not forwards and name in inspect.signature(inner).parameters:
        raise GraphcError(f"{name_of(inner)} takes `{name}`, but its wrapper does not: give that `**options`")
    return forwards and takes(inner, name)


def name_of(layer: Callable[..., Any]) -> str:
    return str(getattr(layer, "__name__", type(layer).__name__))
