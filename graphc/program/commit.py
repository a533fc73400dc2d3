"""The commit phase: updating variables in place, although every update must read the old values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives.elementwise import CHECK
from graphc.program import tuning
from graphc.program.emit import Emitter, temporary, with_a_last_axis
from graphc.program.expressions import Expr, load, sweep_of
from graphc.program.fuse import Block
from graphc.program.in_place import writes_to
from graphc.program.memory import Buffer, View
from graphc.program.program import Kernel, RowKernel, kernels


class _Group:
    """Variables of one shape whose updates share elementwise work, such as a param and its moments."""

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.nodes: list[Tensor] = []


class Commit:
    """Elementwise work that only updates need is left to the commit, where it makes one pass over memory.

    So is a write of some rows of a variable, which is made in place. `needs` is what the compute phase must provide.
    """

    def __init__(self, outputs: Sequence[Tensor], updates: Mapping[Variable, Tensor]) -> None:
        self.writes = {each: found for each, value in updates.items() if (found := writes_to(each, value))}
        self.updates = {each: value for each, value in updates.items() if each.size and each not in self.writes}
        operands = [x for writes in self.writes.values() for put in writes for x in put.inputs[1:]]
        order = walk.nodes([*outputs, *self.updates.values(), *operands])
        self.deferred = _deferred(order, [*outputs, *operands])
        self.groups = self._grouped(order)
        for group in self.groups:
            if len(group.nodes) > tuning.MAX_COMMIT_OPS:
                self.deferred -= set(group.nodes)
        self.groups = self._grouped(order)
        read = [*self.updates.values(), *(x for node in order if node in self.deferred for x in node.inputs)]
        self.needs = [node for node in dict.fromkeys([*read, *operands]) if node not in self.deferred]

    def _grouped(self, order: Sequence[Tensor]) -> list[_Group]:
        links: dict[Tensor, list[Tensor]] = defaultdict(list)
        pairs = [(node, x) for node in self.deferred for x in node.inputs if x in self.deferred]
        for a, b in pairs + [pair for pair in self.updates.items() if pair[1] in self.deferred]:
            links[a].append(b)
            links[b].append(a)
        group_of: dict[Tensor, _Group] = {}
        for variable in self.updates:
            if variable not in group_of:
                group_of |= dict.fromkeys(walk.postorder(list[Tensor]([variable]), links.__getitem__), _Group())
            group_of[variable].variables.append(variable)
        for node in filter(self.deferred.__contains__, order):
            group_of[node].nodes.append(node)
        return list(dict.fromkeys(group_of[variable] for variable in self.updates))

    def kernels(
        self, values: Mapping[Tensor, Expr], destinations: Mapping[Variable, View], emit: Emitter
    ) -> list[Kernel]:
        changing = {view.buffer for view in destinations.values()}
        swept = [self._kernel(group, values, destinations, changing, emit) for group in self.groups]
        staged = Emitter(Block())
        for variable, writes in self.writes.items():
            for put, view in writes.items():
                staged.source = emit.source = put.source
                rows, indices = (_old_value(values[x], x, changing, set(), emit) for x in put.inputs[1:])
                staged.write(rows, indices, put.inputs[2].shape, view._replace(buffer=destinations[variable].buffer))
        return [*swept, *kernels(staged.block.items)]

    def _kernel(
        self,
        group: _Group,
        values: Mapping[Tensor, Expr],
        destinations: Mapping[Variable, View],
        changing: set[Buffer],
        emit: Emitter,
    ) -> RowKernel:
        own = {destinations[variable] for variable in group.variables}
        known: dict[Tensor, Expr] = {}

        def value(node: Tensor) -> Expr:
            if node not in known:
                known[node] = _old_value(values[node], node, changing, own, emit)
            return known[node]

        for node in group.nodes:
            known[node] = Expr(node.op.name, node.dtype, [value(x) for x in node.inputs])
        stores = [(with_a_last_axis(destinations[each]), value(self.updates[each])) for each in group.variables]
        sweep = sweep_of(stores).with_views(with_a_last_axis)
        sources = {self.updates[variable].source for variable in group.variables}
        return RowKernel(stores[0][0].shape[:-1], [sweep], sources)


def _deferred(order: Sequence[Tensor], outputs: Sequence[Tensor]) -> set[Tensor]:
    needed_early, deferred = set(outputs), set()
    for node in reversed(order):
        if node.op.kind == "elementwise" and node.op is not CHECK and node not in needed_early:
            deferred.add(node)
        else:
            needed_early.update(node.inputs)
    return deferred


def _old_value(expr: Expr, node: Tensor, changing: set[Buffer], own: set[View], emit: Emitter) -> Expr:
    """`expr`, such that the commit reads what it was before."""
    if not _may_change(expr, changing, own):
        return expr
    emit.source = node.source
    return _snapshot(expr, node, emit)


def _may_change(expr: Expr, changing: set[Buffer], own: set[View]) -> bool:
    """Whether `expr` reads a variable that is being updated, other than the very element that it replaces."""
    if expr.name == "load" and expr.known_view.buffer in changing and (expr.args or expr.known_view not in own):
        return True
    return any(_may_change(arg, changing, own) for arg in expr.args)


def _snapshot(expr: Expr, node: Tensor, emit: Emitter) -> Expr:
    """A copy, made in the compute phase. What is only broadcast is copied once."""
    view = expr.view
    if view is None:
        return emit.store(expr, temporary(node.shape, node.dtype))
    small = tuple(1 if stride == 0 else size for size, stride in zip(view.shape, view.strides))
    copy = emit.store(load(view.laid_out(small, view.strides)), temporary(small, node.dtype))
    return copy.viewed(lambda stored: stored.broadcast(node.shape))
