"""Pickling and deep-copying tensors, which `Tensor.__reduce__` hands over to this module.

Each node is reduced on its own, so the pickler's memo keeps shared nodes shared. Two things need more than that:

- Depth. A node first lists the ancestors that the pickler has not met, inputs first, so nothing recurses far.
- Numbers. Serials and loop scopes mean something only in their own process, so a copy gets new ones in the same order.

Both need state that lasts for one `dumps`, `loads` or `deepcopy`. That is a `_Dump`, which every node has among its
arguments: the memo keeps it alive until the end, and it is loaded once, as a `_Load`.
"""

import bisect
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from graphc.graph import variable, walk
from graphc.graph.context import Source
from graphc.graph.dtypes import Array, DType
from graphc.graph.primitive import Primitive
from graphc.graph.sizes import Shape
from graphc.graph.tensor import Tensor, next_serial, skip_serials
from graphc.graph.variable import Variable
from graphc.primitives.loops import ARGUMENT, new_serial, scope_of
from graphc.primitives.markers import ATTACH

Reduced = tuple[Any, ...]

_thread = threading.local()  # `dump` is a weak reference to the present _Dump


class _Dump:
    def __reduce__(self) -> Reduced:
        """Each pickler asks once, before anything else. So this starts afresh, even if an older one is still alive."""
        self.met: set[Tensor] = set()
        self.values: dict[Variable, Array] = {}
        self.serials = variable.live_serials()
        return _Load, (len(self.serials),)


class _Load:
    def __init__(self, variables: int) -> None:
        self.serials = [next_serial() for _ in range(variables)]  # one for each variable that the dump might have
        self.scopes: dict[int, int] = defaultdict(new_serial)


class _Later:
    """It is loaded as the tuple that `describe` gives, which is not called until the pickler has met `dump`."""

    def __init__(self, describe: Callable[[_Dump], Iterable[Any]]) -> None:
        self.describe = describe
        self.dump = getattr(_thread, "dump", lambda: None)() or _Dump()
        _thread.dump = weakref.ref(self.dump)

    def __reduce__(self) -> Reduced:
        return tuple, (tuple(self.describe(self.dump)),)


def _reduced(build: Callable[..., Any], describe: Callable[[_Dump], Iterable[Any]]) -> Reduced:
    """For `__reduce__`: the copy is `build(load, *describe(dump))`."""
    later = _Later(describe)
    return _build, (build, later.dump, later)


def _build(build: Callable[..., Any], load: _Load, parts: tuple[Any, ...]) -> Any:
    return build(load, *parts)


def _subclass_state(tensor: Tensor, base: type[Tensor]) -> tuple[Any, dict[str, Any]]:
    """The attributes that a subclass adds to `base`, as `pickle` takes them."""
    subclasses = type(tensor).__mro__[: type(tensor).__mro__.index(base)]
    slots = {name: getattr(tensor, name) for kind in subclasses for name in vars(kind).get("__slots__", ())}
    return getattr(tensor, "__dict__", None), slots


def reduce_node(node: Tensor) -> Reduced:
    def describe(dump: _Dump) -> Iterable[Any]:
        dump.met.add(node)
        ancestors = walk.nodes(node.inputs, lambda x: x not in dump.met)
        ancestors.sort(key=lambda x: (0, scope_of(x)) if x.op is ARGUMENT else (1, 0))  # outer loops are numbered first
        free = None if node.op is ARGUMENT else node.free
        return ancestors, type(node), node.op, node.inputs, node.attrs, node.shape, node.dtype, free, node.source

    return *_reduced(_new_node, describe), _subclass_state(node, Tensor)


def _new_node(
    load: _Load,
    ancestors: list[Tensor],
    kind: type[Tensor],
    op: Primitive,
    inputs: tuple[Tensor, ...],
    attrs: dict[str, Any],
    shape: Shape,
    dtype: DType,
    free: frozenset[Tensor],
    source: Source,
) -> Tensor:
    node = object.__new__(kind)
    if op is ARGUMENT:
        attrs, free = attrs | {key: load.scopes[attrs[key]] for key in ("scope", "serial")}, frozenset([node])
    elif op is ATTACH:
        skip_serials(attrs["order"])  # updates that are declared from now on come after this one
    Tensor.__init__(node, op, inputs, attrs, shape, dtype, free, source)
    return node


def reduce_variable(original: Variable) -> Reduced:
    def describe(dump: _Dump) -> Iterable[Any]:
        dump.met.add(original)
        value = dump.values.pop(original) if original in dump.values else original.value
        return bisect.bisect_left(dump.serials, original.serial), type(original), value, original.name

    attributes, slots = _subclass_state(original, Variable)
    slots |= {"trainable": original.trainable, "frozen": original.frozen, "serves": original.serves}
    return *_reduced(_new_variable, describe), (attributes, slots)


def _new_variable(load: _Load, rank: int, kind: type[Variable], value: Array, name: str | None) -> Variable:
    copy = object.__new__(kind)
    Variable.__init__(copy, value, name, trainable=False)
    if rank < len(load.serials):
        copy.serial = load.serials[rank]
    return copy


class Snapshot:
    """Pickled ahead of `variables`, it makes all their values come from between the same two steps."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self.variables = list(variables)

    def __reduce__(self) -> Reduced:
        def describe(dump: _Dump) -> Iterable[Any]:
            dump.values |= variable.read_together(each for each in self.variables if each not in dump.met)
            return ()

        return _reduced(_nothing, describe)


def _nothing(load: _Load) -> None:
    return None
