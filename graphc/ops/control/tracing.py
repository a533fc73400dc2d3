"""Making a loop from a Python function of one step."""

from collections.abc import Callable
from typing import Any

from graphc.errors import DTypeError
from graphc.graph import context, dtypes, streams, tree
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.ops import operands
from graphc.ops.elementwise import where
from graphc.ops.operands import as_tensor
from graphc.ops.scalars import has_own_type
from graphc.primitives.elementwise import cast
from graphc.primitives.loops import AT, FINAL, STACK, Loop, Mode, new_argument, new_index, scope_of

# (step index, carry, x) -> (carry, y)
Body = Callable[[Tensor, Any, Any], tuple[Any, Any]]


def trace_loop(
    body: Body, init: Any, xs: Any, length: Dim, reverse: bool = False, mode: Mode = Mode.PLAIN, widen: bool = False
) -> tuple[Any, Any]:
    """The last carry and the stacked outputs. `xs` holds tensors of that length.

    A Python 0 that meets floats becomes a float, as in a plain loop. With `widen`, so does a tensor.
    """
    given = tree.leaves(init)
    initials = [as_tensor(value) for value in given]
    rewind_draws = streams.bookmark()
    while True:
        index = new_index(length, mode)
        carries = [new_argument(scope_of(index), x.shape, x.dtype) for x in initials]
        with context.tracing(index):
            carry = tree.refill(init, carries)
            following, ys = body(index, carry, tree.map_leaves(lambda x, index=index: AT(x, index), xs))
            nexts, ys = _like_carry(following, carry, "a scan's step"), tree.map_leaves(as_tensor, ys)
        widened = [_widened(*group, widen) for group in zip(given, initials, nexts)]
        if all(new is old for new, old in zip(widened, initials)):
            break
        initials = widened
        rewind_draws()
    with context.tracing(index):
        nexts = [cast(value, carry.dtype) for value, carry in zip(nexts, carries)]
    loop = Loop(index, carries, initials, nexts, reverse).node()
    return tree.refill(init, (FINAL(loop, x) for x in carries)), tree.map_leaves(lambda y: STACK(loop, y), ys)


def keep_if(wanted: Tensor, new: Any, old: Any, what: str) -> Any:
    """The carry `new`, which `what` returned, if the scalar `wanted` holds; otherwise `old`."""
    return tree.refill(old, (where(wanted, *pair) for pair in zip(_like_carry(new, old, what), tree.leaves(old))))


def _like_carry(new: Any, old: Any, what: str) -> list[Tensor]:
    parts = tree.matching_leaves(old, new, f"{what} must return a carry like `init`")
    nexts = []
    for part, carry in zip(parts, tree.leaves(old)):
        value = part if has_own_type(part) else operands.promote(part, carry)[0]
        problem = f"the carry starts with the shape {carry.shape}, but {what} returns {value.shape}"
        nexts.append(operands.conform(value, carry.shape, problem))
    return nexts


def _widened(given: Any, initial: Tensor, following: Tensor, widen: bool) -> Tensor:
    """The initial value in a type that holds what the step returns."""
    dtype = dtypes.widest([initial.dtype, following.dtype])
    if has_own_type(given) and not widen and initial.dtype != following.dtype and dtype.kind == "f":
        raise DTypeError(
            f"a loop's carry starts as {initial.dtype}, but the step returns {following.dtype}: "
            "give the initial value that dtype, or use .astype"
        )
    return initial if dtype == initial.dtype else as_tensor(given, dtype)
