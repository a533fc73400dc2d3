"""Computing a body value for all steps of its loop at once."""

from collections import ChainMap
from collections.abc import Sequence

from graphc.graph import walk
from graphc.graph.context import deriving
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor
from graphc.primitives import views
from graphc.primitives.leaves import IOTA
from graphc.primitives.loops import AT, LOOP, STACK, Loop, lets_work_leave, level, new_argument, scope_of


def own_step(node: Tensor) -> Tensor | None:
    """The index of the innermost loop around `node`, if `node` may be computed for all its steps at once."""
    scope = level(node)
    own = [argument for argument in node.free if scope_of(argument) == scope]
    return own[0] if len(own) == 1 and lets_work_leave(own[0]) else None


def for_all_steps(node: Tensor, step: Tensor, known: dict[Tensor, Tensor] | None = None) -> Tensor | None:
    """`node` with a leading axis in place of `step`; None if it needs an op that cannot be batched.

    `known` holds the values of this loop's body that have been batched before, and gets those that are now.
    """
    length, known = step.attrs["length"], {} if known is None else known
    inner = walk.nodes([node], lambda x: level(x) >= scope_of(step) and x not in known)
    if any(x.op is LOOP and Loop.of(x).is_conditional for x in inner):  # each step has its own condition
        return None
    moving = _moving_arguments(inner, step)
    batched = ChainMap({step: IOTA(size=length)}, known)

    def of(x: Tensor) -> Tensor:
        return batched[x] if x in batched else views.broadcast(x, (length, *x.shape))

    for x in inner:
        if x is step or (x.free.isdisjoint(moving) and x.op is not LOOP):
            continue
        with deriving(x.source):
            if x in moving:
                batched[x] = new_argument(scope_of(x), (length, *x.shape), x.dtype)
            elif x.op is AT and x.inputs[1] is step:
                batched[x] = x.inputs[0]
            elif x.op is LOOP:
                batched[x] = rebuild(x, x.inputs[0], *map(of, x.inputs[1:]))
            elif x.op.kind == "loop":
                result = x.op(batched.get(x.inputs[0], x.inputs[0]), of(x.inputs[1]))
                batched[x] = views.move_axis(result, 1, 0) if x.op is STACK else result
            elif x.op.batch is None:
                return None
            else:
                batched[x] = x.op.batch(x, *map(of, x.inputs))
    known.update((x, batched[x]) for x in inner if level(x) == scope_of(step) and x.op is not LOOP)
    return of(node)


def _moving_arguments(inner: Sequence[Tensor], step: Tensor) -> set[Tensor]:
    """`step`, and the carries of the loops inside its loop: those get the new axis too."""
    return {step, *(carry for x in inner if x.op is LOOP for carry in Loop.of(x).carries)}
