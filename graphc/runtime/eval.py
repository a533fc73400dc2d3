"""Computing tensors once, from a dict of values, without changing any variable."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphc.compiler.effects import detached
from graphc.errors import GraphcError
from graphc.graph import sizes, walk
from graphc.graph.dtypes import Array
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.primitives.leaves import INPUT
from graphc.runtime.function import compile


def resolve(outputs: Sequence[Tensor], feed: Mapping[Any, Any]) -> dict[Tensor | Size, Any]:
    """`feed`, with each name changed to the input or the size that it stands for in the graph of `outputs`."""
    inputs = [node for node in walk.nodes(outputs) if node.op is INPUT]
    by_name = {x.name: x for x in inputs}
    resolved: dict[Tensor | Size, Any] = {}
    for key, value in feed.items():
        if not isinstance(key, str):
            resolved[key] = value
        elif key in by_name:
            resolved[by_name[key]] = value
        elif sizes.is_dim(value):
            resolved[sizes.named(key)] = value
    for x in inputs:
        if x not in resolved:
            raise GraphcError(f"a value is needed for {x!r}, but got values for {list(feed)}")
    return resolved


def values_of(outputs: Sequence[Tensor], feed: Mapping[Any, Any]) -> list[Array]:
    """The values of `outputs` on the reference backend. Random nodes draw what a function's first call does."""
    graph = detached(outputs)
    resolved = resolve(graph, feed)
    values: list[Array] = compile(list(resolved), graph, backend="numpy")(*resolved.values())
    return values


Tensor._evaluator = values_of
