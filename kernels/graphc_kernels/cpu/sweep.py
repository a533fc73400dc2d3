"""One sweep along one row, as a loop over vectors."""

from collections.abc import Sequence

from graphc.graph import sizes
from graphc.graph.dtypes import BOOL, FLOAT32, FLOAT64, DType
from graphc.primitives.reductions import identity
from graphc.program.memory import View
from graphc.program.program import INTEGERS, Op, Store, Sweep
from graphc_kernels.cpu.instructions import cast, combine, combine_lanes, compute
from graphc_kernels.cpu.ir import I64, VOID, Cell, Type, Value
from graphc_kernels.cpu.target import Target
from graphc_kernels.cpu.words import Words
from graphc_kernels.math import in_basic_ops

_SHORT_STRIDES = (2, 4)
_AHEAD_BYTES = 1024
_LONGEST_NARROW_SUM = 2048  # up to here, the lanes alone block a float32 sum well enough


class SweepWriter:
    """Writes the code for the row at `position`. Values that are the same all along it are computed once.

    A store that combines reduces along the row, or into what memory holds if `accumulates`.
    """

    def __init__(
        self, words: Words, target: Target, sweep: Sweep, position: Sequence[Value], accumulates: bool = False
    ) -> None:
        self.words, self.f, self.target, self.position = words, words.function, target, position
        self.sweep = in_basic_ops(sweep)
        self.accumulates, self.loop = accumulates, words.loop
        floats = {op.dtype for op in sweep.ops if op.dtype.kind == "f"}
        self.lanes = target.vector_bytes // (8 if floats == {FLOAT64} else 4)
        self.starts = {view: self._row_start(view) for view in dict.fromkeys(self.sweep.views())}
        self.column = self.f.constant(I64, 0)
        self.mask: Value | None = None
        self.values: dict[int, Value] = {}

    def _row_start(self, view: View) -> Value:
        counts = view.buffer is INTEGERS
        start = self.words.size(view.offset) if counts else self.words.start(view)
        for index, stride in zip(self.position, view.strides):
            if stride != 0:
                start = start + index * self.words.size(stride * (1 if counts else view.buffer.dtype.itemsize))
        return start

    def write(self, start: Value | int = 0, stop: Value | None = None) -> None:
        """The columns from `start` to `stop`; by default, all."""
        varying = self._compute_uniform_values()
        if stop is None and self.sweep.width == 1:
            for store in self.sweep.stores:
                self._store(store, self.values[store.value])
            return
        sums = {store: self._new_sum(store) for store in self.sweep.stores if store.combine and not self.accumulates}
        width = self.sweep.width
        exact = stop is None and isinstance(width, int) and width % self.lanes == 0
        stop = stop or self.words.size(width)
        if exact or not self.target.has_free_masks:
            whole = stop - (stop - start) % self.lanes
            self._columns(start, whole, None, varying, sums)
            start = whole
        if not exact:
            self._columns(start, stop, stop, varying, sums)
        for store, cell in sums.items():
            total = combine_lanes(str(store.combine), cell.get())
            self.f.store(cast(total, Type.of(store.view.buffer.dtype).element), self.starts[store.view])

    def _compute_uniform_values(self) -> list[int]:
        varying = []
        for i, op in enumerate(self.sweep.ops):
            if all(arg in self.values for arg in op.args) and not (op.name == "load" and op.detail.strides[-1] != 0):
                self.values[i] = self._op(op)
            else:
                varying.append(i)
        return varying

    def _new_sum(self, store: Store) -> Cell:
        dtype, width = store.view.buffer.dtype, self.sweep.width
        if (
            store.combine == "add"
            and dtype == FLOAT32
            and not (isinstance(width, int) and width <= _LONGEST_NARROW_SUM)
        ):
            dtype = FLOAT64
        return Cell(self.f.constant(Type.of(dtype, self.lanes), identity(str(store.combine), dtype)))

    def _columns(
        self, start: Value | int, stop: Value, limit: Value | None, varying: list[int], sums: dict[Store, Cell]
    ) -> None:
        with self.f.loop(start, stop, self.lanes) as self.column:
            self.mask = None if limit is None else self.f.first_lanes(limit - self.column, self.lanes)
            for i in varying:
                self.values[i] = self._op(self.sweep.ops[i])
            for store in self.sweep.stores:
                value = self.f.spread(self.values[store.value], self.lanes)
                if store in sums:
                    self._reduce(str(store.combine), sums[store], value, store.view.buffer.dtype)
                else:
                    self._store(store, value)

    def _reduce(self, kind: str, total: Cell, value: Value, dtype: DType) -> None:
        value = value if self.mask is None else self.f.select(self.mask, value, identity(kind, dtype))
        total.set(combine(kind, total.get(), cast(value, total.type.element)))

    def _op(self, op: Op) -> Value:
        arguments = [self.values[arg] for arg in op.args]
        if op.name == "literal":
            return self.f.constant(Type.of(op.dtype), op.detail)
        if op.name == "load":
            return self._load(op.detail, *arguments)
        if op.name == "check":
            return self._check(self.words.read(op.detail), *arguments)
        return compute(op.name, Type.of(op.dtype).element, arguments)

    def _place(self, view: View, shift: Value | None) -> tuple[Value, int]:
        """The address of the current columns, or one for each if they are apart; and how many they are."""
        counts = view.buffer is INTEGERS
        itemsize, stride = 1 if counts else view.buffer.dtype.itemsize, view.strides[-1]
        place = self.starts[view]
        offset = None if shift is None else shift * itemsize
        if stride == 1 and not counts and not (offset and offset.type.lanes):
            return place + (offset or 0) + self.column * itemsize, self.lanes
        if stride != 0:
            along = (self.f.sequence("i64", range(self.lanes)) + self.column) * self.words.size(stride * itemsize)
            offset = along + (offset or 0)
        return (place, 0) if offset is None else (place + offset, offset.type.lanes)

    def _load(self, view: View, shift: Value | None = None) -> Value:
        type = Type("i8") if view.buffer.dtype == BOOL else Type.of(view.buffer.dtype)
        if view.strides[-1] in _SHORT_STRIDES and shift is None and view.buffer is not INTEGERS:
            value = self._load_spaced(view, type)
        else:
            place, lanes = self._place(view, shift)
            if view.buffer is INTEGERS:
                return place
            self._fetch_ahead(view, place, lanes if shift is None else 0, to_write=False)
            padded = view.buffer.role == "local" and not place.type.lanes
            value = self.f.load(Type(type.element, lanes), place, self.mask if lanes and not padded else None)
        return value.differs(0) if view.buffer.dtype == BOOL else value

    def _load_spaced(self, view: View, type: Type) -> Value:
        """Every second or fourth element, say: a wide load and a shuffle are quicker than a gather."""
        f, stride, lanes = self.f, int(view.strides[-1]), self.lanes
        used = self.mask or f.constant(Type("i1", lanes), 1)
        picks = [lanes if i % stride else i // stride for i in range(lanes * stride)]
        place = self.starts[view] + self.column * (stride * view.buffer.dtype.itemsize)
        wide = f.load(Type(type.element, len(picks)), place, f.shuffle(used, f.constant(used.type, 0), picks))
        return f.shuffle(wide, wide, range(0, len(picks), stride))

    def _store(self, store: Store, value: Value) -> None:
        shift = None if store.shift is None else self.values[store.shift]
        if self.accumulates:
            value = combine(str(store.combine), self._load(store.view, shift), value)
        if value.type.element == "i1":
            value = self.f.convert("zext", value, "i8")
        place, lanes = self._place(store.view, shift)
        self._fetch_ahead(store.view, place, lanes, to_write=True)
        # A load cannot take its value from a masked store that is still in flight, and locals have room to spare.
        padded = store.view.buffer.role == "local" and store.view.offset + self.sweep.width == store.view.buffer.size
        self.f.store(value, place, self.mask if lanes and (place.type.lanes or not padded) else None)

    def _fetch_ahead(self, view: View, place: Value, lanes: int, to_write: bool) -> None:
        """Prefetch where the processor would not: a loop's next step, and lines that other cores must give up."""
        if not lanes or place.type.lanes or view.buffer.role == "local" or self.accumulates:
            return
        if self.loop is None:
            if to_write:
                self.f.prefetch(place + _AHEAD_BYTES, 3, to_write)
            return
        stride = sizes.split_multiples(view.resolved().offset, sizes.named(self.loop.step))[0]
        if stride != 0:
            distance = stride * view.buffer.dtype.itemsize * (-1 if self.loop.reverse else 1)
            self.f.prefetch(place + self.words.size(distance), 3 if to_write else 2, to_write)

    def _check(self, report: Value, x: Value, ok: Value, limit: Value) -> Value:
        f = self.f
        lanes = max(value.type.lanes for value in (x, ok, limit))
        x, ok, limit = (f.spread(value, lanes) for value in (x, ok, limit))
        bad = ok ^ 1 if self.mask is None or not lanes else (ok ^ 1) & self.mask
        bits = f.emit(Type(f"i{lanes}"), f"bitcast {bad} to i{lanes}") if lanes else bad
        with f.when(bits.differs(0)):
            first = f.external(f"llvm.cttz.{bits.type}", bits.type, bits, f.constant(Type("i1"), 1))
            found = [f.emit(I64, f"extractelement {v}, {first}") if lanes else v for v in (x, limit)]
            f.call("@report", report, *found, returns=VOID)
        return f.select(ok, x, 0)
