"""`scan`, the one loop, and `vmap`, which is a scan without a carry."""

from collections.abc import Callable
from typing import Any

from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.graph import context, dtypes, tree
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.ops import operands
from graphc.ops.operands import as_tensor
from graphc.primitives import views
from graphc.primitives.elementwise import cast
from graphc.primitives.loops import AT, FINAL, STACK, Loop, new_argument, new_index, scope_of

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(step: Step, init: Any, xs: Any = None, length: Any = None, reverse: bool = False) -> tuple[Any, Any]:
    """Run `step(carry, x) -> (carry, y)` along axis 0 of `xs`, and return `(last_carry, ys)`.

    Each of them may be a nested tuple, list or dict, or None. `step` may use any other tensor.
    """
    sequences, length = _sequences(tree.leaves(xs), length)
    given = tree.leaves(init)
    initials = [as_tensor(value) for value in given]
    while True:
        index = new_index(length)
        carries = [new_argument(scope_of(index), x.shape, x.dtype) for x in initials]
        with context.tracing(index):
            result = step(tree.refill(init, carries), tree.refill(xs, (AT(x, index) for x in sequences)))
            nexts, ys = _unpack(result, init, carries)
        widened = [_widened(*group) for group in zip(given, initials, nexts)]
        if all(new is old for new, old in zip(widened, initials)):
            break
        initials = widened  # a Python 0 that meets floats is a float, as it would be in a plain loop
    with context.tracing(index):
        nexts = [cast(value, carry.dtype) for value, carry in zip(nexts, carries)]
    loop = Loop(index, carries, initials, nexts, bool(reverse)).node()
    return tree.refill(init, (FINAL(loop, x) for x in carries)), tree.map_leaves(lambda y: STACK(loop, y), ys)


def _sequences(given: list[Any], length: Any) -> tuple[list[Tensor], Dim]:
    sequences = [as_tensor(x) for x in given]
    if any(x.ndim == 0 for x in sequences):
        raise ShapeError("scan runs along axis 0 of `xs`, but got a scalar: pass a sequence as one array")
    lengths = [x.shape[0] for x in sequences] + ([] if length is None else [*operands.as_shape(length)])
    if not lengths:
        raise GraphcError("scan needs `xs` or `length`")
    agreed = operands.agreed_size(lengths)
    problem = f"scan needs sequences of one length, but got {' and '.join(map(str, lengths))}"
    sequences = [operands.conform(x, (agreed, *x.shape[1:]), problem) for x in sequences]
    return [operands.require(x, lengths[-1], agreed, problem) for x in sequences], agreed


def _unpack(result: Any, init: Any, carries: list[Tensor]) -> tuple[list[Tensor], Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise GraphcError(f"a scan's step must return (carry, y), but returned {result!r:.100}")
    try:
        parts = tree.leaves_like(init, result[0])
    except GraphcError as error:
        raise GraphcError(f"a scan's step must return a carry like `init`: {error}") from None
    nexts = []
    for part, carry in zip(parts, carries):
        if part is None or isinstance(part, tuple | list | dict):
            raise GraphcError(f"a scan's step must return a carry like `init`: expected a tensor, got {part!r}")
        value = part if isinstance(part, Tensor) else operands.promote(part, carry)[0]
        problem = f"a scan's carry starts with the shape {carry.shape}, but the step returns {value.shape}"
        nexts.append(operands.conform(value, carry.shape, problem))
    return nexts, tree.map_leaves(as_tensor, result[1])


def _widened(given: Any, initial: Tensor, following: Tensor) -> Tensor:
    """The initial value in a type that holds what the step returns."""
    dtype = dtypes.widest([initial.dtype, following.dtype])
    if isinstance(given, Tensor) and initial.dtype != following.dtype and "f" in (dtype.kind, given.dtype.kind):
        raise DTypeError(
            f"a scan's carry starts as {initial.dtype}, but the step returns {following.dtype}: "
            "give the initial value that dtype, or use .astype"
        )
    return initial if dtype == initial.dtype else as_tensor(given, dtype)


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: int = 0) -> Callable[..., Any]:
    """`function`, applied to every element along an axis of its arguments at once.

    `in_axes` is one axis, or one for each argument; None passes that argument whole.
    """

    def to_front(x: Any, axis: int) -> Tensor:
        x = as_tensor(x)
        return views.move_axis(x, operands.as_axis(axis, x.ndim), 0)

    def mapped(*arguments: Any) -> Any:
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(arguments)
        if len(axes) != len(arguments) or all(axis is None for axis in axes):
            raise GraphcError(f"vmap's in_axes {in_axes} must map over some of the {len(arguments)} arguments")
        xs = {
            i: tree.map_leaves(lambda x, axis=axis: to_front(x, axis), arguments[i])
            for i, axis in enumerate(axes)
            if axis is not None
        }
        _, ys = scan(lambda _, x: (None, function(*(x.get(i, a) for i, a in enumerate(arguments)))), None, xs)
        return tree.map_leaves(lambda y: views.move_axis(y, 0, operands.as_axis(out_axes, y.ndim)), ys)

    return mapped
