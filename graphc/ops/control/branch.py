"""`cond` and `while_loop`, declared as work that is kept only if a condition holds. The compiler skips the rest."""

from collections.abc import Callable, Sequence
from typing import Any

from graphc.errors import DTypeError, ShapeError
from graphc.graph import context, tree
from graphc.graph.dtypes import BOOL
from graphc.graph.tensor import Tensor, next_serial
from graphc.ops import operands
from graphc.ops.control.closures import predicated
from graphc.ops.control.tracing import keep_if, trace_loop
from graphc.ops.elementwise import where
from graphc.ops.operands import as_tensor
from graphc.primitives.loops import FINAL, Loop, Mode


def cond(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *arguments: Any) -> Any:
    """`if_true(*arguments)` if the scalar `condition` holds, else `if_false(*arguments)`.

    The one that is not taken costs nothing, raises no error and adds nothing to any gradient. Under `vmap` both are
    computed, and each lane selects its own.
    """
    holds = _as_condition(condition, "cond")
    sides, may_skip = ((holds, if_true), (~holds, if_false)), not context.current.maps
    first, second = (_when(wanted, branch, arguments, may_skip) for wanted, branch in sides)
    others = tree.matching_leaves(first, second, "the branches of cond must agree")
    pairs = (operands.promote(*pair) for pair in zip(tree.leaves(first), others))
    return tree.refill(first, (where(holds, *operands.same_shape(pair, "cond")) for pair in pairs))


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: Any) -> Any:
    """Repeat `carry = body(carry)` while `condition(carry)` holds, at most `max_steps` times; give the last carry.

    It costs the steps that it takes, also under a gradient. After the last, neither function raises an error or adds
    to any gradient.
    """
    (length,) = operands.as_shape((max_steps,))

    def goes_on(allowed: Tensor, carry: Any) -> Tensor:
        return allowed & _as_condition(_when(allowed, condition, [carry]), "while_loop")

    def step(index: Tensor, state: tuple[Tensor, Any], _: None) -> tuple[Any, None]:
        running, carry = state
        with context.at_step(index):
            carry = keep_if(running, _when(running, body, [carry]), carry, "while_loop's body")
            return (goes_on(running & (index + 1 < length), carry), carry), None

    mode = Mode.MAPPED if context.current.maps else Mode.LATCHED
    loop = Loop.of(trace_loop(step, (True, init), None, length, mode=mode)[0][0].inputs[0])
    _, *initials = loop.initials  # only now are their types known
    first = goes_on(as_tensor(length) > 0, tree.refill(init, initials))
    header = loop._replace(initials=[first, *initials]).node()
    return tree.refill(init, (FINAL(header, carry) for carry in loop.carries[1:]))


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


def _when(wanted: Tensor, function: Callable[..., Any], arguments: Sequence[Any], may_skip: bool = False) -> Any:
    start = next_serial()
    return predicated(function(*arguments), start, wanted, may_skip)
