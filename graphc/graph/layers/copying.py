"""Deep copies that share no variable with the original. Python's own would share whatever a function refers to."""

import copy
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from graphc.errors import GraphcError
from graphc.graph import layers, walk
from graphc.graph.layers import holders
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable

Memo = dict[Any, Any]
_COPYING = object()  # a key of the memo while a layer is being copied


class _Globals(dict[str, Any]):
    """The globals of a copied function: its own copies, in front of its module's live names."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in module.items() if name.startswith("__")})
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def deep_copy(layer: Any, memo: Memo) -> Any:
    """A layer's `__deepcopy__`. Only the outermost copy is checked: an inner one may refer to unfinished objects."""
    if _COPYING in memo:
        return _copied(layer, memo)
    memo[_COPYING] = True
    clone = _copied(layer, memo)
    del memo[_COPYING]
    if shared := holders.held(layer) & holders.held(clone):
        _require_deliberate(shared, layer, memo)
    return clone


def _require_deliberate(shared: set[Variable], layer: Any, memo: Memo) -> None:
    """A layer or a variable may be its own copy, by an entry in the memo or by its own `__deepcopy__`."""
    for _, item in holders.search(layer):
        if isinstance(item, Variable | layers.layer.Layer) and copy.deepcopy(item, memo) is item:
            shared = shared - holders.held(item)
    if shared:
        raise GraphcError(
            f"a copy of this {type(layer).__name__} would share {min(shared, key=lambda each: each.serial)!r} with "
            "the original, because a class, a module or a method's surroundings hold it: keep it in an attribute"
        )


def _copied(layer: Any, memo: Memo) -> Any:
    new = [item for _, item in holders.search(layer) if id(item) not in memo]
    functions = [item for item in new if isinstance(item, FunctionType) and holders.held(item)]
    for function in functions:  # empty at first, since a function may refer back to the layer
        memo[id(function)] = _blank(function)
    for tensor in (item for item in new if isinstance(item, Tensor)):
        if variables := holders.sources(tensor):
            memo[id(tensor)] = walk.replace([tensor], {each: copy.deepcopy(each, memo) for each in variables})[0]
    kind: Any = object if isinstance(layer, layers.layer.Wrapped) else type(layer)  # a wrapper may reduce to its name
    clone = copy._reconstruct(layer, memo, *kind.__reduce_ex__(layer, 4))  # type: ignore[attr-defined]
    for function in functions:
        _fill(memo[id(function)], function, memo)
    return clone


def _blank(function: FunctionType) -> FunctionType:
    """The same code, with an empty cell for each that holds variables. The other cells stay shared."""
    cells = tuple(CellType() if _holds_variables(cell) else cell for cell in function.__closure__ or ())
    rebinds = holders.held(list(holders.read_globals(function).values()))
    scope = _Globals(function.__globals__) if rebinds else function.__globals__
    return FunctionType(function.__code__, scope, function.__name__, None, cells)


def _holds_variables(cell: CellType) -> bool:
    with suppress(ValueError):  # a closure's cell may still be empty
        return bool(holders.held(cell.cell_contents))
    return False


def _fill(clone: FunctionType, function: FunctionType, memo: Memo) -> None:
    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if holders.held(value) else value

    for new, old in zip(clone.__closure__ or (), function.__closure__ or ()):
        if new is not old:
            new.cell_contents = copied(old.cell_contents)
    for name, value in holders.read_globals(function).items():
        if (own := copied(value)) is not value:
            clone.__globals__[name] = own
    clone.__defaults__ = tuple(map(copied, function.__defaults__ or ())) or None
    clone.__kwdefaults__ = {name: copied(value) for name, value in (function.__kwdefaults__ or {}).items()} or None
    clone.__qualname__ = function.__qualname__
    vars(clone).update({name: copied(value) for name, value in vars(function).items()})
