"""Loads and stores along one row, a vector of columns at a time."""

from collections.abc import Mapping, Sequence

from graphc.graph.dtypes import BOOL
from graphc.graph.sizes import Dim
from graphc.program.memory import View
from graphc.program.sweeps import Store, Sweep
from graphc_kernels.cpu import tuning
from graphc_kernels.cpu.instructions import combine
from graphc_kernels.cpu.ir import Type, Value
from graphc_kernels.cpu.kernel_args import KernelArgs


def interleaved(views: Sequence[View]) -> dict[View, list[View]]:
    """Each view's interleaved group: strided views that together cover consecutive elements, in order."""
    free, found = set(views), dict[View, list[View]]()
    for view in views:
        if view.strides[-1] in tuning.SHORT_STRIDES:
            group = [view._replace(offset=view.offset + i) for i in range(int(view.strides[-1]))]
            if free.issuperset(group):
                free -= set(group)
                found |= dict.fromkeys(group, group)
    return found


def _storable(value: Value) -> Value:
    return value.function.convert("zext", value, "i8") if value.type.element == "i1" else value


class RowAccess:
    """The memory of the row at `position`. Until `move_to` is called, only what is the same all along it."""

    def __init__(
        self, args: KernelArgs, sweep: Sweep, position: Sequence[Value], lanes: int, accumulates: bool
    ) -> None:
        self.args, self.f, self.width, self.lanes = args, args.function, sweep.width, lanes
        self.accumulates = accumulates
        indices = {op.view for op in sweep.indices()}
        self.starts = {
            view: args.first_index(view, position) if view in indices else args.row_start(view, position)
            for view in dict.fromkeys(sweep.views())
        }
        self._interleaved_loads = interleaved([op.view for op in sweep.loads() if not op.args])
        self._interleaved_stores = interleaved([store.view for store in sweep.stores if not store.combine])
        self.move_to(args.size(0), None)

    def move_to(self, column: Value, left: Value | None) -> None:
        """Go to the vector at `column`. If it may not be full, `left` is how many columns remain."""
        self._column, self._left = column, left
        self.mask = None if left is None else self.f.first_lanes(left, self.lanes)
        self._loaded: dict[View, list[Value]] = {}

    def index(self, view: View) -> Value:
        """The value of an index op at the current columns."""
        return self.starts[view] + self._along(view.strides[-1]) if view.strides[-1] != 0 else self.starts[view]

    def _along(self, stride: Dim) -> Value:
        return (self.f.sequence("i64", range(self.lanes)) + self._column) * self.args.size(stride)

    def load(self, view: View, shift: Value | None = None) -> Value:
        element = "i8" if view.buffer.dtype == BOOL else Type.of(view.buffer.dtype).element
        if view.strides[-1] in tuning.SHORT_STRIDES and shift is None:
            value = self._load_strided(view, element)
        else:
            place, lanes = self._place(view, shift)
            self._fetch_ahead(view, place, lanes if shift is None else 0, to_write=False)
            padded = view.buffer.role == "local" and not place.type.lanes
            value = self.f.load(Type(element, lanes), place, self.mask if lanes and not padded else None)
        return value.differs(0) if view.buffer.dtype == BOOL else value

    def store_all(self, stores: Sequence[Store], values: Mapping[int, Value], lanes: int) -> None:
        stored = {store.view: self.f.splat(values[store.value], lanes) for store in stores}
        for store in stores:
            if store.view not in self._interleaved_stores:
                self._store(store, stored[store.view], None if store.shift is None else values[store.shift])
            elif store.view == (group := self._interleaved_stores[store.view])[0]:
                self._store_interleaved(group, [_storable(stored[view]) for view in group])

    def _place(self, view: View, shift: Value | None) -> tuple[Value, int]:
        """The address of the current columns, or one for each if they are apart; and how many they are."""
        itemsize, stride = view.buffer.dtype.itemsize, view.strides[-1]
        place = self.starts[view]
        offset = None if shift is None else shift * itemsize
        # At a constant address, a local becomes a register. Parts must not: LLVM 22 can join them in the wrong order.
        whole = view.buffer.role == "local" and stride == 1 and self.width == view.buffer.size
        if whole and shift is None and self._column.text == "0":
            return place, self.lanes
        if stride == 1 and not (offset and offset.type.lanes):
            return place + (offset or 0) + self._column * itemsize, self.lanes
        if stride != 0:
            offset = self._along(stride * itemsize) + (offset or 0)
        return (place, 0) if offset is None else (place + offset, offset.type.lanes)

    def _store(self, store: Store, value: Value, shift: Value | None) -> None:
        view = store.view
        if self.accumulates and store.combine != "set":
            value = combine(str(store.combine), self.load(view, shift), value)
        place, lanes = self._place(view, shift)
        self._fetch_ahead(view, place, lanes, to_write=True)
        # A load cannot take its value from a masked store that is still in flight, and locals have room to spare.
        padded = view.buffer.role == "local" and view.offset + self.width == view.buffer.size
        self.f.store(_storable(value), place, self.mask if lanes and (place.type.lanes or not padded) else None)

    def _pieces(self, group: list[View]) -> list[tuple[Value, Value]]:
        """The address and the mask of each vector that the current columns of strided views lie in."""
        first, lanes = group[0], self.lanes
        stride, itemsize = int(first.strides[-1]), first.buffer.dtype.itemsize
        place = self.starts[first] + self._column * (stride * itemsize)
        columns = self.args.size(lanes) if self._left is None else self._left.at_most(lanes)
        count = (columns - 1) * stride + len(group)
        return [(place + i * lanes * itemsize, self.f.first_lanes(count - i * lanes, lanes)) for i in range(stride)]

    def _load_strided(self, view: View, element: str) -> Value:
        stride, group = int(view.strides[-1]), self._interleaved_loads.get(view, [view])
        if group[0] not in self._loaded:
            self._loaded[group[0]] = [self.f.load(Type(element, self.lanes), *piece) for piece in self._pieces(group)]
        return self.f.shuffle_many(self._loaded[group[0]], range(group.index(view), self.lanes * stride, stride))

    def _store_interleaved(self, group: list[View], values: list[Value]) -> None:
        order = [i % len(group) * self.lanes + i // len(group) for i in range(len(group) * self.lanes)]
        for i, piece in enumerate(self._pieces(group)):
            self.f.store(self.f.shuffle_many(values, order[i * self.lanes : (i + 1) * self.lanes]), *piece)

    def _fetch_ahead(self, view: View, place: Value, lanes: int, to_write: bool) -> None:
        if lanes and not place.type.lanes and view.buffer.role != "local" and not (to_write and self.accumulates):
            distance = self._elements_ahead(view) * view.buffer.dtype.itemsize
            if distance != 0:
                self.f.prefetch(place + self.args.size(distance), 3 if to_write else 2, to_write)

    def _elements_ahead(self, view: View) -> Dim:
        """The prefetch distance: in a loop, to the next step's row, which the hardware cannot predict."""
        if (loop := self.args.loop) is not None:
            return loop.stride_of(view) * (-1 if loop.reverse else 1)
        shared_by_rows = not any(view.strides[:-1]) and any(size != 1 for size in view.shape[:-1])
        return 0 if shared_by_rows else tuning.PREFETCH_BYTES // view.buffer.dtype.itemsize
