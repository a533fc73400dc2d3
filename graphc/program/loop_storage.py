"""Where a loop keeps its carries and its results."""

from collections.abc import Mapping

from graphc.compiler.schedule import Region
from graphc.graph import sizes
from graphc.graph.dtypes import BOOL, FLOAT64
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.primitives.elementwise import AND, WHERE
from graphc.primitives.loops import FINAL, STACK, TOTAL
from graphc.primitives.views import BROADCAST
from graphc.program.emit import temporary
from graphc.program.expressions import Expr, cast, load
from graphc.program.memory import Buffer, View


def _window(sequence: View, position: Dim) -> View:
    element = sequence.at(position)
    size = sizes.product(element.shape)
    window = Buffer("window", sequence.buffer.dtype, size, parent=sequence.buffer, start=element.offset)
    return element._replace(buffer=window, offset=0)


def _held_unless(flag: Tensor, carry: Tensor, following: Tensor) -> bool:
    if following.op is not WHERE:
        return following is carry
    condition, _, otherwise = following.inputs
    return otherwise is carry and flag is (condition.inputs[0] if condition.op is BROADCAST else condition)


class LoopStorage:
    """A carry alternates between two places, or moves through its own history if that is wanted anyway.

    A stack that is an output is made in its place in `destinations`.
    """

    def __init__(self, region: Region, depth: int, destinations: Mapping[Tensor, View]) -> None:
        self.loop, self._destinations = region.loop, destinations
        self.step, self.parity = f"#step{depth}", f"#parity{depth}"
        self.first: list[View] = []  # where each carry's initial value goes
        self.carries: list[tuple[View, View]] = []
        self.writes: list[tuple[Tensor, View]] = []  # what each step must leave where
        self.totals: dict[Tensor, View] = {}
        self._stacks: dict[Tensor, View] = {}
        self._last: list[View] = []
        stacked = {result.inputs[1] for result in region.results if result.op is STACK}
        for carry, following in zip(self.loop.carries, self.loop.nexts):
            self._add_carry(carry, following, carry in stacked or following in stacked)
        self.results = {result: self._result(result) for result in region.results}

    def running(self) -> View | None:
        """A flag that stays false once it is, and then holds every carry still, as in `while_loop`."""
        if any(result.op is not FINAL for result in self.results):
            return None
        pairs = list(zip(self.loop.carries, self.loop.nexts))
        for (flag, following), (read, _) in zip(pairs, self.carries):
            latches = following.op is AND and flag.shape == () and any(x is flag for x in following.inputs)
            if latches and flag.dtype == BOOL and all(c is flag or _held_unless(following, c, n) for c, n in pairs):
                return read
        return None

    def _add_carry(self, carry: Tensor, following: Tensor, keep_history: bool) -> None:
        length, back = self.loop.length, int(self.loop.reverse)
        places = temporary((length + 1 if keep_history else 2, *carry.shape), carry.dtype)
        if keep_history:
            step = sizes.named(self.step)
            read, written, first, last = step + back, step + 1 - back, length * back, length * (1 - back)
            self._stacks[carry] = places.sliced(0, back, 1, length)
            self._stacks[following] = places.sliced(0, 1 - back, 1, length)
        else:
            read, written = sizes.named(self.parity), 1 - sizes.named(self.parity)
            first, last = ((length - 1) % 2, 1) if back else (0, length % 2)
        self.first.append(places.at(first))
        self._last.append(places.at(last))
        self.carries.append((_window(places, read), _window(places, written)))
        self.writes.append((following, self.carries[-1][1]))

    def _result(self, result: Tensor) -> Expr:
        value = result.inputs[1]
        if result.op is FINAL:
            return load(self._last[self.loop.position(value)])
        if result.op is TOTAL:
            wide = FLOAT64 if value.dtype.kind == "f" else value.dtype
            return cast(load(self.totals.setdefault(value, temporary(value.shape, wide))), value.dtype)
        if value not in self._stacks:
            destination = self._destinations.get(result)
            self._stacks[value] = (
                destination
                if destination and destination.buffer.role == "output"
                else temporary(result.shape, result.dtype)
            )
            self.writes.append((value, _window(self._stacks[value], sizes.named(self.step))))
        return load(self._stacks[value])
