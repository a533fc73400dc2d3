"""Getting between a traced function and the tensors that it closes over."""

from collections.abc import Callable
from typing import Any

from graphc import ops
from graphc.graph import tree, walk
from graphc.graph.context import deriving
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives.elementwise import CHECK
from graphc.primitives.host import HOST_CALL, call_only_if
from graphc.primitives.leaves import INPUT
from graphc.primitives.markers import ATTACH, BRANCH, GATE, VJP


def rewired(
    result: Any,
    start: int,
    wrap: Callable[[Tensor], Tensor],
    change: Callable[[Tensor, list[Tensor]], Tensor] = walk.with_inputs,
) -> Any:
    """The tree `result`, reading each floating tensor from before the serial `start` through `wrap`.

    `change` gets each later node with its new inputs.
    """

    def is_own(node: Tensor) -> bool:
        return node.serial > start and node.op is not INPUT and not isinstance(node, Variable)

    new: dict[Tensor, Tensor] = {}

    def of(x: Tensor) -> Tensor:
        if x not in new:
            new[x] = wrap(x) if x.dtype.kind == "f" else x
        return new[x]

    for node in walk.nodes([x for x in tree.leaves(result) if isinstance(x, Tensor)], is_own):
        with deriving(node.source):
            inputs = [of(x) for x in node.inputs]
            if node.op is VJP:  # a gradient with respect to an outer tensor also counts its uses outside
                first = 2 * node.attrs["count"]
                inputs[first:] = [of(x) if is_own(x) else x for x in node.inputs[first:]]
            new[node] = change(node, inputs)
    return tree.map_leaves(lambda x: of(x) if isinstance(x, Tensor) else x, result)


def predicated(result: Any, start: int, wanted: Tensor, may_skip: bool = False) -> Any:
    """`result`, such that the nodes made since the serial `start` have no effect unless `wanted` holds.

    Their checks pass, their updates do not count, and no gradient leaves them. With `may_skip`, nothing uses `result`
    in that case, so the compiler need not compute them at all.
    """
    token = object()

    def marked(x: Any) -> Any:
        return BRANCH(x, wanted, branch=token) if may_skip and isinstance(x, Tensor) else x

    def harmless(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is CHECK:
            x, ok, limit = inputs
            return ops.where(ok, rebuild(node, x, ok | ~wanted, limit), 0)
        if node.op is HOST_CALL:
            return call_only_if(wanted, node, inputs)
        if node.op is ATTACH:
            return rebuild(node, inputs[0], node.inputs[1], marked(inputs[2]), inputs[3] & wanted)
        return walk.with_inputs(node, inputs)

    return tree.map_leaves(marked, rewired(result, start, lambda x: GATE(x, wanted), harmless))
