"""The base of all layers."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from graphc.graph.variable import Variable

_frozen: set[int] = set()  # the serials of frozen params, which otherwise look like state


class Layer:
    """Something that owns variables: those in its attributes, and in the layers, lists and dicts there."""

    @property
    def variables(self) -> dict[str, Variable]:
        """Params and state by dotted name. One that is shared has only its first name."""
        return dict(_found(self, (), set()))

    def freeze(self) -> Self:
        """Leave this layer's params out of every later `minimize`."""
        for variable in self.variables.values():
            if variable.trainable:
                variable.trainable = False
                _frozen.add(variable.serial)
        return self

    def unfreeze(self) -> Self:
        for variable in self.variables.values():
            variable.trainable |= variable.serial in _frozen
        return self


def _found(item: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[str, Variable]]:
    if id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, Variable):
        yield ".".join(map(str, path)), item
    elif isinstance(item, Layer | Mapping | list | tuple):
        members = vars(item) if isinstance(item, Layer) else item
        for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            yield from _found(member, (*path, key), seen)
