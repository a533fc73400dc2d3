"""Reverse-mode differentiation: it replaces each recorded `vjp` with the backward graph."""

from collections import defaultdict
from collections.abc import Sequence

from graphc.compiler import residuals
from graphc.compiler.cotangents import Cotangent, pull_through, summed
from graphc.compiler.rewrite import Rule
from graphc.compiler.schedule import Region, Schedule, schedule
from graphc.graph import walk
from graphc.graph.context import deriving
from graphc.graph.dtypes import BOOL
from graphc.graph.tensor import Tensor
from graphc.primitives import views
from graphc.primitives.leaves import literal
from graphc.primitives.lookups import TAKE
from graphc.primitives.loops import (
    AT,
    FINAL,
    STACK,
    TOTAL,
    Loop,
    Mode,
    instantiate,
    level,
    new_argument,
    new_index,
    scope_of,
    trips,
)
from graphc.primitives.markers import CUSTOM, GRADIENT, STOP_GRADIENT, VJP
from graphc.primitives.tuples import RESULT, may_be_floating, result_types


def expansion() -> Rule:
    """The rule that expands gradients. The driver works from the leaves up, so the innermost go first."""
    expanded: dict[Tensor, list[Tensor]] = {}
    places: dict[Tensor, int] = {}  # in one order, inputs first, so that no request walks the graph before it again

    def differentiate(node: Tensor) -> Tensor:
        (request,) = node.inputs
        if request not in expanded:
            count, inputs = request.attrs["count"], request.inputs
            for each in walk.nodes(inputs, lambda x: x not in places):
                places[each] = len(places)
            first = min(places[x] for x in inputs[2 * count :])  # nothing before it can depend on what is asked for
            order = schedule(inputs[:count], done=lambda x: places[x] < first and x.free <= request.free)
            expanded[request] = _vjp(order, inputs[:count], inputs[count : 2 * count], inputs[2 * count :])
        position: int = node.attrs["position"]
        return expanded[request][position]

    return Rule("differentiate", (GRADIENT,), differentiate)


def merge_gradient_requests(outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """`[grad(loss, p) for p in params]` becomes one request, or each would get a backward loop of its own."""
    groups: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
    for node in walk.nodes(outputs):
        if node.op is GRADIENT and _target(node).op.kind == "leaf" and not _target(node).free:
            groups[tuple(map(id, _question(node)))].append(node)
    merged: dict[Tensor, Tensor] = {}
    for group in groups.values():
        if len({node.inputs[0] for node in group}) > 1:
            with deriving(group[0].source):
                question = _question(group[0])
                request = VJP(*question, *map(_target, group), count=len(question) // 2)
                merged |= {node: GRADIENT(request, position=i) for i, node in enumerate(group)}
    return merged


def _question(gradient: Tensor) -> Sequence[Tensor]:
    """The outputs and cotangents of a gradient's request."""
    (request,) = gradient.inputs
    return request.inputs[: 2 * request.attrs["count"]]


def _target(gradient: Tensor) -> Tensor:
    position: int = gradient.attrs["position"]
    return gradient.inputs[0].inputs[len(_question(gradient)) + position]


def _vjp(order: Schedule, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wrt: Sequence[Tensor]) -> list[Tensor]:
    active = set(wrt)
    _spread_activity(order, active)
    backward = _Backward(active)
    for output, seed in zip(outputs, seeds):
        backward.add(output, Cotangent(seed))
    backward.run(order)
    return [backward.value_or_zeros(x) for x in wrt]


def _operands(node: Tensor) -> Sequence[Tensor]:
    """The inputs that a gradient can flow to."""
    if node.op is CUSTOM:
        return node.inputs[2 : len(node.inputs) // 2 + 1]
    return () if node.op is STOP_GRADIENT else node.inputs


def _spread_activity(order: Schedule, active: set[Tensor]) -> None:
    """Add to `active` the floating nodes and tuples that depend on it."""
    for item in order.items:
        if isinstance(item, Tensor):
            if may_be_floating(item) and not active.isdisjoint(_operands(item)):
                active.add(item)
            continue
        loop, reached = item.loop, -1
        while reached != len(active):
            reached = len(active)
            _spread_activity(item.body, active)
            sources = zip(loop.initials, loop.nexts)
            active.update(carry for carry, pair in zip(loop.carries, sources) if not active.isdisjoint(pair))
        active.update(result for result in item.results if result.inputs[1] in active)


class _Backward:
    """One backward walk over one level of the graph."""

    def __init__(self, active: set[Tensor], step: Tensor | None = None) -> None:
        self.active = active
        self.step = step  # the index of the loop whose body this is
        self.parts: dict[Tensor, list[Cotangent]] = defaultdict(list)
        self.result_parts: dict[tuple[Tensor, int], list[Cotangent]] = defaultdict(list)  # by tuple and position

    def add(self, node: Tensor, cotangent: Cotangent) -> None:
        if node in self.active:
            self.parts[node].append(cotangent)

    def cotangent(self, node: Tensor) -> Cotangent | None:
        if not self.parts.get(node):
            return None
        with deriving(node.source):
            self.parts[node] = [summed(self.parts[node])]
        return self.parts[node][0]

    def value(self, node: Tensor) -> Tensor | None:
        cotangent = self.cotangent(node)
        return None if cotangent is None else cotangent.settled()

    def value_or_zeros(self, node: Tensor) -> Tensor:
        value = self.value(node)
        return views.full(node.shape, 0, node.dtype) if value is None else value

    def is_element(self, node: Tensor) -> bool:
        """Whether `node` reads a sequence at this loop's step."""
        return node.op is AT and node.inputs[1] is self.step

    def run(self, order: Schedule) -> None:
        for item in reversed(order.items):
            if isinstance(item, Region):
                with deriving(item.results[0].source):
                    self.through_loop(item)
            elif item.op.kind == "tuple":
                with deriving(item.source):
                    self.through_tuple(item)
            elif not self.is_element(item) and (cotangent := self.cotangent(item)) is not None:
                with deriving(item.source):
                    self.through_node(item, cotangent)

    def through_tuple(self, node: Tensor) -> None:
        """The rule gets the cotangents of all the results at once."""
        parts = [self.result_parts[node, position] for position in range(len(result_types(node)))]
        if not any(parts):
            return
        assert node.op.gradient is not None, f"{node.op} has no gradient"
        cotangents = [summed(each).settled() if each else None for each in parts]
        for i, x in enumerate(node.inputs):
            if x in self.active and (value := node.op.gradient(cotangents, node, i)) is not None:
                self.add(x, Cotangent(value))

    def through_node(self, node: Tensor, cotangent: Cotangent) -> None:
        if node.op is RESULT:
            self.result_parts[node.inputs[0], node.attrs["position"]].append(cotangent)
            return
        if node.op is CUSTOM:
            for x, value in zip(_operands(node), _custom_cotangents(node, cotangent.settled())):
                self.add(x, Cotangent(value))
            return
        for i, x in enumerate(_operands(node)):
            if x in self.active and (pulled := pull_through(node, i, cotangent)) is not None:
                self.add(x, pulled)

    def through_loop(self, region: Region) -> None:
        """The gradient of a loop is a loop the other way, which carries the cotangents of the carries."""
        seeds = {result: value for result in region.results if (value := self.value(result)) is not None}
        if not seeds:
            return
        forward, reversal = region.loop, _Reversal(region.results[0].inputs[0])
        step = reversal.step
        kept = _influential_carries(region, list(seeds), self.active)
        carries = {i: new_argument(scope_of(step), forward.carries[i].shape, forward.carries[i].dtype) for i in kept}
        body = _Backward(self.active, forward.step)
        for i, carry in carries.items():
            body.add(forward.nexts[i], Cotangent(carry))
        last = {i: views.full(carry.shape, 0, carry.dtype) for i, carry in carries.items()}
        for result, seed in seeds.items():
            if result.op is FINAL:
                last[forward.position(result.inputs[1])] = seed
            else:
                body.add(result.inputs[1], Cotangent(reversal.element(seed) if result.op is STACK else seed))
        body.run(region.body)

        elements = [item for item in region.body.items if isinstance(item, Tensor) and body.is_element(item)]
        reads = {x: value for x in [*elements, *region.body.captured] if (value := body.value(x)) is not None}
        nexts = [body.value_or_zeros(forward.carries[i]) for i in kept]
        values = residuals.read_from_backward([*nexts, *reads.values()], region, reversal.position, reversal.element)
        loop = reversal.loop([*carries.values()], [*last.values()], values[: len(kept)])
        for i, carry in carries.items():
            self.add(forward.initials[i], Cotangent(FINAL(loop, carry)))
        for x, value in zip(reads, values[len(kept) :]):
            if body.is_element(x):
                self.add(x.inputs[0], Cotangent(reversal.stacked(loop, value)))
            else:
                self.add(x, Cotangent(TOTAL(loop, value)))


class _Reversal:
    """The loop that takes the steps of `header` from last to first. `position` is the step that it is undoing.

    A conditional loop's last step is known only at the call, so its reversal counts up and ends after as many.
    """

    def __init__(self, header: Tensor) -> None:
        self.forward = forward = Loop.of(header)
        self.step = self.position = new_index(forward.length, Mode.PLAIN if forward.is_latched else forward.mode)
        self._flag: list[Tensor] = []  # the carry, its initial value and its next one
        if forward.is_conditional and forward.length == 1:
            self._flag = [new_argument(scope_of(self.step), (), BOOL), forward.initials[0], literal(False, BOOL)]
        elif forward.is_conditional:
            count = trips(header)
            self._flag = [new_argument(scope_of(self.step), (), BOOL), count > 0, self.step + 1 < count]
            self.position = count - 1 - self.step

    def element(self, sequence: Tensor) -> Tensor:
        return (AT if self.position is self.step else TAKE)(sequence, self.position)

    def loop(self, carries: list[Tensor], initials: list[Tensor], nexts: list[Tensor]) -> Tensor:
        carries, initials, nexts = (self._flag[i : i + 1] + part for i, part in enumerate((carries, initials, nexts)))
        return Loop(self.step, carries, initials, nexts, not (self.forward.reverse or self._flag)).node()

    def stacked(self, loop: Tensor, value: Tensor) -> Tensor:
        """The cotangent of a sequence. Of conditional loops only a branch reads one, and it is zero if not taken."""
        return views.reshape(TOTAL(loop, value), (1, *value.shape)) if self._flag else STACK(loop, value)


def _influential_carries(region: Region, results: list[Tensor], active: set[Tensor]) -> list[int]:
    """The carries that can get a cotangent. A zero one for any other could turn an inf into NaN."""
    loop = region.loop
    following = dict(zip(loop.carries, loop.nexts))

    def sources(node: Tensor) -> list[Tensor]:
        if node in following:
            return [following[node]]
        if level(node) < loop.scope:
            return []
        if node.op.kind == "loop":
            return [*node.inputs[0].inputs, node.inputs[1]]
        return [x for x in _operands(node) if x in active]

    reached = set(walk.postorder([result.inputs[1] for result in results], sources))
    return [i for i, carry in enumerate(loop.carries) if carry in reached and carry in active]


def _custom_cotangents(node: Tensor, cotangent: Tensor) -> list[Tensor]:
    """The user's backward graph, applied."""
    placeholder, pulled = node.inputs[1], node.inputs[len(node.inputs) // 2 + 1 :]
    return instantiate(pulled, {placeholder: cotangent})
