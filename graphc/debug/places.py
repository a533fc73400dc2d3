"""Expanding a graph without optimising it, such that each node still knows which declared op it stands for."""

from collections import Counter
from collections.abc import Sequence

from graphc.compiler import differentiate, simplify, stabilise
from graphc.compiler.rewrite import Rule, rewrite
from graphc.graph import walk
from graphc.graph.context import Source, deriving
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor, next_serial


class Place(Source):
    """A line that also tells the declared node. The passes hand it on to whatever they derive from that node."""

    node: Tensor
    backward: bool


def _place(node: Tensor, backward: bool) -> Place:
    place = Place(*node.source)
    place.node, place.backward = node, backward
    return place


def expand_with_places(graph: Sequence[Tensor]) -> list[Tensor]:
    """The graph as `optimize=False` would compile it, with a Place as each node's source."""
    fired = Counter[str]()
    graph = rewrite(graph, (*simplify.REQUIRED, *stabilise.RULES), fired)
    graph = rewrite(walk.transform(graph, _placed), (*simplify.REQUIRED, _marking(differentiate.expansion())), fired)
    return rewrite(graph, (*simplify.REQUIRED, simplify.expansion(())), fired)


def _placed(node: Tensor, inputs: list[Tensor]) -> Tensor:
    if not inputs:
        return node
    with deriving(_place(node, backward=False)):
        return rebuild(node, *inputs)


def _marking(expansion: Rule) -> Rule:
    """`expansion`, with the nodes that it makes marked as backward."""
    made: dict[Tensor, range] = {}

    def apply(node: Tensor) -> Tensor | None:
        start, gradient = next_serial(), expansion.apply(node)
        serials = made.setdefault(node.inputs[0], range(start, next_serial()))  # a request's first result makes all

        def unmarked(x: Tensor) -> bool:
            return x.serial in serials and not getattr(x.source, "backward", False)

        for new in walk.nodes([] if gradient is None else [gradient], unmarked):
            new.source = _place(getattr(new.source, "node", new), backward=True)
        return gradient

    return Rule(expansion.name, expansion.ops, apply)
