"""A function's inputs: matching a call's arguments to them, and binding the named sizes."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.graph import sizes
from graphc.graph.context import Source
from graphc.graph.sizes import Dim, Size
from graphc.graph.tensor import Tensor
from graphc.primitives.leaves import INPUT
from graphc.primitives.loops import LOOP, Loop
from graphc.primitives.markers import REQUIRE, SizeCheck


def _bare_name(dim: Dim) -> str | None:
    return next((name for name in sizes.names(dim) if dim == sizes.named(name)), None)


def name_of(item: Any) -> str:
    name = item.name if isinstance(item, Tensor) and item.op is INPUT else None
    name = _bare_name(item) if isinstance(item, Size) else name
    if name is None:
        raise GraphcError(f"a function's inputs must come from gx.input or gx.size, but got {item!r}")
    return name


class Signature:
    def __init__(self, inputs: Sequence[Tensor | Size], nodes: Sequence[Tensor]) -> None:
        self.inputs = list(inputs)
        self.names = [name_of(item) for item in inputs]
        self.tensors = [item for item in inputs if isinstance(item, Tensor)]
        self.checks = [node for node in nodes if node.op is REQUIRE]
        self.dims = {  # each named size, with the first line that has it
            dim: node.source
            for node in reversed(nodes)
            for dim in ([Loop.of(node).length] if node.op is LOOP else node.shape)
            if isinstance(dim, Size)
        }
        self.signs = [
            (SizeCheck(dim, 0, False, f"the size {dim} is negative", ShapeError), source)
            for dim, source in self.dims.items()
            if not sizes.is_nonnegative(dim)
        ]
        self._require_complete(nodes)

    def _require_complete(self, nodes: Sequence[Tensor]) -> None:
        for name, count in Counter(self.names).items():
            if count > 1:
                raise GraphcError(f"two inputs are named {name!r}")
        listed = set(self.tensors)
        given = {_bare_name(dim) for item in self.inputs for dim in _shape_of(item)}
        for node in [*self.tensors, *nodes]:
            if node.op is INPUT and node not in listed:
                raise GraphcError(f"the outputs need {node!r}, which is not among the function's inputs")
            if missing := sizes.names(*sizes.dims_in(tuple(node.attrs.values()))) - given:
                name = min(missing)
                raise ShapeError(
                    f"no input gives the size {name!r}, which is used at {node.source}: "
                    f"list gx.size({name!r}) among the function's inputs"
                )

    def arrange(self, positional: Sequence[Any], by_name: Mapping[str, Any]) -> list[Any]:
        """One argument for each input, in order."""
        rest = self.names[len(positional) :]
        if len(positional) > len(self.names) or set(by_name) != set(rest):
            got = ", ".join([f"{len(positional)} by position", *by_name])
            raise GraphcError(f"the function takes ({', '.join(self.names)}), but got {got}")
        return [*positional, *(by_name[name] for name in rest)]

    def bind(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """The value of each named size, given each input's shape. A size input has the shape `(value,)`."""
        bound: dict[str, int] = {}
        origins: dict[str, str] = {}
        for item, name, shape in zip(self.inputs, self.names, shapes):
            for size, value in zip(map(_bare_name, _shape_of(item)), shape):
                if size is not None and size not in bound:
                    bound[size], origins[size] = value, name
        for item, name, shape in zip(self.inputs, self.names, shapes):
            declared = _shape_of(item)
            if tuple(sizes.substitute(dim, bound) for dim in declared) != shape:
                others = sorted(n for n in sizes.names(*declared) if n in bound and origins[n] != name)
                reasons = "".join(f"; {n} is {bound[n]} in the input {origins[n]!r}" for n in others)
                if isinstance(item, Size):
                    raise ShapeError(f"the size {name!r} is given as {shape[0]}{reasons}")
                problem = f"the input {name!r} needs the shape {declared}, but got {shape}"
                raise ShapeError(f"{problem}{reasons} (declared at {item.source})")
        for node in self.checks:
            _require(node.attrs["check"], node.source, bound)
        for check, source in self.signs:
            _require(check, source, bound)
        return bound

    def equalities(self, known: Mapping[str, Dim]) -> dict[str, Dim]:
        """`known`, and every other name that the checks tie to a literal or to other names."""
        known = dict(known)
        for left, right, equal, *_ in (node.attrs["check"] for node in self.checks):
            pair = [sizes.substitute(side, known, smallest=1) for side in (left, right)]
            for side, other in (pair, pair[::-1]) if equal else ():
                name = _bare_name(side)
                if name is not None and name not in sizes.names(other):
                    known = {key: sizes.substitute(dim, {name: other}) for key, dim in known.items()} | {name: other}
                    break
        return known

    def degenerate(self, bound: Mapping[str, int]) -> dict[str, int]:
        """The names behind any size that is 0. They are compiled as literals, so that empty work drops out."""
        zeros = {name: 0 for name, value in bound.items() if value == 0}
        empty = [sizes.substitute(dim, zeros, smallest=1) for dim in self.dims if sizes.evaluate(dim, bound) == 0]
        return {name: bound[name] for name in sorted(sizes.names(*empty) | set(zeros))}


def _shape_of(item: Tensor | Size) -> sizes.Shape:
    return item.shape if isinstance(item, Tensor) else (item,)


def _require(check: SizeCheck, source: Source, bound: Mapping[str, int]) -> None:
    left, right, equal, problem, error = check
    excess = sizes.evaluate(left, bound) - sizes.evaluate(right, bound)
    if excess < 0 or (equal and excess):
        values = ", ".join(f"{name} = {bound[name]}" for name in sorted(sizes.names(left, right)))
        raise error(f"{problem}, with {values} (at {source})")


def size_argument(value: Any, name: str) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise DTypeError(f"the size {name!r} must be an int, but got {value!r:.60}") from None
    if size < 0:
        raise ShapeError(f"the size {name!r} cannot be negative, but got {size}")
    return size
