"""The base of all layers, and the names of their variables."""

import functools
import inspect
import itertools
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, Self, SupportsIndex

from graphc.errors import GraphcError
from graphc.graph.layers import holders
from graphc.graph.layers.copying import deep_copy
from graphc.graph.layers.holders import Captured, Path
from graphc.graph.naming import Name
from graphc.graph.variable import Variable


class Layer:
    """Something that owns variables: those in its attributes, and in the containers, objects and functions there."""

    __deepcopy__ = deep_copy

    @property
    def variables(self) -> dict[str, Variable]:
        """Params and state by dotted name. One that is shared has only its first name."""
        direct = direct_paths(self)
        indirect = _indirect_paths(self, direct)
        owners = {_dotted(path): each for each, path in (indirect | direct).items()}
        found: dict[str, Variable] = {}
        for each, path in (direct | indirect).items():
            name = _dotted(path) if owners[_dotted(path)] is each else _subscripted(path)
            if found.setdefault(Name(name), each) is not each:
                raise GraphcError(f"two variables of this {type(self).__name__} are named {name!r}: rename one")
        return found

    def freeze(self) -> Self:
        """Leave this layer's params out of every later `minimize`."""
        for variable in self.variables.values():
            if variable.trainable:
                variable.trainable, variable.frozen = False, True
        return self

    def unfreeze(self) -> Self:
        """Undo `freeze`. State stays untrained."""
        for variable in self.variables.values():
            if variable.frozen:
                variable.trainable, variable.frozen = True, False
        return self


class Wrapped(Layer):
    """`transform(function)`, with the variables, attributes and signature of `function`. It can decorate a method."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], transform: Callable[[Any], Callable[..., Any]]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._transform = transform

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._transform(self.__wrapped__)(*arguments, **options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """As a decorator, this has taken its function's name, so it is pickled by that name, as functions are."""
        name = vars(self).get("__qualname__", "")
        with suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return str(name)
        return super().__reduce_ex__(protocol)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        is_method = instance is not None and isinstance(inspect.unwrap(self), FunctionType)
        return MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `copy` and `pickle` ask an empty instance for these
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


def direct_paths(layer: Layer) -> dict[Variable, Path]:
    """The variables in attributes, lists and dicts alone. These paths name a variable in preference to any other."""
    return dict(_direct(layer, (), set()))


def _direct(item: Any, path: Path, seen: set[int]) -> Iterator[tuple[Variable, Path]]:
    if id(item) in seen or isinstance(item, Wrapped):
        return
    seen.add(id(item))
    if isinstance(item, Variable):
        yield item, path
    elif isinstance(item, Layer | Mapping | list | tuple):
        members = vars(item) if isinstance(item, Layer) else item
        for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            if type(member) not in holders.SCALARS:
                yield from _direct(member, (*path, key), seen)


def _indirect_paths(layer: Layer, known: Mapping[Variable, Path]) -> dict[Variable, Path]:
    """The other variables. A function that refers to just one holder of them adds nothing to their paths."""
    paths = {item: path for path, item in holders.search(layer, known) if isinstance(item, Variable)}
    branches: dict[str, set[Captured]] = defaultdict(set)
    for each, path in paths.items():
        for i, key in enumerate(path):
            if key is holders.IN_SET:
                raise GraphcError(
                    f"{each!r} is in the set {_dotted(path[:i])!r}, which gives it no name to be saved under: "
                    "use a list or a dict"
                )
            if isinstance(key, Captured):
                branches[repr(path[:i])].add(key)

    def shortened(path: Path) -> Path:
        needed = (not isinstance(key, Captured) or len(branches[repr(path[:i])]) > 1 for i, key in enumerate(path))
        return tuple(itertools.compress(path, needed)) or path

    return {each: shortened(path) for each, path in paths.items()}


def _dotted(path: Path) -> str:
    return ".".join(key.name if isinstance(key, Captured) else str(key) for key in path)


def _subscripted(path: Path) -> str:
    """For a path whose dotted form another has too, as with the keys 1 and "1", or "a.b" beside "a" and "b"."""
    return "".join(f"[{key.name if isinstance(key, Captured) else key!r}]" for key in path)
