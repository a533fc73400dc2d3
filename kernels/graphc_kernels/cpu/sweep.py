"""One sweep along one row, as a loop over vectors."""

from collections.abc import Sequence

from graphc.graph.dtypes import FLOAT32, FLOAT64
from graphc.primitives.reductions import identity
from graphc.program.sweeps import Check, Constant, Index, Load, Op, Store, Strided, Sweep
from graphc_kernels.cpu import libm, tuning
from graphc_kernels.cpu.access import RowAccess
from graphc_kernels.cpu.instructions import cast, combine, combine_lanes, compute
from graphc_kernels.cpu.ir import I64, VOID, Cell, Type, Value
from graphc_kernels.cpu.kernel_args import KernelArgs
from graphc_kernels.cpu.target import Target
from graphc_kernels.math import BASIC_OPS, in_basic_ops


def lanes_for(sweep: Sweep, target: Target) -> int:
    """The vector length. A short row is a single vector, which LLVM splits into as many registers as it needs."""
    floats = {op.dtype for op in sweep.ops if op.dtype.kind == "f"}
    lanes = target.vector_bytes // (8 if floats == {FLOAT64} else 4)
    if isinstance(sweep.width, int) and sweep.width <= 2 * lanes:
        return max(2, 1 << (sweep.width - 1).bit_length())
    return lanes


class SweepWriter:
    """Writes the code for the row at `position`. Values that are the same all along it are computed once.

    A store that combines reduces along the row, or into what memory holds if `accumulates`.
    """

    def __init__(
        self, args: KernelArgs, target: Target, sweep: Sweep, position: Sequence[Value], accumulates: bool = False
    ) -> None:
        self.args, self.f, self.target = args, args.function, target
        self.sweep, self.lanes = in_basic_ops(sweep), lanes_for(sweep, target)
        self.memory = RowAccess(args, self.sweep, position, self.lanes, accumulates)
        self.values: dict[int, Value] = {}

    def write(self, start: Value | int = 0, stop: Value | None = None) -> None:
        """The columns from `start` to `stop`; by default, all."""
        varying, width = self._compute_uniform_values(), self.sweep.width
        if stop is None and width == 1:
            self.memory.store_all(self.sweep.stores, self.values, 0)
            return
        reducing = [store for store in self.sweep.stores if store.combine and not self.memory.accumulates]
        sums = {store: self._new_sum(store) for store in reducing}
        if stop is None and isinstance(width, int) and width <= self.lanes:
            self._vector(self.args.size(0), None if width == self.lanes else self.args.size(width), varying, sums)
        else:
            self._columns(start, stop, varying, sums)
        for store, cell in sums.items():
            total = combine_lanes(str(store.combine), cell.get())
            self.f.store(cast(total, Type.of(store.view.buffer.dtype).element), self.memory.starts[store.view])

    def _compute_uniform_values(self) -> list[int]:
        """Hoist the ops that are constant along the row, and return the others in order of depth.

        In that order independent chains alternate, and so hide each other's latency.
        """
        levels: dict[int, int] = {}
        for i, op in enumerate(self.sweep.ops):
            if i in self.values:  # given by the caller
                continue
            varies = isinstance(op, Strided) and op.view.strides[-1] != 0
            if not varies and all(arg in self.values for arg in op.args):
                self.values[i] = self.compute(op)
            else:
                levels[i] = 1 + max((levels.get(arg, 0) for arg in op.args), default=0)
        return sorted(levels, key=levels.__getitem__)

    def _new_sum(self, store: Store) -> Cell:
        dtype, width = store.view.buffer.dtype, self.sweep.width
        short = isinstance(width, int) and width <= tuning.LONGEST_FLOAT32_SUM
        if store.combine == "add" and dtype == FLOAT32 and not short:
            dtype = FLOAT64
        return Cell(self.f.constant(Type.of(dtype, self.lanes), identity(str(store.combine), dtype)))

    def _columns(self, start: Value | int, stop: Value | None, varying: list[int], sums: dict[Store, Cell]) -> None:
        width = self.sweep.width
        exact = stop is None and isinstance(width, int) and width % self.lanes == 0
        stop = stop or self.args.size(width)
        if exact or not self.target.has_free_masks:
            whole = stop - (stop - start) % self.lanes
            with self.f.loop(start, whole, self.lanes) as column:
                self._vector(column, None, varying, sums)
            start = whole
        if not exact:
            with self.f.loop(start, stop, self.lanes) as column:
                self._vector(column, stop - column, varying, sums)

    def _vector(self, column: Value, left: Value | None, varying: list[int], sums: dict[Store, Cell]) -> None:
        self.memory.move_to(column, left)
        for i in varying:
            self.values[i] = self.compute(self.sweep.ops[i])
        self.memory.store_all([store for store in self.sweep.stores if store not in sums], self.values, self.lanes)
        for store, total in sums.items():
            kind, value = str(store.combine), self.f.splat(self.values[store.value], self.lanes)
            if self.memory.mask is not None:
                value = self.f.select(self.memory.mask, value, identity(kind, store.view.buffer.dtype))
            total.set(combine(kind, total.get(), cast(value, total.type.element)))

    def compute(self, op: Op) -> Value:
        arguments = [self.values[arg] for arg in op.args]
        match op:
            case Constant():
                return self.f.constant(Type.of(op.dtype), op.value)
            case Index():
                return self.memory.index(op.view)
            case Load():
                return self.memory.load(op.view, *arguments)
        lanes = max(argument.type.lanes for argument in arguments)
        arguments = [self.f.splat(argument, lanes) for argument in arguments]
        if isinstance(op, Check):
            return self._check(self.args.read(op.failure), *arguments)
        if op.name not in BASIC_OPS:
            return libm.call(self.target, op.name, arguments)
        return compute(op.name, Type.of(op.dtype).element, arguments)

    def _check(self, report: Value, x: Value, ok: Value, limit: Value) -> Value:
        f, lanes, mask = self.f, x.type.lanes, self.memory.mask
        bad = ok ^ 1 if mask is None or not lanes else (ok ^ 1) & mask
        bits = f.emit(Type(f"i{lanes}"), f"bitcast {bad} to i{lanes}") if lanes else bad
        with f.when(bits.differs(0)):
            first = f.external(f"llvm.cttz.{bits.type}", bits.type, bits, f.constant(Type("i1"), 1))
            found = [f.emit(I64, f"extractelement {v}, {first}") if lanes else v for v in (x, limit)]
            f.call("@report", report, *found, returns=VOID)
        return f.select(ok, x, 0)
