"""Searching Python objects for the variables that they hold: in attributes, items, closures and globals.

Of an object that a function refers to, only the attributes that its code reads count. So `lambda x: self.head(x)`
holds the head, and not the whole model.
"""

import dis
import functools
import inspect
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Collection, Iterator, ValuesView
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from graphc.graph import layers, walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives.leaves import INPUT

Path = tuple[Any, ...]
Members = Iterator[tuple[Path, Any]]

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
IN_SET = object()  # in a path, the place of a set's member, which has no name
_MISSING = object()
_LIBRARIES = sys.stdlib_module_names | {"graphc", "numpy"}
_STANDARD_HOLDERS = ("SimpleNamespace", "Namespace", "_lru_cache_wrapper")

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOCAL = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")  # parts of opcode names
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


class Captured(NamedTuple):
    """In a path, the name by which a function or a partial refers to something."""

    name: str


def search(root: Any, known: Collection[Variable] = ()) -> Members:
    """Each object that `root` holds, once, with its path. Depth first, but the members of sets come last."""
    seen: dict[Any, Any] = {id(each): each for each in known}  # keeps them alive, so that no id is used again
    pending: list[tuple[Path, Any]] = [((), root)]
    in_sets: list[tuple[Path, Any]] = []
    while pending or in_sets:
        path, item = (pending or in_sets).pop()
        key = (id(item.__func__), id(item.__self__)) if isinstance(item, MethodType) else id(item)
        if key not in seen:
            seen[key] = item
            yield path, item
            members = [((*path, *keys), each) for keys, each in _members(item) if type(each) not in SCALARS]
            (in_sets if isinstance(item, set | frozenset) else pending).extend(reversed(members))


def held(root: Any) -> set[Variable]:
    """The variables that `root` holds."""
    return {item for _, item in search(root) if isinstance(item, Variable)}


def _members(item: Any) -> Members:
    if isinstance(item, FunctionType):
        yield from _references(item, _bindings(item))
    elif isinstance(item, MethodType):
        yield from _method_references(item)
    elif isinstance(item, functools.partial):
        parts = [("func", item.func), *enumerate(item.args), *item.keywords.items()]
        yield from (((Captured(str(name)),), part) for name, part in parts)
    elif isinstance(item, Tensor):
        yield from (((Captured(str(i)),), each) for i, each in enumerate(sources(item)))
    elif type(item) in (list, tuple, dict):
        yield from _items(item)
    elif not _is_opaque(item):
        yield from _items(item)
        yield from _attributes(item)


def sources(tensor: Tensor) -> list[Variable]:
    """The variables behind a tensor that is made of nothing else, such as `0.1 * gx.param(...)`."""
    nodes = [] if isinstance(tensor, Variable) or tensor.free else walk.nodes([tensor])
    return [] if any(node.op is INPUT for node in nodes) else [node for node in nodes if isinstance(node, Variable)]


def _is_opaque(item: Any) -> bool:
    """Whether the search skips it: a module, a class, a data frame, or an object of graphc's that is not a layer."""
    kind = type(item)
    if issubclass(kind, ModuleType | type) or (hasattr(kind, "__array__") and not issubclass(kind, np.ndarray)):
        return True
    own = [base.__module__ for base in kind.__mro__ if _package(base.__module__) == "graphc"]
    return bool(own) and not own[-1].startswith(("graphc.nn.", "graphc.graph.layers."))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_standard(kind: type) -> bool:
    """A class that `make_dataclass` or `type` made may name a standard module that does not have it."""
    is_there = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return is_there and _package(kind.__module__) in sys.stdlib_module_names


def _items(item: Any) -> Members:
    """The items of a standard container. Other kinds are not read, since they may load their items on demand."""
    if isinstance(item, dict | UserDict | ChainMap | MappingProxyType):
        yield from (((key,), each) for key, each in item.items() if type(each) not in SCALARS)
        yield from ((("keys", i), key) for i, key in enumerate(item) if type(key) not in SCALARS)
    elif isinstance(item, set | frozenset):
        yield from (((IN_SET,), each) for each in item if type(each) not in SCALARS)
    elif isinstance(item, np.ndarray) and item.dtype == object:
        yield from np.ndenumerate(item)
    elif isinstance(item, list | tuple | deque | UserList | ValuesView):
        yield from (((i,), each) for i, each in enumerate(item) if type(each) not in SCALARS)


def _attributes(item: Any) -> Members:
    """A wrapper's `__wrapped__` adds nothing to the path. Loggers, threads and the like are not entered."""
    kind = type(item)
    if _is_standard(kind) and kind.__name__ not in _STANDARD_HOLDERS:
        return
    for name, value in list(getattr(item, "__dict__", {}).items()):
        yield () if name == "__wrapped__" else (name,), value
    for base in kind.__mro__[:-1]:
        for name, value in vars(base).items():
            if isinstance(value, MemberDescriptorType | Variable | layers.layer.Layer):
                yield (name,), _attribute(item, name)
    if callable(item) and _package(kind.__module__) not in _LIBRARIES:
        yield (), _attribute(item, "__call__")


def _bindings(function: FunctionType) -> dict[str, Any]:
    """The local names that have a value before the call: closure cells and default arguments."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    bound = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1])) | (function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # a closure's cell may still be empty
            bound[name] = cell.cell_contents
    return bound


def read_globals(function: FunctionType) -> dict[str, Any]:
    """The globals that a function reads. Those of graphc, NumPy and the standard library hold no variables."""
    found = {}
    if _package(function.__globals__.get("__name__")) not in _LIBRARIES:
        for name in (read.name for read in reads(function.__code__) if read.is_global):
            with suppress(KeyError):
                found[name] = function.__globals__[name]
    return found


def _references(function: FunctionType, bindings: dict[str, Any]) -> Members:
    scopes = {False: bindings, True: read_globals(function)}
    for name, is_global, attributes in reads(function.__code__):
        if name in scopes[is_global]:
            yield _followed((Captured(name),), scopes[is_global][name], attributes)


def _method_references(method: MethodType) -> Members:
    function = inspect.unwrap(method.__func__)
    code = function.__code__ if isinstance(function, FunctionType) else None
    if code is None or not code.co_argcount or "__class__" in code.co_freevars:  # super() hides what is read
        yield (Captured("self"),), method.__self__
    else:
        yield from _references(function, _bindings(function) | {code.co_varnames[0]: method.__self__})
    yield (), method.__func__


def _followed(path: Path, value: Any, attributes: tuple[str, ...]) -> tuple[Path, Any]:
    """What `value.a.b` is, as far as that can be told without running code."""
    for name in attributes:
        if isinstance(value, Tensor | MethodType) or (_is_opaque(value) and not isinstance(value, ModuleType | type)):
            break
        if (member := _attribute(value, name)) is _MISSING:
            break
        is_own_method = isinstance(member, MethodType) and member.__self__ is value
        path, value = path if is_own_method else (*path, name), member
    return path, value


def _attribute(item: Any, name: str) -> Any:
    """An attribute, read without running user code: a property gives its getter."""
    found = inspect.getattr_static(item, name, _MISSING)
    if isinstance(item, ModuleType | type) or name in getattr(item, "__dict__", ()):
        return found.__func__ if isinstance(found, staticmethod | classmethod) else found
    if isinstance(found, property) and found.fget is not None:
        return MethodType(found.fget, item)
    if isinstance(found, FunctionType | MemberDescriptorType | staticmethod | classmethod | layers.layer.Layer):
        return getattr(item, name, _MISSING)
    return _MISSING if hasattr(type(found), "__get__") else found


class Read(NamedTuple):
    """`self.encoder.weight` is the name "self" with the attributes ("encoder", "weight")."""

    name: str
    is_global: bool
    attributes: tuple[str, ...] = ()


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType) -> tuple[Read, ...]:
    """The names and attributes that `code` reads, each once. Nested functions count for the names that they share."""
    found: list[Read] = []
    chained = False  # whether the top of the stack is found[-1]
    for each in dis.get_instructions(code):
        if chained and each.opname in _ATTRIBUTE:
            found[-1] = found[-1]._replace(attributes=(*found[-1].attributes, each.argval))
            chained = each.opname != "STORE_ATTR"
        elif each.opname in _GLOBAL or any(part in each.opname for part in _LOCAL):
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]  # Python 3.13 fuses two loads
            found += [Read(name, each.opname in _GLOBAL) for name in names]
            chained = True
        elif each.opname != "EXTENDED_ARG":
            chained = False
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += [read for read in reads(inner) if read.is_global or read.name in inner.co_freevars]
    return tuple(dict.fromkeys(found))
