"""The Program: plain data that says what to compute, for any backend to turn into code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from graphc.graph import size_text, sizes
from graphc.graph.context import Source
from graphc.graph.sizes import Dim, Shape
from graphc.graph.variable import Variable
from graphc.primitives.host import HostFunction
from graphc.program.memory import Buffer, View
from graphc.program.sweeps import Sweep


class Access(NamedTuple):
    """A read or a write. The first `lead` axes of `view` are the kernel's rows; 0 if any row may touch any part."""

    view: View
    lead: int
    writes: bool


class Reduction(NamedTuple):
    """`length` terms that are combined into `result`, and may be split into pieces along that length."""

    result: View
    combine: str
    length: Dim


def shape_text(shape: Shape) -> str:
    return " x ".join(map(size_text.grouped, shape)) or "1"


class Item(ABC):
    """One step of a Program. Analyses use only this protocol; code generators dispatch on the class."""

    writes_once: ClassVar[bool] = False  # two such items of one block never write the same element
    sources: set[Source]
    body: Sequence[Item] = ()  # the items inside it
    length: Dim = 1  # how often they run, at most
    sweeps: Sequence[Sweep] = ()  # its own elementwise work

    @property
    @abstractmethod
    def kind(self) -> str:
        """A word for it, in text and in drawings."""

    @abstractmethod
    def own_accesses(self) -> list[Access]:
        """What it reads and writes, apart from its body."""

    def accesses(self) -> list[Access]:
        """What it reads and writes, its body included."""
        return [access for item in self.walk() for access in item.own_accesses()]

    @property
    def in_place(self) -> bool:
        """Whether it overwrites values that earlier items of its block have written or read."""
        return any(item.in_place for item in self.body)

    @property
    def calls_host(self) -> bool:
        """Whether it has effects that its accesses do not show."""
        return any(item.calls_host for item in self.body)

    @property
    def row_shape(self) -> Shape:
        """The axes along which its own work is independent."""
        return ()

    @property
    def independent_rows(self) -> Dim | None:
        """Into how many rows it can be cut, such that any range of them can run alone. None if it cannot."""
        return sizes.product(self.row_shape)

    def reduction(self) -> Reduction | None:
        """The item as one reduction, if it has no rows other than those of its result."""
        return None

    def pieces(self, start: Dim, length: Dim, partials: View) -> Kernel | None:
        """A kernel that reduces one piece of `length` terms, from `start` on, into each row of `partials`."""
        return None

    def walk(self) -> Iterator[Item]:
        """Itself and all the items inside it, in order."""
        yield self
        for item in self.body:
            yield from item.walk()

    def kernels(self) -> list[Kernel]:
        """The items of `walk` that have no body. `loops` and `products` select from it likewise."""
        return [kernel for item in self.body for kernel in item.kernels()]

    def loops(self) -> list[Loop]:
        """The loops among the items of `walk`."""
        return [loop for item in self.body for loop in item.loops()]

    def products(self) -> list[Product]:
        """The matrix products among the items of `walk`."""
        return [product for item in self.body for product in item.products()]

    @property
    def sweep_rows(self) -> Dim:
        """How often each of its sweeps runs."""
        return sizes.product(self.row_shape)

    def flops(self) -> Dim:
        """Floating-point operations in matrix products."""
        return self.length * sizes.total(item.flops() for item in self.body)

    def elementwise_ops(self) -> Dim:
        """How many ops and stores its sweeps run, those of its body included."""
        own = self.sweep_rows * sizes.total(sweep.width * sweep.size for sweep in self.sweeps)
        return own + self.length * sizes.total(item.elementwise_ops() for item in self.body)

    @abstractmethod
    def title(self) -> str:
        """What it is and how large, in one line."""

    def statements(self, name: Callable[[View], str]) -> list[str]:
        """Its own work as assignments, with `name` for each buffer."""
        return [sweep.text(name) for sweep in self.sweeps]


class Kernel(Item):
    """An item with no body."""

    def kernels(self) -> list[Kernel]:
        return [self]

    def _loads(self) -> list[Access]:
        lead = len(self.row_shape)
        return [Access(op.view, 0 if op.args else lead, False) for sweep in self.sweeps for op in sweep.loads()]


@dataclass(eq=False)
class RowKernel(Kernel):
    """For each row, independently, the sweeps in turn. A reduction covers one row, and ends with its sweep."""

    kind = "rows"
    writes_once = True
    rows: Shape
    sweeps: list[Sweep] = field()  # required, although Item has a default
    sources: set[Source]

    @property
    def is_plain(self) -> bool:
        """Whether it is only elementwise, so that its elements can be taken in any order."""
        return len(self.sweeps) == 1 and not any(store.combine for store in self.sweeps[0].stores)

    @property
    def row_shape(self) -> Shape:
        return self.rows

    def own_accesses(self) -> list[Access]:
        stores = (store for sweep in self.sweeps for store in sweep.stores)
        return self._loads() + [Access(store.view, len(self.rows), True) for store in stores]

    def title(self) -> str:
        return f"kernel {shape_text(self.rows)} rows of {', '.join(str(sweep.width) for sweep in self.sweeps)}"


@dataclass(eq=False)
class ColumnKernel(Kernel):
    """A reduction or scatter across rows. The sweep has the axes (*kept, *reduced, width), and one store.

    `target`, of shape (*kept, places, width), starts as the identity of the store's `combine`. Rows are
    then combined into it in order. Kept positions and columns are independent.

    With `keeps_target` it is an indexed write in place, which starts from what `target` holds. That is the
    only item that overwrites what an earlier one in its block has written or read.
    """

    kind = "columns"
    kept: Shape
    reduced: Shape
    sweep: Sweep
    target: View
    sources: set[Source]
    keeps_target: bool = False

    def __post_init__(self) -> None:
        self.sweeps = [self.sweep]

    @property
    def combine(self) -> str:
        """How rows that meet are joined: "add", "maximum", "minimum" or "set"."""
        return str(self.sweep.stores[0].combine)

    @property
    def scatters(self) -> bool:
        """Whether an index chooses the place of each row."""
        return self.sweep.stores[0].shift is not None

    @property
    def in_place(self) -> bool:
        return self.keeps_target

    @property
    def row_shape(self) -> Shape:
        return self.kept

    @property
    def independent_rows(self) -> Dim | None:
        return sizes.product(self.kept) if self.kept and not self.in_place else None

    @property
    def sweep_rows(self) -> Dim:
        return sizes.product(self.kept + self.reduced)

    def own_accesses(self) -> list[Access]:
        return [*self._loads(), Access(self.target, len(self.kept), True)]

    def flattened(self) -> tuple[Shape, Sweep]:
        """The reduced axes and the sweep, with those axes merged into one if its views allow it."""
        rows = sizes.product(self.reduced)
        merged = self.sweep.reshaped((*self.kept, rows, self.sweep.width))
        return (self.reduced, self.sweep) if merged is None else ((rows,), merged)

    def reduction(self) -> Reduction | None:
        whole = not (self.kept or self.scatters or self.in_place)
        return Reduction(self.target, self.combine, sizes.product(self.reduced)) if whole else None

    def pieces(self, start: Dim, length: Dim, partials: View) -> Kernel | None:
        count, (reduced, flat) = partials.shape[0], self.flattened()
        if len(reduced) != 1:
            return None
        sweep = flat.with_views(lambda view: view.in_pieces(0, start, length, count))
        sweep.stores = [sweep.stores[0]._replace(view=partials.broadcast((count, length, sweep.width)))]
        return ColumnKernel((count,), (length,), sweep, partials, self.sources)

    def title(self) -> str:
        verb = "write in place" if self.in_place else "scatter" if self.scatters else "reduce"
        return f"{verb} {shape_text(self.reduced)} rows of {shape_text((*self.kept, self.sweep.width))}"


@dataclass(eq=False)
class Product(Kernel):
    """out (*batch, m, n) = a (*batch, m, k) times b (*batch, k, n). `out` is contiguous; the others need not be."""

    kind = "product"
    out: View
    a: View
    b: View
    sources: set[Source]

    @property
    def is_batched(self) -> bool:
        """Whether it is many products, each with its own right operand."""
        return len(self.out.shape) > 2

    @property
    def row_shape(self) -> Shape:
        """The batch axes or, for a single product, its rows."""
        return self.out.shape[:-2] or self.out.shape[:1]

    def own_accesses(self) -> list[Access]:
        lead = len(self.row_shape)
        right = Access(self.b, lead if self.is_batched else 0, False)
        return [Access(self.a, lead, False), right, Access(self.out, lead, True)]

    def reduction(self) -> Reduction | None:
        return None if self.is_batched else Reduction(self.out, "add", self.a.shape[-1])

    def pieces(self, start: Dim, length: Dim, partials: View) -> Kernel | None:
        a, b = (view.in_pieces(axis, start, length, partials.shape[0]) for view, axis in ((self.a, 1), (self.b, 0)))
        return Product(partials, a, b, self.sources)

    def products(self) -> list[Product]:
        return [self]

    def flops(self) -> Dim:
        return 2 * sizes.product(self.out.shape) * self.a.shape[-1]

    def title(self) -> str:
        batch = f"{shape_text(self.out.shape[:-2])} of " if self.is_batched else ""
        return f"product {batch}[{shape_text(self.a.shape[-2:])}] @ [{shape_text(self.b.shape[-2:])}]"

    def statements(self, name: Callable[[View], str]) -> list[str]:
        return [f"{name(self.out)} = {name(self.a)} @ {name(self.b)}"]


@dataclass(eq=False)
class HostCall(Kernel):
    """`outputs = function(their shapes, *inputs)`. All the views are contiguous.

    The inputs are copies that nothing else reads, so the function may overwrite them.
    An exception in it fails the call, as a check does. Once a check has failed, it is not called.
    """

    kind = "host call"
    function: HostFunction
    inputs: list[View]
    outputs: list[View]
    sources: set[Source]

    @property
    def calls_host(self) -> bool:
        return True

    @property
    def independent_rows(self) -> Dim | None:
        return None

    def own_accesses(self) -> list[Access]:
        return [*(Access(view, 0, False) for view in self.inputs), *(Access(view, 0, True) for view in self.outputs)]

    def title(self) -> str:
        return f"call to {'Numba' if self.function.is_jitted else 'Python'}"


@dataclass(eq=False)
class Loop(Item):
    """Runs `body` with the name `step` going from 0 to `length` - 1, or back; `parity` is `step` % 2.

    A step reads each carry from the first window of its pair, and writes the second. If `batch` is set,
    the body's kernels can all be cut into that many rows that never touch each other, in any step.
    If `running` is set, the loop ends before the first step at which that bool is false. Such a loop of length 1 is
    a branch.
    """

    step: str
    parity: str
    length: Dim = field()  # these two are required, although Item has defaults
    reverse: bool
    body: list[Item] = field()
    carries: list[tuple[View, View]]
    sources: set[Source]
    batch: Dim | None = None
    running: View | None = None

    @property
    def kind(self) -> str:
        return "branch" if self.is_branch else "loop"

    @property
    def is_branch(self) -> bool:
        """Whether it runs its body once or not at all."""
        return self.running is not None and self.length == 1

    def stride_of(self, view: View) -> Dim:
        """How far a view of the body moves as `step` rises by 1."""
        return sizes.split_multiples(view.resolved().offset, sizes.named(self.step))[0]

    @property
    def independent_rows(self) -> Dim | None:
        return self.batch

    def own_accesses(self) -> list[Access]:
        return [] if self.running is None else [Access(self.running, 0, False)]

    def loops(self) -> list[Loop]:
        return [self, *super().loops()]

    def title(self) -> str:
        if self.is_branch:
            return "branch"
        rows = "" if self.batch is None else f", {self.batch} independent rows"
        most = "" if self.running is None else "at most "
        return f"loop {'back ' if self.reverse else ''}over {most}{self.length} steps{rows}"


@dataclass(eq=False)
class Program:
    """`compute` writes no variable. If none of its checks has failed, `commit` then updates them in place.

    Inputs and outputs are contiguous. Sizes in a kernel may turn out to be 0; a loop's length never does.
    """

    inputs: list[View]
    outputs: list[View]
    compute: list[Item]
    commit: list[Kernel]
    variables: dict[Variable, Buffer] = field(default_factory=dict)

    @property
    def items(self) -> list[Item]:
        """The items of both phases, in the order in which they run."""
        return [*self.compute, *self.commit]

    def users(self) -> dict[Buffer, set[Item]]:
        """The kernels that touch each buffer, and the loops that test it."""
        users: dict[Buffer, set[Item]] = defaultdict(set)
        for item in (inner for outer in self.items for inner in outer.walk()):
            for access in item.own_accesses():
                users[access.view.buffer.root].add(item)
        return users


def kernels(items: Iterable[Item]) -> Iterator[Kernel]:
    """The kernels of `items`, those in loops included, in order."""
    return (kernel for item in items for kernel in item.kernels())
