"""Making part of a graph harmless whenever its result is not wanted."""

from typing import Any

import graphc as gx
from graphc.graph import tree, walk
from graphc.graph.context import deriving
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives.elementwise import CHECK
from graphc.primitives.leaves import INPUT
from graphc.primitives.markers import ATTACH, GATE, VJP


def sealed(result: Any, wanted: Tensor, start: int) -> Any:
    """The tree `result`, in which the nodes made since the serial `start` have no effect unless `wanted` holds."""

    def is_own(node: Tensor) -> bool:
        return node.serial > start and node.op is not INPUT and not isinstance(node, Variable)

    own = walk.nodes([x for x in tree.leaves(result) if isinstance(x, Tensor)], is_own)
    new: dict[Tensor, Tensor] = {}
    for node in own:
        with deriving(node.source):
            for x in node.inputs:
                if x not in new:
                    new[x] = GATE(x, wanted) if x.dtype.kind == "f" else x
            inputs = [new[x] for x in node.inputs]
            new[node] = _harmless(node, inputs, wanted)
    return tree.map_leaves(lambda x: new[x] if isinstance(x, Tensor) and is_own(x) else x, result)


def _harmless(node: Tensor, inputs: list[Tensor], wanted: Tensor) -> Tensor:
    if node.op is CHECK:
        x, ok, limit = inputs
        return gx.where(ok, rebuild(node, x, ok | ~wanted, limit), 0)
    if node.op is ATTACH:
        variable = node.inputs[1]
        return ATTACH(inputs[0], variable, gx.where(wanted, inputs[2], variable))
    if node.op is VJP:  # a gradient with respect to an outer tensor must also see its uses outside
        first = 2 * node.attrs["count"]
        pairs = zip(node.inputs[first:], inputs[first:])
        inputs = inputs[:first] + [old if new.op is GATE and new.inputs[0] is old else new for old, new in pairs]
    return walk.with_inputs(node, inputs)
