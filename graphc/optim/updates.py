"""What an optimizer returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphc.errors import GraphcError
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable


class Updates(dict[Variable, Tensor]):
    """Next values by variable. Merging with `|` raises where a plain dict would drop one of two updates."""

    def __ior__(self, other: Mapping[Any, Any]) -> Updates:  # type: ignore[override]
        for variable in other:
            if variable in self:
                raise GraphcError(f"{variable!r} would be updated twice")
        self.update(other)
        return self

    def __or__(self, other: Mapping[Any, Any]) -> Updates:  # type: ignore[override]
        return Updates(self).__ior__(other)

    def __ror__(self, other: Mapping[Any, Any]) -> Updates:  # type: ignore[override]
        return Updates(other).__ior__(self)
