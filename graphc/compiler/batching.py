"""Computing a body value for all steps of its loop at once."""

from collections.abc import Sequence

from graphc.graph import walk
from graphc.graph.context import deriving
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor
from graphc.primitives import views
from graphc.primitives.leaves import IOTA
from graphc.primitives.loops import AT, LOOP, STACK, Loop, level, new_argument, scope_of


def own_step(node: Tensor) -> Tensor | None:
    """The index of the innermost loop around `node`, if it depends on none of that loop's carries."""
    scope = level(node)
    own = [argument for argument in node.free if scope_of(argument) == scope]
    return own[0] if len(own) == 1 and "length" in own[0].attrs else None


def for_all_steps(node: Tensor, step: Tensor) -> Tensor | None:
    """`node` with a leading axis in place of `step`; None if it needs an op that cannot be batched."""
    length = step.attrs["length"]
    inner = walk.nodes([node], lambda x: level(x) >= scope_of(step))
    moving = _moving_arguments(inner, step)
    batched = {step: IOTA(size=length)}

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
    return of(node)


def _moving_arguments(inner: Sequence[Tensor], step: Tensor) -> set[Tensor]:
    """`step`, and the carries of the loops inside its loop: those get the new axis too."""
    return {step, *(carry for x in inner if x.op is LOOP for carry in Loop.of(x).carries)}
