"""Values that have not been stored yet: trees of elementwise ops over views of one shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphc.graph.dtypes import INT64, DType
from graphc.graph.sizes import Dim, Shape
from graphc.program.memory import View
from graphc.program.sweeps import Constant, Index, Load, Op, Store, Strided, Sweep


class Expr:
    """The elementwise primitive `name` on other expressions, or else any `op` on them. `count` is the tree's size."""

    __slots__ = ("args", "count", "dtype", "name", "op")

    def __init__(self, name: str, dtype: DType, args: Sequence[Expr] = (), op: Op | None = None) -> None:
        self.name, self.dtype, self.args, self.op = name, dtype, tuple(args), op or Op(name, dtype, ())
        self.count: int = 1 + sum(arg.count for arg in set(args))

    @staticmethod
    def of(op: Op, args: Sequence[Expr] = ()) -> Expr:
        return Expr(op.name, op.dtype, args, op)

    @property
    def view(self) -> View | None:
        """Where the value lies, if it is just memory."""
        return self.op.view if isinstance(self.op, Load) and not self.args else None

    @property
    def known_view(self) -> View:
        """The view of an expression that is known to be a load or an index."""
        assert isinstance(self.op, Strided)
        return self.op.view

    def with_views(self, change: Callable[[View], View | None]) -> Expr | None:
        """The same ops on other views; None if `change` refuses one."""
        done: dict[Expr, Expr | None] = {}

        def visit(expr: Expr) -> Expr | None:
            if expr not in done:
                args = [new for arg in expr.args if (new := visit(arg)) is not None]
                op: Op | None = expr.op
                if isinstance(op, Strided):
                    op = None if (view := change(op.view)) is None else op.with_view(view)
                done[expr] = None if op is None or len(args) < len(expr.args) else Expr.of(op, args)
            return done[expr]

        return visit(self)

    def viewed(self, change: Callable[[View], View]) -> Expr:
        result = self.with_views(change)
        assert result is not None
        return result


def load(view: View, *shift: Expr) -> Expr:
    return Expr.of(Load(view), shift)


def constant(value: Any, dtype: DType) -> Expr:
    return Expr.of(Constant(value, dtype))


def index(shape: Shape, start: Dim = 0) -> Expr:
    """`start`, `start + 1` and so on, in row-major order."""
    return Expr.of(Index.counting(shape, start))


def integer(value: Dim, shape: Shape) -> Expr:
    if isinstance(value, int):
        return constant(value, INT64)
    return index((), value).viewed(lambda view: view.broadcast(shape))


def cast(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype == dtype else Expr("cast", dtype, [expr])


def scaled(indices: Expr, stride: Dim, shape: Shape) -> Expr:
    return indices if stride == 1 else Expr("multiply", INT64, [indices, integer(stride, shape)])


class Numbering:
    """Appends ops to a list, each distinct one once."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.known: dict[Op | Expr, int] = {}

    def add(self, op: Op) -> int:
        position = self.known.setdefault(op, len(self.ops))
        if position == len(self.ops):
            self.ops.append(op)
        return position

    def add_tree(self, expr: Expr) -> int:
        if expr not in self.known:
            self.known[expr] = self.add(expr.op.with_args(tuple(map(self.add_tree, expr.args))))
        return self.known[expr]


def sweep_of(stores: Sequence[tuple[View, Expr]], combine: str | None = None, shift: Expr | None = None) -> Sweep:
    """A sweep along the last axis of the views, which have one shape with at least one axis."""
    numbering = Numbering()
    moved = None if shift is None else numbering.add_tree(shift)
    written = [Store(view, numbering.add_tree(expr), combine, moved) for view, expr in stores]
    return Sweep(stores[0][0].shape[-1], numbering.ops, written)
