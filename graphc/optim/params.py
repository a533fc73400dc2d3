"""Which params an optimizer trains."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphc.errors import GraphcError
from graphc.graph import tree, walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives.lookups import TAKE
from graphc.primitives.loops import LOOP
from graphc.primitives.markers import ATTACH, GATE, STOP_GRADIENT, VJP
from graphc.primitives.tuples import may_be_floating


def variables_in(params: Any) -> list[Variable]:
    """Each variable once, in the order of declaration, from variables and layers in any lists and dicts."""
    found: set[Variable] = set()
    for item in tree.leaves(params):
        if isinstance(item, Variable):
            found.add(item)
        elif hasattr(item, "variables"):
            found.update(item.variables.values())
        elif hasattr(item, "__iter__") and not isinstance(item, Tensor | str) and not hasattr(item, "__array__"):
            found.update(variables_in(list(item)))
        else:
            raise GraphcError(f"expected params or layers, but got {item!r:.60}")
    return sorted(found, key=lambda each: each.serial)


def trainable(params: Any) -> list[Variable]:
    """As `variables_in`, without state and frozen params."""
    return [each for each in variables_in(params) if each.trainable]


def untrainable(metric: Tensor, why: str) -> Tensor:
    """`metric`, such that `minimize` refuses any loss that it is a term of."""
    return STOP_GRADIENT(metric, why=why)


def reaching(loss: Tensor) -> list[Variable]:
    """The params that a gradient of `loss` can flow to."""
    nodes = walk.postorder([loss], _differentiable_inputs)
    for node in nodes:
        if node.op is STOP_GRADIENT and "why" in node.attrs:
            raise GraphcError(node.attrs["why"])
    return trainable([node for node in nodes if isinstance(node, Variable)])


def looked_up(gradients: Mapping[Variable, Tensor]) -> set[Variable]:
    """The params that the graph behind their gradients reads only as the table of a lookup."""
    tables, others = set[Variable](), set[Variable]()
    for node in walk.nodes(gradients.values()):
        for x in () if node.op in (VJP, GATE) else node.inputs:
            while x.op is GATE:
                x = x.inputs[0]
            if isinstance(x, Variable):
                (tables if node.op is TAKE else others).add(x)
    return tables - others


def _differentiable_inputs(node: Tensor) -> Sequence[Tensor]:
    if node.op is STOP_GRADIENT or not (may_be_floating(node) or node.op in (LOOP, VJP)):
        return ()
    return node.inputs[:1] if node.op is ATTACH else node.inputs
