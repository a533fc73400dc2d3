"""`cond` and `while_loop`: computing a value, and keeping it only if a condition holds."""

from collections.abc import Callable, Sequence
from typing import Any

from graphc.errors import DTypeError, ShapeError
from graphc.graph import tree
from graphc.graph.dtypes import BOOL
from graphc.graph.tensor import Tensor, next_serial
from graphc.ops import operands
from graphc.ops.control.closures import predicated
from graphc.ops.control.scan import scan
from graphc.ops.control.tracing import keep_if
from graphc.ops.elementwise import where
from graphc.ops.operands import as_tensor


def cond(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *arguments: Any) -> Any:
    """`if_true(*arguments)` if the scalar `condition` holds, else `if_false(*arguments)`.

    Both are computed, but the one that is not taken raises no error and adds nothing to any gradient.
    """
    holds = _as_condition(condition, "cond")
    first, second = (_when(wanted, branch, arguments) for wanted, branch in ((holds, if_true), (~holds, if_false)))
    others = tree.matching_leaves(first, second, "the branches of cond must agree")
    pairs = (operands.promote(*pair) for pair in zip(tree.leaves(first), others))
    return tree.refill(first, (where(holds, *operands.same_shape(pair, "cond")) for pair in pairs))


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: Any) -> Any:
    """Repeat `carry = body(carry)` while `condition(carry)` holds, at most `max_steps` times; give the last carry.

    Once the condition has failed, `body` raises no error and adds nothing to any gradient.
    """

    def step(state: tuple[Tensor, Any], _: None) -> tuple[Any, None]:
        running, carry = state
        running = running & _as_condition(_when(running, condition, [carry]), "while_loop")
        return (running, keep_if(running, _when(running, body, [carry]), carry, "while_loop's body")), None

    return scan(step, (True, init), length=operands.as_dim(max_steps))[0][1]


def _as_condition(value: Any, what: str) -> Tensor:
    tensor = as_tensor(value)
    if tensor.dtype != BOOL:
        raise DTypeError(f"{what} needs a boolean condition, but got {tensor.dtype}: compare it with something")
    if tensor.ndim:
        raise ShapeError(
            f"{what} needs a scalar condition, but got the shape {tensor.shape}: "
            "use gx.any or gx.all, or gx.where to choose element by element"
        )
    return tensor


def _when(wanted: Tensor, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    start = next_serial()
    return predicated(function(*arguments), start, wanted)
