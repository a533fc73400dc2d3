"""Trading time for memory: the backward pass computes values again where it would have saved them.

Both forms make a loop that saves nothing but its carries.
"""

from collections.abc import Callable
from typing import Any

from graphc.graph import tree
from graphc.graph.layers.layer import Wrapped
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor, next_serial
from graphc.ops.control.closures import predicated
from graphc.ops.control.tracing import Body, keep_if, trace_loop
from graphc.primitives import views
from graphc.primitives.loops import Mode


def checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, such that the backward pass keeps only its tensor arguments, and computes the rest again."""
    return Wrapped(function, _recomputing)


def _recomputing(function: Callable[..., Any]) -> Callable[..., Any]:
    def recomputed(*arguments: Any, **options: Any) -> Any:
        given = tree.leaves((arguments, options))
        xs = {i: x[None] for i, x in enumerate(given) if isinstance(x, Tensor)}

        def body(_: Tensor, carry: None, inside: dict[int, Tensor]) -> tuple[None, Any]:
            positional, named = tree.refill((arguments, options), (inside.get(i, x) for i, x in enumerate(given)))
            return None, function(*positional, **named)

        return tree.map_leaves(lambda y: y[0], trace_loop(body, None, xs, 1, mode=Mode.RECOMPUTE)[1])

    return recomputed


def in_chunks(body: Body, init: Any, xs: Any, length: Dim, reverse: bool, size: int) -> tuple[Any, Any]:
    """A loop over chunks of `size` steps. Steps past the end pad the last chunk, and have no effect."""
    # A named length is always padded, as a size of 0 would need code of its own.
    chunks = -(-length // size) if isinstance(length, int) else length // size + 1

    def chunk(number: Tensor, carry: Any, xs: Any) -> tuple[Any, Any]:
        def step(offset: Tensor, carry: Any, x: Any) -> tuple[Any, Any]:
            index = number * size + offset
            if chunks * size == length:
                return body(index, carry, x)
            real, start = index < length, next_serial()
            following, y = predicated(body(index, carry, x), start, real)
            return keep_if(real, following, carry, "a scan's step"), y

        return trace_loop(step, carry, xs, size, reverse, widen=True)

    def cut(x: Tensor) -> Tensor:
        return views.reshape(views.pad(x, 0, 0, chunks * size), (chunks, size, *x.shape[1:]))

    def joined(y: Tensor) -> Tensor:
        return views.narrow(views.reshape(y, (chunks * size, *y.shape[2:])), 0, 0, length)

    last, ys = trace_loop(chunk, init, tree.map_leaves(cut, xs), chunks, reverse, mode=Mode.RECOMPUTE)
    return last, tree.map_leaves(joined, ys)
