"""`host_call`: a NumPy or Numba function of the user's as an op."""

from collections.abc import Callable
from typing import Any

from graphc.errors import DTypeError, GraphcError
from graphc.graph import tree
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_tensor
from graphc.primitives import host


def host_call(function: Callable[..., Any], *arguments: Any, like: Any) -> Any:
    """`function(*arguments)`, run on NumPy arrays in the middle of each call.

    `like` is a tensor with the result's shape and dtype, or a tuple, list or dict of them; it is not computed.
    The function should be pure: it is not called unless a result is needed. Give it a gradient with `custom_grad`.
    The numba backend runs a `numba.njit` function natively, without going back to Python.
    """
    if not callable(function):
        raise GraphcError(f"host_call needs a function, but got {function!r:.60}")
    models = tree.leaves(like)
    if not models or not all(isinstance(model, Tensor) for model in models):
        raise DTypeError(f"`like` must be a tensor for each result, such as x or gx.zeros(shape), but got {like!r:.60}")
    name = f"the host_call of {getattr(function, '__name__', type(function).__name__)}"
    return host.call(function, name, tree.map_leaves(as_tensor, arguments), like)
