"""Where a loop keeps its carries and its results."""

from collections.abc import Mapping

from graphc.compiler.schedule import Region
from graphc.graph import sizes
from graphc.graph.dtypes import FLOAT64, INT64, DType
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor
from graphc.primitives.loops import FINAL, STACK, TOTAL
from graphc.program.emit import temporary
from graphc.program.expressions import Expr, cast, constant, integer, load, scaled
from graphc.program.in_place import writes_to
from graphc.program.memory import Buffer, View


def _window(sequence: View, position: Dim) -> View:
    element = sequence.at(position)
    size = sizes.product(element.shape)
    window = Buffer("window", sequence.buffer.dtype, size, parent=sequence.buffer, start=element.offset)
    return element._replace(buffer=window, offset=0)


class LoopStorage:
    """A carry alternates between two places, or moves through its own history if that is wanted anyway.

    One that each step only writes some rows of has a single place. An output's or a branch's stack is made in its
    place in `destinations`, and a total in `shared_totals` adds straight to that of the loop around this one.
    """

    def __init__(
        self, region: Region, depth: int, destinations: Mapping[Tensor, View], shared_totals: Mapping[Tensor, View]
    ) -> None:
        self.loop, self._destinations = region.loop, destinations
        self.step, self.parity = f"#step{depth}", f"#parity{depth}"
        self.first: list[View] = []  # where each carry's initial value goes
        self.carries: list[tuple[View, View]] = []
        self.writes: list[tuple[Tensor, View]] = []  # what each step must leave where
        self.in_place: dict[Tensor, Buffer] = {}  # the writes that may change a carry where it lies
        self.totals: list[tuple[Tensor, View]] = []  # what each step must add to what
        self.zeroed: list[View] = []  # before the first step
        self.trips: View | None = None  # the count of steps taken, if a result's place depends on it
        self._stacks: dict[Tensor, View] = {}
        self._last: list[tuple[View, Dim]] = []
        stacked = {result.inputs[1] for result in region.results if result.op is STACK}
        for carry, following in zip(self.loop.carries, self.loop.nexts):
            self._add_carry(carry, following, carry in stacked or following in stacked)
        self.totals += [(x.inputs[1], shared_totals[x]) for x in region.results if x in shared_totals]
        self.results = {result: self._result(result) for result in region.results if result not in shared_totals}

    @property
    def running(self) -> View | None:
        return self.carries[0][0] if self.loop.is_conditional else None

    def _add_carry(self, carry: Tensor, following: Tensor, keep_history: bool) -> None:
        writes = None if keep_history else writes_to(carry, following)
        stays = bool(writes) or self.loop.is_branch  # a branch's flag is never written
        count, read, written, first, last = (1, 0, 0, 0, 0) if stays else self._positions(keep_history)
        places = temporary((count, *carry.shape), carry.dtype)
        window = _window(places, read)
        self.carries.append((window, window if stays else _window(places, written)))
        self.first.append(places.at(first))
        self._last.append((places, last))
        self.in_place |= dict.fromkeys(writes or (), window.buffer)
        if not stays:
            self.writes.append((following, self.carries[-1][1]))
        if keep_history and not stays:
            back = int(self.loop.reverse)
            self._stacks[carry] = places.sliced(0, back, 1, self.loop.length)
            self._stacks[following] = places.sliced(0, 1 - back, 1, self.loop.length)

    def _positions(self, keep_history: bool) -> tuple[Dim, Dim, Dim, Dim, Dim]:
        """How many places a carry has; which a step reads and writes; and which has its first and last value."""
        length, back = self.loop.length, int(self.loop.reverse)
        if keep_history:
            step = sizes.named(self.step)
            return length + 1, step + back, step + 1 - back, length * back, length * (1 - back)
        parity = sizes.named(self.parity)
        return (2, parity, 1 - parity, (length - 1) % 2, 1) if back else (2, parity, 1 - parity, 0, length % 2)

    def _result(self, result: Tensor) -> Expr:
        value = result.inputs[1]
        if result.op is FINAL:
            return self._final(*self._last[self.loop.position(value)])
        if result.op is TOTAL and self.loop.is_branch:  # the one term, or else zero
            term, taken = self._stack(value, None).at(0), load(self.first[0].broadcast(value.shape))
            return Expr("where", value.dtype, [taken, load(term), constant(0, value.dtype)])
        if result.op is TOTAL:
            total = self._new_total(value.shape, FLOAT64 if value.dtype.kind == "f" else value.dtype)
            self.totals.append((value, total))
            return cast(load(total), value.dtype)
        return load(self._stack(value, self._destinations.get(result)))

    def _new_total(self, shape: Shape, dtype: DType) -> View:
        self.zeroed.append(temporary(shape, dtype))
        return self.zeroed[-1]

    def _final(self, places: View, last: Dim) -> Expr:
        """A carry after the last step. Only the call can tell where a conditional loop leaves it."""
        if not self.loop.is_conditional or places.shape[0] == 1:
            return load(places.at(last))
        self.trips, shape = self.trips or self._new_total((), INT64), places.shape[1:]
        trips = load(self.trips.broadcast(shape))
        place = Expr("and", INT64, [trips, integer(1, shape)]) if places.shape[0] == 2 else trips
        return load(places.at(0), scaled(place, places.strides[0], shape))

    def _stack(self, value: Tensor, destination: View | None) -> View:
        if value not in self._stacks:
            is_usable = destination is not None and (destination.buffer.role == "output" or self.loop.is_branch)
            stack = (
                destination if destination and is_usable else temporary((self.loop.length, *value.shape), value.dtype)
            )
            self._stacks[value] = stack
            self.writes.append((value, stack.at(0) if self.loop.is_branch else _window(stack, sizes.named(self.step))))
        return self._stacks[value]
