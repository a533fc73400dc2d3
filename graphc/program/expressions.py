"""Values that have not been stored yet: trees of elementwise ops over views of one shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphc.graph.dtypes import INT64, DType
from graphc.graph.sizes import Dim, Shape
from graphc.program.memory import View
from graphc.program.program import INTEGERS, Op, Store, Sweep


class Expr:
    """An Op whose arguments are expressions. `count` is the size of the tree."""

    __slots__ = ("args", "count", "detail", "dtype", "name")

    def __init__(self, name: str, dtype: DType, args: Sequence[Expr] = (), detail: Any = None) -> None:
        self.name, self.dtype, self.args, self.detail = name, dtype, tuple(args), detail
        self.count: int = 1 + sum(arg.count for arg in set(args))

    @property
    def view(self) -> View | None:
        """Where the value lies, if it is just memory."""
        stored = self.name == "load" and not self.args and self.detail.buffer is not INTEGERS
        return self.detail if stored else None

    def with_views(self, change: Callable[[View], View | None]) -> Expr | None:
        """The same ops on other views; None if `change` refuses one."""
        done: dict[Expr, Expr | None] = {}

        def visit(expr: Expr) -> Expr | None:
            if expr not in done:
                args = [new for arg in expr.args if (new := visit(arg)) is not None]
                detail = change(expr.detail) if expr.name == "load" else expr.detail
                refused = len(args) < len(expr.args) or (expr.name == "load" and detail is None)
                done[expr] = None if refused else Expr(expr.name, expr.dtype, args, detail)
            return done[expr]

        return visit(self)

    def viewed(self, change: Callable[[View], View]) -> Expr:
        result = self.with_views(change)
        assert result is not None
        return result


def load(view: View, *shift: Expr) -> Expr:
    return Expr("load", view.buffer.dtype, shift, view)


def integer(value: Dim, shape: Shape) -> Expr:
    if isinstance(value, int):
        return Expr("literal", INT64, detail=value)
    return load(View.whole(INTEGERS, (), value).broadcast(shape))


def cast(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype == dtype else Expr("cast", dtype, [expr])


def scaled(indices: Expr, stride: Dim, shape: Shape) -> Expr:
    return indices if stride == 1 else Expr("multiply", INT64, [indices, integer(stride, shape)])


class Numbering:
    """Appends ops to a list, each distinct one once."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.known: dict[Any, int] = {}

    def add(self, op: Op) -> int:
        key = (op.dtype, repr(op.detail)) if op.name == "literal" else op  # as text, so that -0.0 is not 0.0
        if key not in self.known:
            self.known[key] = len(self.ops)
            self.ops.append(op)
        return self.known[key]

    def add_tree(self, expr: Expr) -> int:
        if expr not in self.known:
            self.known[expr] = self.add(Op(expr.name, expr.dtype, tuple(map(self.add_tree, expr.args)), expr.detail))
        return self.known[expr]


def sweep_of(stores: Sequence[tuple[View, Expr]], combine: str | None = None, shift: Expr | None = None) -> Sweep:
    """A sweep along the last axis of the views, which have one shape with at least one axis."""
    numbering = Numbering()
    moved = None if shift is None else numbering.add_tree(shift)
    written = [Store(view, numbering.add_tree(expr), combine, moved) for view, expr in stores]
    return Sweep(stores[0][0].shape[-1], numbering.ops, written)
