"""The inside of a kernel: sweeps along a row, and the ops and stores that they do for each element."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphc.graph.dtypes import INT64, DType
from graphc.graph.sizes import Dim, Shape
from graphc.primitives.elementwise import Failure
from graphc.program.memory import NO_MEMORY, View


@dataclass(unsafe_hash=True)  # ops never change, but a frozen class is several times slower to build
class Op:
    """One value for each element of a sweep: the elementwise primitive `name`, unless it is of a subclass.

    `args` are the positions of earlier ops.
    """

    name: str
    dtype: DType
    args: tuple[int, ...]

    def with_args(self, positions: tuple[int, ...]) -> Op:
        """The same op on other arguments."""
        return Op(self.name, self.dtype, positions) if positions else self


@dataclass(unsafe_hash=True)
class Constant(Op):
    """The same number for every element."""

    value: Any = field(compare=False)
    text: str  # compared in place of the value, so that -0.0 is not 0.0

    def __init__(self, value: Any, dtype: DType) -> None:
        super().__init__("constant", dtype, ())
        self.value, self.text = value, repr(value)


@dataclass(unsafe_hash=True)
class Check(Op):
    """Takes a value, a condition and a limit. Where the condition is false it gives 0, and the call fails."""

    failure: Failure

    def __init__(self, failure: Failure, dtype: DType, args: tuple[int, ...] = ()) -> None:
        super().__init__("check", dtype, args)
        self.failure = failure

    def with_args(self, positions: tuple[int, ...]) -> Op:
        return Check(self.failure, self.dtype, positions)


@dataclass(unsafe_hash=True)
class Strided(Op):
    """An op whose value depends on the element's position, through `view`."""

    view: View

    def with_view(self, view: View) -> Op:
        """The same op through another view."""
        raise NotImplementedError


class Load(Strided):
    """Reads `view`. An argument, if any, is an int64 that is added to its offset."""

    def __init__(self, view: View, args: tuple[int, ...] = ()) -> None:
        super().__init__("load", view.buffer.dtype, args, view)

    def with_args(self, positions: tuple[int, ...]) -> Op:
        return Load(self.view, positions)

    def with_view(self, view: View) -> Op:
        return Load(view, self.args)


class Index(Strided):
    """The int64 `view.offset + sum(position * view.strides)`: a range, a size or a loop's step. It reads no memory."""

    def __init__(self, view: View) -> None:
        super().__init__("index", INT64, (), view)

    @staticmethod
    def counting(shape: Shape, start: Dim) -> Index:
        """`start`, `start + 1` and so on, in row-major order."""
        return Index(View.whole(NO_MEMORY, shape, start))

    def with_view(self, view: View) -> Op:
        return Index(view)


class Store(NamedTuple):
    """Writes a value. With `combine` ("add", "maximum" or "minimum"), all that meet in one place are reduced.

    With "set", the last of them stays.
    """

    view: View
    value: int
    combine: str | None = None
    shift: int | None = None  # an int64 value added to the offset, in a scatter


@dataclass(eq=False)
class Sweep:
    """One pass along a row. Its views have the kernel's axes, then one of size `width`.

    For each element, all loads come before all stores.
    """

    width: Dim
    ops: list[Op]
    stores: list[Store]

    def loads(self) -> list[Load]:
        return [op for op in self.ops if isinstance(op, Load)]

    def indices(self) -> list[Index]:
        return [op for op in self.ops if isinstance(op, Index)]

    def views(self) -> list[View]:
        """Those of its loads, index ops and stores."""
        return [op.view for op in self.ops if isinstance(op, Strided)] + [store.view for store in self.stores]

    def with_views(self, change: Callable[[View], View], width: Dim | None = None) -> Sweep:
        ops = [op.with_view(change(op.view)) if isinstance(op, Strided) else op for op in self.ops]
        stores = [store._replace(view=change(store.view)) for store in self.stores]
        return Sweep(self.width if width is None else width, ops, stores)

    def reshaped(self, shape: Shape) -> Sweep | None:
        """The same work over other axes, if every view allows it."""
        views = set(self.views())
        changed = {view: new for view in views if (new := view.reshaped(shape)) is not None}
        return self.with_views(changed.__getitem__, shape[-1]) if len(changed) == len(views) else None

    @property
    def size(self) -> int:
        """How many ops and stores each element takes."""
        return len(self.ops) + len(self.stores)

    def work(self) -> Counter[str]:
        """How often each kind of arithmetic occurs."""
        work = Counter(op.name for op in self.ops if not isinstance(op, Strided | Constant))
        work.update(f"{store.combine}-reduce" for store in self.stores if store.combine)
        return work

    def text(self, name: Callable[[View], str]) -> str:
        steps = ", ".join(op if count == 1 else f"{count} {op}" for op, count in self.work().items()) or "copy"
        read = dict.fromkeys(name(op.view) for op in self.loads())
        written = dict.fromkeys(name(store.view) for store in self.stores)
        return f"{', '.join(written)} = {{{steps}}}({', '.join(read)})"
