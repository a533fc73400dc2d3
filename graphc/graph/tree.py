"""Nested tuples, lists and dicts of values. None is an empty tree."""

from collections.abc import Callable, Iterable
from typing import Any

from graphc.errors import GraphcError


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf of `tree`, with whatever stands at the same place in `others`."""
    if tree is None:
        _require_alike(all(other is None for other in others), tree, others)
        return None
    if isinstance(tree, dict):
        _require_alike(all(isinstance(o, dict) and o.keys() == tree.keys() for o in others), tree, others)
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple | list):
        _require_alike(all(isinstance(o, tuple | list) and len(o) == len(tree) for o in others), tree, others)
        items = [map_leaves(function, *group) for group in zip(tree, *others)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree, *others)


def leaves_like(tree: Any, other: Any) -> list[Any]:
    """The parts of `other` that stand where `tree` has leaves."""
    found: list[Any] = []
    map_leaves(lambda _, part: found.append(part), tree, other)
    return found


def matching_leaves(tree: Any, other: Any, problem: str) -> list[Any]:
    """The leaves of `other` in the order of those of `tree`, whose structure it must have."""
    try:
        found = leaves_like(tree, other)
        _require_alike(not any(x is None or isinstance(x, tuple | list | dict) for x in found), tree, (other,))
    except GraphcError as error:
        raise GraphcError(f"{problem}: {error}") from None
    return found


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """A tree of the same structure, with `values` as its leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def _require_alike(alike: bool, tree: Any, others: tuple[Any, ...]) -> None:
    if not alike:
        expected, found = (map_leaves(lambda _: "*", part) for part in (tree, others[0]))
        raise GraphcError(f"expected the structure {expected}, but got {found}".replace("'*'", "*"))
