"""The Program: plain data that says what to compute, for any backend to turn into code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from graphc.graph import sizes
from graphc.graph.context import Source
from graphc.graph.dtypes import INT64, DType
from graphc.graph.sizes import Dim, Shape
from graphc.graph.variable import Variable
from graphc.program.memory import Buffer, View

# Stands for the integers themselves: a load from it gives its own address. It holds sizes and ranges.
INTEGERS = Buffer("constant", INT64, 0)


class Op(NamedTuple):
    """One value for each element of a sweep. `args` are positions of earlier ops.

    "load": `detail` is a View; an argument, if any, is an int64 added to its offset.
    "literal": `detail` is the value.
    "check": `detail` is a Failure. Where its second argument is false it gives 0, and the call fails.
    Any other name is that of an elementwise primitive.
    """

    name: str
    dtype: DType
    args: tuple[int, ...] = ()
    detail: Any = None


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

    def loads(self) -> list[Op]:
        return [op for op in self.ops if op.name == "load" and op.detail.buffer is not INTEGERS]

    def views(self) -> list[View]:
        return [op.detail for op in self.ops if op.name == "load"] + [store.view for store in self.stores]

    def with_views(self, change: Callable[[View], View], width: Dim | None = None) -> Sweep:
        ops = [op._replace(detail=change(op.detail)) if op.name == "load" else op for op in self.ops]
        stores = [store._replace(view=change(store.view)) for store in self.stores]
        return Sweep(self.width if width is None else width, ops, stores)


@dataclass(eq=False)
class RowKernel:
    """For each row, independently, the sweeps in turn. A reduction covers one row, and ends with its sweep."""

    rows: Shape
    sweeps: list[Sweep]
    sources: set[Source]

    @property
    def is_plain(self) -> bool:
        """Whether it is only elementwise, so that its elements can be taken in any order."""
        return len(self.sweeps) == 1 and not any(store.combine for store in self.sweeps[0].stores)


@dataclass(eq=False)
class ColumnKernel:
    """A reduction or scatter across rows. The sweep has the axes (*kept, *reduced, width), and one store.

    `target`, of shape (*kept, places, width), starts as the identity of the store's `combine`. Rows are
    then combined into it in order. Kept positions and columns are independent.

    With the `combine` "set" it is an indexed write in place: the rest of `target` stays as it was. That is the
    only item that overwrites what an earlier one in its block has written or read.
    """

    kept: Shape
    reduced: Shape
    sweep: Sweep
    target: View
    sources: set[Source]

    @property
    def in_place(self) -> bool:
        return self.sweep.stores[0].combine == "set"


@dataclass(eq=False)
class Product:
    """out (*batch, m, n) = a (*batch, m, k) times b (*batch, k, n). `out` is contiguous; the others need not be."""

    out: View
    a: View
    b: View
    sources: set[Source]


@dataclass(eq=False)
class HostCall:
    """`out = function(shape of out, *copies of the inputs)`, in Python. All the views are contiguous.

    An exception in it fails the call, as a check does. Once a check has failed, it is not called.
    """

    function: Callable[..., Any]
    inputs: list[View]
    out: View
    sources: set[Source]


@dataclass(eq=False)
class Loop:
    """Runs `body` with the name `step` going from 0 to `length` - 1, or back; `parity` is `step` % 2.

    A step reads each carry from the first window of its pair, and writes the second. If `batch` is set,
    the body's kernels can all be cut into that many rows that never touch each other, in any step.
    If `running` is set, the loop ends before the first step at which that bool is false. Such a loop of length 1 is
    a branch.
    """

    step: str
    parity: str
    length: Dim
    reverse: bool
    body: list[Item]
    carries: list[tuple[View, View]]
    sources: set[Source]
    batch: Dim | None = None
    running: View | None = None

    @property
    def is_branch(self) -> bool:
        return self.running is not None and self.length == 1

    def stride_of(self, view: View) -> Dim:
        """How far a view of the body moves as `step` rises by 1."""
        return sizes.split_multiples(view.resolved().offset, sizes.named(self.step))[0]


Kernel: TypeAlias = RowKernel | ColumnKernel | Product | HostCall
Item: TypeAlias = Kernel | Loop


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


class Access(NamedTuple):
    """`lead` axes of `view` are the kernel's rows. It is 0 if any row may touch any part."""

    view: View
    lead: int
    writes: bool


def kernels(items: Sequence[Item]) -> Iterator[Kernel]:
    for item in items:
        if isinstance(item, Loop):
            yield from kernels(item.body)
        else:
            yield item


def sweeps(kernel: Kernel) -> list[Sweep]:
    return (
        kernel.sweeps if isinstance(kernel, RowKernel) else [kernel.sweep] if isinstance(kernel, ColumnKernel) else []
    )


def row_shape(kernel: Kernel) -> Shape:
    """The axes along which a kernel's work is independent. For a single product, those of its rows."""
    if isinstance(kernel, Product):
        return kernel.out.shape[:-2] or kernel.out.shape[:1]
    if isinstance(kernel, HostCall):
        return ()
    return kernel.rows if isinstance(kernel, RowKernel) else kernel.kept


def accesses(item: Item) -> list[Access]:
    if isinstance(item, Loop):
        flag = [] if item.running is None else [Access(item.running, 0, False)]
        return flag + [access for inner in item.body for access in accesses(inner)]
    if isinstance(item, HostCall):
        return [*(Access(view, 0, False) for view in item.inputs), Access(item.out, 0, True)]
    lead = len(row_shape(item))
    if isinstance(item, Product):
        shared = len(item.out.shape) == 2
        return [Access(item.a, lead, False), Access(item.b, 0 if shared else lead, False), Access(item.out, lead, True)]
    reads = [Access(op.detail, 0 if op.args else lead, False) for sweep in sweeps(item) for op in sweep.loads()]
    written = [item.target] if isinstance(item, ColumnKernel) else [s.view for each in item.sweeps for s in each.stores]
    return reads + [Access(view, lead, True) for view in written]


def users_of(program: Program) -> dict[Buffer, set[Item]]:
    """The kernels that touch each buffer, and the loops that test it."""
    users: dict[Buffer, set[Item]] = defaultdict(set)
    pending = [*program.compute, *program.commit]
    for item in pending:
        own = accesses(item)[: item.running is not None] if isinstance(item, Loop) else accesses(item)
        pending += item.body if isinstance(item, Loop) else []
        for access in own:
            users[access.view.buffer.root].add(item)
    return users
