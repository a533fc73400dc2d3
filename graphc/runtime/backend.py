"""What a backend is given, what it must provide, and how one is found by name."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

from graphc.compiler.optimized import OptimizedGraph
from graphc.errors import GraphcError
from graphc.runtime.capacities import Capacities

if TYPE_CHECKING:
    from graphc.program.program import Program

BUILT_IN = ("numpy", "numba", "cupy")


@dataclass(eq=False)
class Compilation(OptimizedGraph):
    """What a backend is to compile: the graph, the options of `compile`, and the Program if it wants one."""

    threads: int | None
    precision: str
    optimize: bool

    @functools.cached_property
    def capacities(self) -> Capacities:
        """The sizes that the runtime chooses for `while_loop`s. `bind` gets them with the others."""
        return Capacities([*self.outputs, *self.updates.values()])

    @functools.cached_property
    def program(self) -> Program:
        """The graph lowered to kernels and loops, at first use."""
        from graphc.program.lower import lower  # imported late, since the numpy backend needs no Program

        return lower(self)


# One call: an array for each input, of the right dtype and shape, to a new array for each output.
Run = Callable[[Sequence[Any]], list[Any]]


class Executor(Protocol):
    """A compiled Compilation. Calls hold their variables, may overlap, and commit every update or none.

    It may also have a static `convert(value, dtype, what)`, which replaces `dtypes.convert` for inputs that are
    not NumPy arrays of the right dtype, so that arrays on a device can stay there.
    """

    precisions: tuple[str, ...]

    def __init__(self, step: Compilation) -> None: ...

    def bind(self, sizes: Mapping[str, int]) -> Run:
        """Prepare for calls with these values of the named sizes."""


def find(name: str) -> type[Executor]:
    if name in BUILT_IN:  # by import, so that a bare checkout works too
        return cast("type[Executor]", importlib.import_module(f"graphc_backends.{name}").Executor)
    from importlib import metadata  # slow to import, and seldom needed

    installed = metadata.entry_points(group="graphc.backends")
    if name not in installed.names:
        known = ", ".join(sorted({*BUILT_IN, *installed.names}))
        raise GraphcError(f"there is no backend {name!r}: choose one of {known}")
    return cast("type[Executor]", installed[name].load())
