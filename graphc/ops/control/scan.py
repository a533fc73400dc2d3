"""`scan`, the one loop, and `vmap`, which is a scan without a carry."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc.errors import GraphcError, ShapeError
from graphc.graph import context, tree
from graphc.graph.layers.layer import Wrapped
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.ops import operands
from graphc.ops.control.checkpoints import in_chunks
from graphc.ops.control.tracing import trace_loop
from graphc.ops.operands import as_tensor
from graphc.primitives import views

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    step: Step,
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    checkpoint_every: int | None = None,
) -> tuple[Any, Any]:
    """Run `step(carry, x) -> (carry, y)` along axis 0 of `xs`, and return `(last_carry, ys)`.

    Each of them may be a nested tuple, list or dict, or None. `step` may use any other tensor. With
    `checkpoint_every=k`, the backward pass keeps the carry of every k-th step, and computes the rest again.
    """
    sequences = [as_tensor(x) for x in tree.leaves(xs)]
    lengths = _lengths(sequences, length)
    length = operands.agreed_size(lengths)
    problem = f"scan needs sequences of one length, but got {' and '.join(map(str, lengths))}"
    xs = tree.refill(xs, (operands.conform(x, (length, *x.shape[1:]), problem) for x in sequences))

    def checked(result: Tensor) -> Tensor:  # also for a sequence that the step does not read
        return functools.reduce(lambda x, other: operands.require(x, other, length, problem), lengths, result)

    def body(index: Tensor, carry: Any, x: Any) -> tuple[Any, Any]:
        with context.at_step(index):
            result = step(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise GraphcError(f"a scan's step must return (carry, y), but returned {result!r:.100}")
        return result[0], result[1]

    if checkpoint_every is None:
        last, ys = trace_loop(body, init, xs, length, bool(reverse))
    elif isinstance(checkpoint_every, int | np.integer) and checkpoint_every >= 1:
        last, ys = in_chunks(body, init, xs, length, bool(reverse), int(checkpoint_every))
    else:
        raise GraphcError(f"checkpoint_every must be an int of at least 1, but got {checkpoint_every!r}")
    return tree.map_leaves(checked, last), tree.map_leaves(checked, ys)


def _lengths(sequences: list[Tensor], length: Any) -> list[Dim]:
    if any(x.ndim == 0 for x in sequences):
        raise ShapeError("scan runs along axis 0 of `xs`, but got a scalar: pass a sequence as one array")
    lengths = [x.shape[0] for x in sequences] + ([] if length is None else [*operands.as_shape(length)])
    if not lengths:
        raise GraphcError("scan needs `xs` or `length`")
    return list(dict.fromkeys(lengths))


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: int = 0) -> Callable[..., Any]:
    """`function`, applied to every element along an axis of its arguments at once.

    `in_axes` is one axis, or one for each argument; None passes that argument whole, as keyword arguments are.
    """
    return Wrapped(function, functools.partial(_mapping, in_axes=in_axes, out_axes=out_axes))


def _mapping(function: Callable[..., Any], in_axes: Any, out_axes: int) -> Callable[..., Any]:
    def to_front(x: Any, axis: int) -> Tensor:
        x = as_tensor(x)
        return views.move_axis(x, operands.as_axis(axis, x.ndim), 0)

    def mapped(*arguments: Any, **options: Any) -> Any:
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(arguments)
        if len(axes) != len(arguments) or all(axis is None for axis in axes):
            raise GraphcError(f"vmap's in_axes {in_axes} must map over some of the {len(arguments)} arguments")
        xs = {
            i: tree.map_leaves(lambda x, axis=axis: to_front(x, axis), arguments[i])
            for i, axis in enumerate(axes)
            if axis is not None
        }

        def lane(_: None, x: dict[int, Any]) -> tuple[None, Any]:
            with context.mapping():
                return None, function(*(x.get(i, whole) for i, whole in enumerate(arguments)), **options)

        _, ys = scan(lane, None, xs)
        return tree.map_leaves(lambda y: views.move_axis(y, 0, operands.as_axis(out_axes, y.ndim)), ys)

    return mapped
