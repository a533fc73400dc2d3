"""The one driver that applies rewrite rules, and shares equal nodes as it goes."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from graphc.graph import walk
from graphc.graph.context import Source, deriving
from graphc.graph.primitive import Primitive
from graphc.graph.tensor import Tensor
from graphc.graph.variable import VARIABLE
from graphc.primitives.leaves import INPUT, LITERAL


@dataclass(frozen=True)
class Rule:
    """`apply` gets a node whose inputs have been rewritten, and gives a better one, or None."""

    name: str
    ops: tuple[Primitive, ...]
    apply: Callable[[Tensor], Tensor | None]


# A rewrite that has to see the whole graph. It gives the nodes to replace, with their replacements.
GraphPass = Callable[[Sequence[Tensor]], Mapping[Tensor, Tensor]]


def rule(*ops: Primitive) -> Callable[[Callable[[Tensor], Tensor | None]], Rule]:
    """Make a function into a rule for nodes of `ops`, or for every node if none are given."""
    return lambda apply: Rule(apply.__name__, ops, apply)


class Rewrites(Counter[str]):
    """A count of each rule's uses that also keeps the `lines` of the nodes that it replaced."""

    @functools.cached_property
    def lines(self) -> dict[str, set[Source]]:
        return {}


def _note(fired: Counter[str], name: str, node: Tensor) -> None:
    fired[name] += 1
    if isinstance(fired, Rewrites):
        fired.lines.setdefault(name, set()).add(node.source)


def _identity(node: Tensor) -> Hashable:
    if node.op is INPUT or node.op is VARIABLE:
        return id(node)
    if node.op is LITERAL:
        return repr(node.attrs["value"]), node.dtype  # as text, so that -0.0 is not 0.0, and NaN is NaN
    return node.op, *map(id, node.inputs), *sorted(node.attrs.items())


class _Driver:
    def __init__(self, rules: Sequence[Rule], fired: Counter[str], chosen: Mapping[Tensor, Tensor]) -> None:
        self.chosen = chosen
        self.fired = fired
        self.rules: dict[Primitive, list[Rule]] = defaultdict(list)
        self.all_rules = rules
        self.done: dict[Tensor, Tensor] = {}
        self.shared: dict[Hashable, Tensor] = {}
        self.waiting: dict[Tensor, Tensor] = {}  # a node -> its replacement, which is still being rewritten

    def run(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        stack = list(reversed(outputs))
        while stack:
            node = stack[-1]
            if node in self.done:
                stack.pop()
            elif node in self.waiting:
                self.done[node] = self.done[self.waiting.pop(node)]
            elif node in self.chosen:
                self.waiting[node] = self.chosen[node]
                stack.append(self.chosen[node])
            elif missing := [x for x in node.inputs if x not in self.done]:
                stack.extend(reversed(missing))
            elif (better := self._improve(node)) is node:
                self.done[node] = node
            else:
                self.waiting[node] = better
                stack.append(better)
        return [self.done[output] for output in outputs]

    def _improve(self, node: Tensor) -> Tensor:
        current = walk.with_inputs(node, [self.done[x] for x in node.inputs])
        current = self.shared.setdefault(_identity(current), current)
        if current is not node:
            return current
        if node.op not in self.rules:
            self.rules[node.op] = [each for each in self.all_rules if not each.ops or node.op in each.ops]
        with deriving(node.source):
            for each in self.rules[node.op]:
                if (better := each.apply(node)) is not None:
                    assert (better.shape, better.dtype) == (node.shape, node.dtype), (each.name, node, better)
                    _note(self.fired, each.name, node)
                    return better
        return node


def rewrite(
    outputs: Sequence[Tensor], rules: Sequence[Rule], fired: Counter[str], graph_pass: GraphPass | None = None
) -> list[Tensor]:
    """Apply `graph_pass` once, and `rules` from the leaves up until none matches. `fired` counts their uses."""
    chosen: Mapping[Tensor, Tensor] = {}
    if graph_pass is not None:
        chosen = graph_pass(outputs)
        for node in chosen:
            _note(fired, graph_pass.__name__, node)
    return _Driver(rules, fired, chosen).run(outputs)
