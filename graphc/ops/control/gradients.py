"""Asking for gradients. These only record nodes: `compile` derives the backward graph."""

from collections.abc import Callable
from typing import Any

from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.graph import context, tree, walk
from graphc.graph.layers.layer import Wrapped
from graphc.graph.tensor import Tensor, next_serial
from graphc.ops import operands
from graphc.ops.control.closures import rewired
from graphc.ops.operands import as_tensor
from graphc.primitives import views
from graphc.primitives.leaves import literal
from graphc.primitives.loops import new_argument, new_serial
from graphc.primitives.markers import ATTACH, CUSTOM, GRADIENT, VJP


def grad(scalar: Any, wrt: Any) -> Any:
    """The gradient of a scalar, in the structure of `wrt`. It is zero where the scalar does not depend on it."""
    scalar = as_tensor(scalar)
    if scalar.ndim:
        raise ShapeError(f"grad needs a scalar, but got the shape {scalar.shape}: sum it, or use gx.vjp")
    if scalar.dtype.kind != "f":
        raise DTypeError(f"grad needs a floating scalar, but got {scalar.dtype}")
    return vjp(scalar, wrt, literal(1, scalar.dtype))


def vjp(outputs: Any, wrt: Any, cotangents: Any) -> Any:
    """The cotangents of `outputs`, pulled back to `wrt`."""
    results = [as_tensor(output) for output in tree.leaves(outputs)]
    seeds = [_like(y, seed, "cotangent") for y, seed in zip(results, tree.leaves_like(outputs, cotangents))]
    sources = _differentiable(wrt)
    request = VJP(*results, *seeds, *sources, count=len(results))
    return tree.refill(wrt, (GRADIENT(request, position=i) for i in range(len(sources))))


def jvp(outputs: Any, wrt: Any, tangents: Any) -> Any:
    """How `outputs` change when `wrt` moves along `tangents`."""
    moves = [_like(x, move, "tangent") for x, move in zip(_differentiable(wrt), tree.leaves_like(wrt, tangents))]
    outputs = tree.map_leaves(as_tensor, outputs)
    # A vjp is linear in its cotangents, so its own vjp is the Jacobian itself, wherever it is taken.
    anywhere = tree.map_leaves(lambda y: views.full(y.shape, 0, operands.floating(y).dtype), outputs)
    return vjp(tree.leaves(vjp(outputs, wrt, anywhere)), anywhere, moves)


def _differentiable(wrt: Any) -> list[Tensor]:
    sources = tree.leaves(wrt)
    for x in sources:
        if not isinstance(x, Tensor):
            raise GraphcError(f"gradients are taken with respect to tensors, but got {x!r:.60}")
        if x.dtype.kind != "f":
            raise DTypeError(f"cannot take a gradient with respect to {x!r}: it is not floating")
    return sources


def _like(x: Tensor, value: Any, what: str) -> Tensor:
    tensor = as_tensor(value, operands.floating(x).dtype)
    return operands.conform(tensor, x.shape, f"a {what} of shape {tensor.shape} does not fit the shape {x.shape}")


def custom_grad(function: Callable[..., tuple[Any, Callable[[Any], Any]]]) -> Callable[..., Any]:
    """A decorator that gives a function a gradient of your own.

    `function(*arguments)` returns `(result, backward)`, and `backward(cotangent)` returns the cotangent of
    the argument, or a tuple with one for each; None means zero. Tensors that the function uses without
    taking them as arguments, and keyword arguments, are differentiated as usual.
    """
    return Wrapped(function, _with_gradient)


def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def with_gradient(*arguments: Any, **options: Any) -> Any:
        inputs = [_alias(as_tensor(x)) for x in tree.leaves(arguments)]
        start = next_serial()
        pair = function(*tree.refill(arguments, inputs), **options)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise GraphcError("a function under custom_grad must return (result, backward)")
        result, backward = tree.map_leaves(as_tensor, pair[0]), pair[1]
        outputs = tree.leaves(result)

        def attach(position: int, output: Tensor) -> Tensor:
            copy, others = _with_aliases(output, start, set(inputs))
            placeholder = new_argument(new_serial(), output.shape, output.dtype)
            seeds = [placeholder if i == position else views.full(y.shape, 0, y.dtype) for i, y in enumerate(outputs)]
            with context.tracing(placeholder):
                pulled = _argument_cotangents(backward(tree.refill(result, seeds)), arguments, inputs)
                pulled += vjp(copy, others, placeholder)
            return CUSTOM(output, placeholder, *inputs, *others, *pulled)

        return tree.refill(result, (attach(i, y) if y.dtype.kind == "f" else y for i, y in enumerate(outputs)))

    return with_gradient


def _alias(x: Tensor) -> Tensor:
    """`x` as a node of its own, so that a gradient with respect to it counts only what reads that node."""
    return views.RESHAPE(x, shape=x.shape)


def _with_aliases(output: Tensor, start: int, arguments: set[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A copy of `output` that reads what its function closes over through aliases, and those aliases."""
    aliases: list[Tensor] = []

    def wrap(x: Tensor) -> Tensor:
        if x in arguments:
            return x
        aliases.append(_alias(x))
        return aliases[-1]

    def without_updates(node: Tensor, inputs: list[Tensor]) -> Tensor:  # `output` itself makes them
        return inputs[0] if node.op is ATTACH else walk.with_inputs(node, inputs)

    return rewired(output, start, wrap, without_updates), aliases


def _argument_cotangents(returned: Any, arguments: tuple[Any, ...], inputs: list[Tensor]) -> list[Tensor]:
    wrapped = isinstance(returned, tuple | list) and not isinstance(arguments[0], tuple | list)
    parts = returned if len(arguments) > 1 or wrapped else (returned,)
    try:
        found = tree.leaves_like(arguments, parts)
    except GraphcError as error:
        raise GraphcError(f"custom_grad's backward must return a cotangent for each argument: {error}") from None
    return [views.full(x.shape, 0, x.dtype) if g is None else _like(x, g, "cotangent") for x, g in zip(inputs, found)]
