"""Telling apart variables of one name and shape by how a graph uses them, so that a file gives each its own value.

A role is a Weisfeiler-Lehman label: a hash of all that lies beneath a node and all that lies above it. It ignores
sizes, numbers, views, and the order of the terms of a sum.
"""

import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from graphc.graph import sizes, walk
from graphc.graph.naming import Name, Role
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives import views
from graphc.primitives.elementwise import ADD, CAST, MULTIPLY
from graphc.primitives.leaves import INPUT
from graphc.primitives.loops import LOOP, Loop
from graphc.primitives.markers import GRADIENT, REQUIRE

_TRANSPARENT = (ADD, CAST, REQUIRE, views.BROADCAST, views.RESHAPE, views.RESIZE)
_TELLING_ATTRIBUTES = ("name", "axis", "axes", "start", "reverse")
_MODULUS = 2**64


def named(variables: Sequence[Variable], graph: Sequence[Tensor] = ()) -> dict[str, Variable]:
    """Variables by name, in the order of their declaration. Repeated names get a number, and a role in `graph`."""
    result: dict[str, Variable] = {}
    seen, roles = Counter[str](), _Roles(graph)
    for each in sorted(variables, key=lambda each: each.serial):
        name = base = each.name or ("param" if each.trainable or each.frozen else "state")
        while name in result:
            seen[base] += 1
            name = f"{base}_{seen[base]}"
        result[Name(name, base, functools.partial(roles.of, each))] = each
    return result


class _Roles:
    """The roles of a graph's variables, computed lazily since only saving and loading need them."""

    def __init__(self, graph: Sequence[Tensor]) -> None:
        self._graph = graph

    def of(self, variable: Variable) -> Role | None:
        """An optimizer's state has the role of the params that it serves."""
        known = [self._roles[each] for each in variable.serves or [variable] if each in self._roles]
        if not known:
            return None
        return Role(f"{sum(label for label, _ in known) % _MODULUS:x}", min(depth for _, depth in known))

    @functools.cached_property
    def _roles(self) -> dict[Variable, tuple[int, int]]:
        """Each variable's label and depth. Those that a loss reads go by the losses, so a new metric changes none."""
        nodes = walk.nodes(self._graph)
        requests = dict.fromkeys(node.inputs[0] for node in nodes if node.op is GRADIENT and not node.free)
        losses = [y for request in requests for y in request.inputs[: request.attrs["count"]]]
        in_losses = _labels(dict.fromkeys(losses, 0), {})
        if all(node in in_losses or node.serves for node in nodes if isinstance(node, Variable)):
            return in_losses
        backward = set(requests)
        for node in nodes:
            if not backward.isdisjoint(node.inputs):
                backward.add(node)
        forward = [x for x in self._graph if x not in backward]
        return _labels({x: 0 if losses else i for i, x in enumerate(forward)}, in_losses) | in_losses


class _Verbatim(str):
    __repr__ = str.__str__


def _hashed_form(value: Any) -> Any:
    """An attribute with a size in its canonical text: saved files hold these hashes, so printing must not matter."""
    return _Verbatim(sizes.canonical(value)) if isinstance(value, sizes.Size) else value


def _hash(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def _labels(roots: Mapping[Tensor, int], known: Mapping[Any, tuple[int, int]]) -> dict[Variable, tuple[int, int]]:
    """The label and depth of each variable beneath `roots`. Each root has a tag, and `known` labels tell more."""
    nodes = walk.nodes(roots)
    below: dict[Tensor, int] = {}
    for node in nodes:
        parts = [below[x] for x in node.inputs]
        if node.op in _TRANSPARENT:
            below[node] = sum(parts) % _MODULUS
        else:
            attributes = [_hashed_form(node.attrs.get(key)) for key in _TELLING_ATTRIBUTES]
            below[node] = _hash(node.op.name, attributes, known.get(node), sum(parts) if node.op is MULTIPLY else parts)
    above = defaultdict[Tensor, int](int, {root: _hash(tag, below[root]) for root, tag in roots.items()})
    for node in reversed(nodes):
        for position, x in enumerate(node.inputs):
            seen = above[node] % _MODULUS
            above[x] += seen if node.op in _TRANSPARENT else _hash(seen, below[node], position * (node.op != MULTIPLY))
    depths = _depths(nodes)
    return {x: (above[x] % _MODULUS, depths.get(x, 0)) for x in nodes if isinstance(x, Variable)}


def _depths(nodes: Sequence[Tensor]) -> dict[Tensor, int]:
    """For what is made of weights alone: how often the data has met weights when it first meets this."""
    loops = [Loop.of(node) for node in nodes if node.op is LOOP]
    initials = {carry: [initial] for loop in loops for carry, initial in zip(loop.carries, loop.initials)}
    nodes = walk.postorder(nodes, lambda node: initials.get(node, node.inputs))
    data: dict[Tensor, int] = {}
    weights: set[Tensor] = set()
    for node in nodes:
        if met := [data[x] for x in initials.get(node, node.inputs) if x in data]:
            data[node] = max(met) + (not weights.isdisjoint(node.inputs))
        elif node.op is INPUT or node in initials:
            data[node] = 0
        elif isinstance(node, Variable) or not weights.isdisjoint(node.inputs):
            weights.add(node)
    first: dict[Tensor, int] = {}
    for node in reversed(nodes):
        if (depth := data.get(node, first.get(node))) is not None:
            first |= {x: min(depth, first.get(x, depth)) for x in node.inputs if x in weights}
    return first
