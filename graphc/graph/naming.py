"""The names that graphc gives to variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Role(NamedTuple):
    """What a variable does in a graph, whatever the order of declaration."""

    digest: str  # of the whole graph, as seen from the variable
    depth: int  # the layers of weights that data passes before it meets the variable


class Name(str):
    """A key of `.variables`. Unlike a name that a user has typed, it may fit several variables in a file.

    `base` is the name without the number that tells repeated ones apart.
    """

    base: str
    role: Callable[[], Role | None]

    def __new__(cls, text: str, base: str | None = None, role: Callable[[], Role | None] = lambda: None) -> Name:
        name = super().__new__(cls, text)
        name.base, name.role = str(text) if base is None else base, role
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return Name, (str(self), self.base)
