"""Real branches. `cond` is declared as a select; this moves the work that only one side needs into a conditional loop.

That loop has one step, so gradients, schedules and backends need nothing else to run it only when it is taken.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from graphc.graph import sizes, walk
from graphc.graph.context import deriving
from graphc.graph.dtypes import BOOL
from graphc.graph.primitive import Native, rebuild
from graphc.graph.tensor import Tensor
from graphc.primitives import views
from graphc.primitives.elementwise import WHERE
from graphc.primitives.host import HOST_CALL
from graphc.primitives.leaves import literal
from graphc.primitives.lookups import PUT, SCATTER
from graphc.primitives.loops import (
    ARGUMENT,
    AT,
    LOOP,
    STACK,
    Loop,
    Mode,
    level,
    new_argument,
    new_index,
    new_serial,
    scope_of,
)
from graphc.primitives.markers import BRANCH, GATE, GRADIENT, VJP
from graphc.primitives.matmul import MATMUL
from graphc.primitives.tuples import RESULT

# Elementwise operations. Below this a select is quicker, since it fuses with its neighbours and can leave a loop.
_WORTH_A_BRANCH = 20_000
_MULTIPLY_ADDS_PER_OPERATION = 8


@dataclass(eq=False)
class _Branch:
    markers: list[Tensor]  # its results
    body: list[Tensor]  # the work that nothing else needs, inputs first


def make_branches(graph: Sequence[Tensor]) -> list[Tensor]:
    """Each round converts the branches that lie in no other."""
    while branches := _outermost(graph):
        graph = _converted(graph, branches)
    return list(graph)


def _unit(node: Tensor) -> Hashable:
    """The results of a loop, a tuple or a gradient request move together, or it would run twice."""
    return (node.inputs[0], level(node)) if node.op.kind == "loop" or node.op in (RESULT, GRADIENT) else node


def _outermost(graph: Sequence[Tensor]) -> list[_Branch]:
    nodes = walk.nodes(graph)
    if all(node.op is not BRANCH for node in nodes):
        return []
    position = {node: i for i, node in enumerate(nodes)}
    uses = Counter(_unit(x) for x in [*graph, *(x for node in nodes for x in node.inputs)])
    units: dict[Hashable, list[Tensor]] = defaultdict(list)
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    for node in reversed(nodes):
        units[_unit(node)].append(node)
        if node.op is BRANCH:
            groups[node.attrs["branch"], node.inputs[1], level(node)].append(node)
    found, nested = [], set[Tensor]()
    for markers in groups.values():
        if nested.isdisjoint(markers):
            inner = _read_by_others(markers, position)
            found += [_Branch([x], []) for x in inner]
            markers = [x for x in markers if x not in inner]
            found.append(_Branch(markers, _body(markers, uses, units, inner)))
            nested.update(found[-1].body)
    return found


def _read_by_others(markers: Sequence[Tensor], position: dict[Tensor, int]) -> set[Tensor]:
    """Those that cannot be results of the same loop, as when a second update of a variable reads the first."""
    start = min(position[x] for x in markers)
    return set(markers).intersection(walk.nodes([x.inputs[0] for x in markers], lambda x: position[x] >= start))


def _body(
    markers: Sequence[Tensor], uses: Counter[Hashable], units: dict[Hashable, list[Tensor]], outside: set[Tensor]
) -> list[Tensor]:
    """What only `markers` need, at their own level of loops, with the whole of any loop among it."""
    depth, seen, own = level(markers[0]), Counter[Hashable](), set[Tensor]()
    pending = [marker.inputs[0] for marker in markers]
    for node in pending:
        seen[unit := _unit(node)] += 1
        is_element = node.op is AT and level(node) == depth  # its index must remain the step of the outer loop
        stays = is_element or not node.inputs or node in outside
        if seen[unit] == uses[unit] and level(node) >= depth and not stays:
            own.update(units[unit])
            pending += [x for each in units[unit] for x in each.inputs]
    own = {node for node in own if views.literal_value(node) is None}
    return walk.nodes([x.inputs[0] for x in markers], lambda x: x in own or x.op is LOOP or level(x) > depth)


def _is_worthwhile(branch: _Branch) -> bool:
    """A branch would also make a copy of a table that it writes to, which a select does not."""
    body = [node for node in branch.body if node.op.kind != "view" and node.op is not GATE]
    if any(node.op in (LOOP, HOST_CALL, VJP) or isinstance(node.op.lowering, Native) for node in body):
        return True
    work = [x.size * x.inputs[0].shape[-1] // _MULTIPLY_ADDS_PER_OPERATION for x in body if x.op is MATMUL]
    if not any(node.op in (PUT, SCATTER) for node in body):
        work += [x.size for node in body for x in (node, *node.inputs[:1])]
    may_be_large = not level(branch.markers[0]) and sizes.names(*work)
    return bool(may_be_large) or sum(map(sizes.typical, work)) >= _WORTH_A_BRANCH


def _differentiated_twice(graph: Sequence[Tensor]) -> set[Tensor]:
    """A branch with a `where` among these stays a select: its protection against NaN would end at the saved values."""
    for _ in range(2):
        graph = [x for node in walk.nodes(graph) if node.op is VJP for x in node.inputs]
    return set(walk.nodes(graph))


def _converted(graph: Sequence[Tensor], branches: Sequence[_Branch]) -> list[Tensor]:
    twice = _differentiated_twice(graph)
    guarded = [x for x in branches if any(y.op is WHERE and y.dtype.kind == "f" and y in twice for y in x.body)]
    real = {marker: x for x in branches if _is_worthwhile(x) and x not in guarded for marker in x.markers}
    selects = {marker for branch in branches for marker in branch.markers} - real.keys()

    def needs(node: Tensor) -> Sequence[Tensor]:
        return [x for marker in real[node].markers for x in marker.inputs] if node in real else node.inputs

    new: dict[Tensor, Tensor] = {}
    for node in walk.postorder(graph, needs):
        if node in real and node not in new:
            with deriving(node.source):
                new |= zip(real[node].markers, _as_loop(real[node], new))
        elif node not in real:
            inputs = [new[x] for x in node.inputs]
            new[node] = inputs[0] if node in selects else walk.with_inputs(node, inputs)
    return [new[x] for x in graph]


def _as_loop(branch: _Branch, outside: dict[Tensor, Tensor]) -> list[Tensor]:
    """The branch's results, which hold leftovers if it is not taken. `outside` has the new form of what it reads."""
    wanted, step = branch.markers[0].inputs[1], new_index(1, Mode.CONDITIONAL)
    scopes = {old: new_serial() for old in sorted({scope_of(x) for x in branch.body if x.op is ARGUMENT})}
    inside: dict[Tensor, Tensor] = {}

    @functools.cache
    def entered(x: Tensor) -> Tensor:
        """What a body reads as its step's element keeps all that follows from it inside."""
        return x if views.literal_value(x) is not None else AT(views.reshape(x, (1, *x.shape)), step)

    for node in branch.body:
        with deriving(node.source):
            wrt = 2 * node.attrs["count"] if node.op is VJP else len(node.inputs)  # outer uses count in a gradient too
            inputs = [
                inside[x] if x in inside else entered(outside[x]) if i < wrt else outside[x]
                for i, x in enumerate(node.inputs)
            ]
            if node.op is ARGUMENT:
                inside[node] = rebuild(node, scope=scopes[scope_of(node)])
            else:
                inside[node] = inputs[0] if node.op is GATE and node.inputs[1] is wanted else rebuild(node, *inputs)
    flag = new_argument(scope_of(step), (), BOOL)
    loop = Loop(step, [flag], [outside[wanted]], [literal(False, BOOL)], reverse=False).node()
    results = [marker.inputs[0] for marker in branch.markers]
    return [views.reshape(STACK(loop, inside[y]), y.shape) if y in inside else outside[y] for y in results]
