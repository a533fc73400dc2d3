"""The work of a sweep for one element."""

from collections.abc import Collection, Sequence

from graphc.graph.dtypes import BOOL
from graphc.program.arguments import Address
from graphc.program.memory import Buffer, View
from graphc.program.sweeps import Check, Constant, Index, Load, Op, Store, Strided, Sweep
from graphc_kernels.cuda.scalars import TYPES, expression, literal
from graphc_kernels.cuda.writer import STATUS, Writer
from graphc_kernels.math import in_basic_ops


class Element:
    """Writes the sweep's ops at `position`, as variables. The locals in `registers` are plain variables too."""

    def __init__(self, w: Writer, sweep: Sweep, position: Sequence[str], registers: Collection[Buffer] = ()) -> None:
        self.w, self.position, self.registers = w, position, registers
        basic = in_basic_ops(sweep)
        self.ops, self.stores = basic.ops, basic.stores
        for i in _loads_first(self.ops):
            w.line(f"const {TYPES[self.ops[i].dtype]} v{i} = {self._value(self.ops[i])};")

    def _value(self, op: Op) -> str:
        args = [f"v{arg}" for arg in op.args]
        match op:
            case Constant():
                return literal(op.value, op.dtype)
            case Index():
                return self.w.index(op.view, self.position)
            case Load():
                return self.place(op.view, *args) + " != 0" * (op.dtype == BOOL)
            case Check():
                return f"checked({', '.join(args)}, {self.w.argument(Address(STATUS))}, {self.w.argument(op.failure)})"
        return expression(op.name, op.dtype, self.ops[op.args[0]].dtype, args)

    def place(self, view: View, shift: str | None = None) -> str:
        if view.buffer in self.registers:
            return self.w.locals[view.buffer]
        return self.w.element(view, self.position, shift)

    def assignment(self, store: Store) -> str:
        return f"{self.place(store.view)} = v{store.value};"

    def store_all(self) -> None:
        for store in self.stores:
            self.w.line(self.assignment(store))


def _loads_first(ops: Sequence[Op]) -> list[int]:
    """The ops with loads first, to be in flight together. The compiler moves none past a division, which branches."""
    early: set[int] = set()
    for i, op in reversed(list(enumerate(ops))):
        if isinstance(op, Strided) or i in early:
            early.update((i, *op.args))
    return sorted(range(len(ops)), key=lambda i: i not in early)


def combiner(store: Store) -> str:
    return str(store.combine).capitalize()


def combined(store: Store, target: str, value: str) -> str:
    """The statement that combines `value` into `target`."""
    if store.combine == "set":
        return f"{target} = {value};"
    return f"{target} = {combiner(store)}::of({target}, {value});"
