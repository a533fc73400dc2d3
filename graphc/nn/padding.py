"""Padded batches: their masks, and what the layers inside `Sequential` and `unroll` know of the padding around them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from graphc import ops
from graphc.errors import GraphcError, OutOfRangeError, ShapeError
from graphc.graph import tree
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor
from graphc.ops import operands
from graphc.ops.elementwise import checked

Value = TypeVar("Value")


def sequence_mask(lengths: Any, time: Any) -> Tensor:
    """Booleans of shape (time, batch) that are true before each sequence's end."""
    ends, steps = operands.as_indices(lengths, "lengths"), ops.arange(time)
    if ends.ndim != 1:
        raise ShapeError(f"`lengths` needs the shape (batch,), but got {ends.shape}")
    text = "a sequence's length is {value}, but the batch has {limit} steps"
    return steps[:, None] < checked(ends, (ends >= 0) & (ends <= steps.size), steps.size, OutOfRangeError, text)


def valid_steps(x: Tensor, lengths: Any, what: str) -> Tensor | None:
    """The mask (time, batch) of the sequences `x` that `what` reads, or None if they are not padded."""
    if lengths is None:
        if (batch := padded_batch.get()) is not None and x.shape[:2] == batch.shape:
            raise GraphcError(
                f"{what} would read the padding of a Sequential that was called with `lengths`: "
                "the function or layer that calls it needs to take `lengths`, and to pass them on"
            )
        return None
    if x.ndim < 2:
        raise ShapeError(f"with `lengths`, {what} needs sequences (time, batch, ...), but got the shape {x.shape}")
    return per_step(sequence_mask(lengths, x.shape[0]), x.shape[:2], "lengths")


def per_step(flags: Tensor, shape: Shape, name: str) -> Tensor:
    return operands.conform(flags, shape, f"`{name}` covers {flags.shape}, but the sequences' (time, batch) is {shape}")


def counted(mask: Any, shape: Shape, what: str) -> Tensor | None:
    """The mask as booleans. It fits the leading axes, so that a (time, batch) mask covers all features."""
    if mask is None:
        return None
    keep = ops.astype(mask, "bool")
    problem = f"a mask of shape {keep.shape} does not fit {what} of shape {shape}"
    if keep.ndim > len(shape):
        raise ShapeError(problem)
    return operands.stretch(keep.reshape(keep.shape + (1,) * (len(shape) - keep.ndim)), shape, problem)


def chosen(flags: Tensor, yes: Any, no: Any) -> Any:
    """`where` on every leaf, with the flags on its leading axes."""

    def choose(a: Any, b: Any) -> Tensor:
        a = ops.asarray(a)
        problem = f"with `lengths` or `resets`, a cell's carries and outputs need the batch first, but got {a.shape}"
        a = operands.conform(a, flags.shape + a.shape[flags.ndim :], problem)
        return ops.where(flags.reshape(flags.shape + (1,) * (a.ndim - flags.ndim)), a, b)

    return tree.map_leaves(choose, yes, no)


def zeroed(keep: Tensor | None, values: Value) -> Value:
    """`values`, with zeros where `keep` is false. Neither NaN there nor a gradient from there gets through."""
    result: Value = values if keep is None else chosen(keep, values, tree.map_leaves(ops.zeros_like, values))
    return result


class Resize(NamedTuple):
    """A convolution or pooling took sequences from one padded length to another."""

    before: Dim
    after: Dim
    lengths: Callable[[Any], Tensor]  # from each sequence's old length to its new one


class PaddedBatch(NamedTuple):
    shape: Shape  # (time, batch)
    resizes: list[Resize]  # those declared so far, in order


# Set while a Sequential with `lengths` declares one of its layers.
padded_batch = ContextVar[PaddedBatch | None]("padded_batch", default=None)
# While `unroll` with `lengths` declares a step: which rows (batch,) have not ended. One mask for each open `unroll`.
running_rows = ContextVar[tuple[Tensor, ...]]("running_rows", default=())


@contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
