"""Variables: tensors whose value lasts from call to call."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from graphc.errors import GraphcError, ShapeError
from graphc.graph import context, dtypes
from graphc.graph.dtypes import Array, DType
from graphc.graph.locks import Access
from graphc.graph.primitive import Lowering, Onnx, Primitive
from graphc.graph.tensor import Tensor

ALIGNMENT = 64

VARIABLE = Primitive(
    "variable",
    "leaf",
    lambda shape, dtype: (shape, dtype),
    doc="A param or a state, as it is when the call starts.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)

# Changes a file's arrays in place, given the variables that are being loaded. Both are by name.
Migration = Callable[[dict[str, Array], Mapping[str, "Variable"]], None]

_live: WeakValueDictionary[int, Variable] = WeakValueDictionary()  # by id


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """An array that starts on a cache line."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


class Variable(Tensor):
    """A param or a piece of state, shared by all the functions that use it.

    `host` never moves, so native code may keep its address. `version` rises with each change. A backend
    that changes a copy on a device sets `fetch`, which writes that copy into the array that it is given.
    """

    __slots__ = ("__weakref__", "fetch", "frozen", "host", "serves", "trainable", "version")

    def __init__(self, array: Array, name: str | None, trainable: bool) -> None:
        source = context.user_line()
        if context.current.steps:
            raise GraphcError(
                f"a param or a state is made inside a scan's step or a function under vmap (at {source}). That is "
                "declared once, so all steps would share it: make the layer outside. For one layer a step, stack "
                "their weights in one param, and scan or vmap over that"
            )
        super().__init__(VARIABLE, (), {"name": name}, array.shape, array.dtype, frozenset(), source)
        self.trainable = trainable
        self.frozen = False  # a param that is not trainable for now, as opposed to state
        self.serves: list[Variable] = []  # the params whose optimizer state this is
        self.host = aligned_empty(array.shape, array.dtype)
        self.host[...] = array
        self.version = 0
        self.fetch: Callable[[Array], None] | None = None
        _live[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new variable with the same value."""
        from graphc.graph import pickling  # it needs this class

        return pickling.reduce_variable(self)

    def __copy__(self) -> Variable:
        return copy.deepcopy(self, {id(self.serves): self.serves})

    def note(self) -> Any:
        """What a file keeps beside the value, as JSON, for `restored`."""
        return None

    def restored(self, saved: Array, note: Any) -> Array:
        """The value to take from a file."""
        return saved

    def migration(self) -> Migration | None:
        """How to bring up to date a file from before notes were kept."""
        return None

    def current(self) -> Array:
        """`host`, brought up to date. The caller holds the variable, though perhaps along with other readers."""
        if (fetch := self.fetch) is not None:
            fetch(self.host)
            self.fetch = None
        return self.host

    @property
    def value(self) -> Array:
        """A read-only copy of the value. Assign to it to change the variable."""
        array = Access(reads=[self]).run(self._copied)
        array.flags.writeable = False
        return array

    @value.setter
    def value(self, value: Any) -> None:
        array = dtypes.convert(value, self.dtype, repr(self))
        if array.shape != self.shape:
            raise ShapeError(f"{self!r} has shape {self.shape}, but got a value of shape {array.shape}")
        Access(writes=[self]).run(self._overwrite, array)

    def _copied(self) -> Array:
        return self.current().copy()

    def _overwrite(self, array: Array) -> None:
        self.fetch = None
        self.version += 1
        self.host[...] = array


def live_serials() -> list[int]:
    """Those of all variables, in order."""
    variables = (ref() for ref in _live.valuerefs())  # a list, since other threads may be adding to them
    return sorted(each.serial for each in variables if each is not None)


def read_together(variables: Iterable[Variable]) -> dict[Variable, Array]:
    """A copy of each value, all from between the same two steps."""
    listed = list(variables)
    return Access(reads=listed).run(lambda: {each: each.current().copy() for each in listed})


def assign_together(values: Mapping[Variable, Array]) -> None:
    """Set variables to arrays that fit them. No Python runs between the copies, so Ctrl-C cannot split them."""

    def assign() -> None:
        for each in values:
            each.current()
            each.version += 1
        put: Callable[..., None] = np.ndarray.__setitem__
        deque(map(put, [each.host for each in values], itertools.repeat(...), values.values()), maxlen=0)

    Access(writes=values).run(assign)
