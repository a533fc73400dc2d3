"""From an optimised graph to a Program."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphc.compiler.optimized import OptimizedGraph
from graphc.compiler.schedule import Region, Schedule, schedule
from graphc.errors import GraphcError
from graphc.graph import sizes
from graphc.graph.primitive import Native
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives import host, leaves, loops, views
from graphc.primitives.lookups import PUT, SCATTER, TAKE, is_scatter_add
from graphc.primitives.loops import AT, FINAL, TOTAL
from graphc.primitives.matmul import MATMUL
from graphc.primitives.reductions import COMBINE
from graphc.primitives.tuples import RESULT, result_types
from graphc.program import expressions, materialize, thin_products, tuning
from graphc.program.commit import Commit
from graphc.program.emit import Emitter, temporary
from graphc.program.expressions import Expr, constant, load
from graphc.program.fuse import Block
from graphc.program.in_place import Liveness, is_whole, reads_buffer
from graphc.program.loop_storage import LoopStorage
from graphc.program.memory import Buffer, View
from graphc.program.optimize import optimize
from graphc.program.order import in_order
from graphc.program.program import HostCall, Loop, Product, Program
from graphc.program.sweeps import Check


def lower(step: OptimizedGraph) -> Program:
    commit = Commit(step.outputs, step.updates)
    wanted = [*step.outputs, *commit.needs]
    lowering = _Lowering(materialize.count_reads(wanted) | dict.fromkeys(commit.needs, math.inf))
    inputs = [View.whole(Buffer("input", x.dtype, x.size, x), x.shape) for x in step.inputs]
    outputs = [View.whole(Buffer("output", y.dtype, y.size), y.shape) for y in step.outputs]
    lowering.values |= {x: load(view) for x, view in zip(step.inputs, inputs)}
    lowering.destinations |= zip(step.outputs, outputs)
    lowering.run(schedule(wanted), wanted)
    for y, view in zip(step.outputs, outputs):
        lowering.write(y, view)
    destinations = {variable: lowering.variable(variable) for variable in step.updates}
    kernels = commit.kernels(lowering.values, destinations, lowering.emit)
    program = Program(inputs, outputs, lowering.emit.block.items, kernels, lowering.variables)
    optimize(program)
    return program


class _Lowering:
    def __init__(self, reads: dict[Tensor, float]) -> None:
        self.reads = reads
        self.values: dict[Tensor, Expr] = {}
        self.destinations: dict[Tensor, View] = {}  # where a value is wanted, so that it is made there and not copied
        self.results: dict[Tensor, list[View]] = {}  # of each tuple node
        self.variables: dict[Variable, Buffer] = {}
        self.emit = Emitter(Block())
        self.depth = 0
        self.liveness = Liveness([], [])
        self.in_place: dict[Tensor, Buffer] = {}  # the carry that each write may change where it lies
        self.shared_totals: dict[Tensor, View] = {}  # terms that add themselves to a loop's total

    def run(self, order: Schedule, exports: Sequence[Tensor]) -> None:
        items, outer = in_order(order, self.reads), self.liveness
        self.liveness = Liveness(items, exports)
        for item in items:
            self.liveness.consume(item)
            if isinstance(item, Region):
                self.loop(item)
            elif item.op is host.HOST_CALL or isinstance(item.op.lowering, Native):
                self.host_call(item)
            elif item not in self.values or item.op.kind != "leaf":
                self.emit.source = item.source
                self.values[item] = self.node(item)
            self.liveness.produce(item)
        self.liveness = outer

    def variable(self, variable: Variable) -> View:
        buffer = self.variables.setdefault(variable, Buffer("variable", variable.dtype, variable.size, variable))
        return View.whole(buffer, variable.shape)

    def destination(self, node: Tensor) -> View:
        return self.destinations.pop(node, None) or temporary(node.shape, node.dtype)

    def write(self, node: Tensor, view: View) -> None:
        if self.values[node].view != view:
            self.emit.source = node.source
            self.emit.store(self.values[node], view)

    def in_memory(self, node: Tensor) -> View:
        return self.emit.in_memory(self.values[node], node.shape)

    def node(self, node: Tensor) -> Expr:
        if node.op.kind == "leaf":
            return self.leaf(node)
        if materialize.is_index_map(node):
            return self.index_map(node)
        if node.op is RESULT:
            return load(self.results[node.inputs[0]][node.attrs["position"]])
        args = [self.values[x] for x in node.inputs]
        if node.op.kind == "elementwise":
            check = Check(node.attrs["failure"], node.dtype) if "failure" in node.attrs else None
            return self.maybe_store(node, Expr(node.op.name, node.dtype, args, check))
        if node.op is TAKE:
            return self.maybe_store(node, self.lookup(node))
        if node.op is MATMUL:
            return self.product(node)
        if node.op is views.CONCAT:
            return self.concat(node)
        if node.op is PUT:
            return self.put(node)
        if node in self.shared_totals:
            return self.emit.write(args[0], args[1], node.inputs[1].shape, self.shared_totals[node], "add")
        if node.op is SCATTER:
            return self.emit.scatter(args[0], args[1], node.inputs[1].shape, node.shape, node.attrs["combine"])
        if node.op not in COMBINE:
            raise GraphcError(f"the primitive {node.op} has no lowering: give its record one (at {node.source})")
        return self.emit.reduce(args[0], node.inputs[0].shape, node.attrs["axes"], COMBINE[node.op])

    def leaf(self, node: Tensor) -> Expr:
        if isinstance(node, Variable):
            return load(self.variable(node))
        if node.op is leaves.LITERAL:
            return constant(node.attrs["value"], node.dtype)
        if node.op is leaves.SIZE:
            return expressions.integer(node.attrs["size"], ())
        if node.op is leaves.IOTA:
            return expressions.index(node.shape)
        return load(View.whole(Buffer("constant", node.dtype, node.size, node), node.shape))

    def maybe_store(self, node: Tensor, expr: Expr) -> Expr:
        reads = self.reads.get(node, 1)
        worth_storing = reads == math.inf or (reads > 1 and not materialize.is_cheap(expr))
        if worth_storing or node in self.destinations or expr.count > tuning.MAX_INLINED_OPS:
            return self.emit.store(expr, self.destination(node))
        return expr

    def index_map(self, node: Tensor) -> Expr:
        x, attrs = node.inputs[0], node.attrs
        expr = self.values[x]
        if node.op is views.RESHAPE:
            return self.emit.reshape(expr, x.shape, node.shape)
        if node.op is AT:
            step = self.values[node.inputs[1]].known_view.offset
            return expr.viewed(lambda view: view.at(step))
        if node.op is views.TRANSPOSE:
            return expr.viewed(lambda view: view.permuted(attrs["axes"]))
        if node.op is views.SLICE:
            return expr.viewed(lambda view: view.sliced(attrs["axis"], attrs["start"], attrs["step"], attrs["size"]))
        return expr.viewed(lambda view: view.broadcast(node.shape))  # a broadcast, or a resize

    def lookup(self, node: Tensor) -> Expr:
        table, indices = self.in_memory(node.inputs[0]), self.values[node.inputs[1]]
        rest = (0,) * (len(table.shape) - 1)
        indices = indices.viewed(lambda view: view.laid_out(node.shape, view.strides + rest))
        return load(table.at(0).broadcast(node.shape), expressions.scaled(indices, table.strides[0], node.shape))

    def put(self, node: Tensor) -> Expr:
        """In the table's own memory if that may change, once all that still reads it has been stored elsewhere."""
        table, values, indices = node.inputs
        view = self.values[table].view
        if view is not None and is_whole(view) and self.may_overwrite(node, view.buffer):
            for x in [*self.liveness.live, values, indices]:
                if x in self.values and reads_buffer(self.values[x], view.buffer):
                    self.values[x] = self.emit.store(self.values[x], temporary(x.shape, x.dtype))
        else:
            view = self.destination(node)
            self.emit.store(self.values[table], view)
        return self.emit.write(self.values[values], self.values[indices], indices.shape, view)

    def may_overwrite(self, node: Tensor, buffer: Buffer) -> bool:
        """A temporary of an outer block is read again in the next step, and a carry is for its own next value."""
        is_own = buffer.role == "temporary" and buffer in self.emit.block.last_writer
        return is_own or self.in_place.get(node) is buffer

    def concat(self, node: Tensor) -> Expr:
        axis = node.attrs["axis"]
        runs: list[tuple[Expr, Dim, Dim]] = []  # a value, its start and its size
        for part, start in zip(node.inputs, node.attrs["starts"]):
            longer = _continued(runs[-1][0].view, self.values[part].view, axis) if runs else None
            if longer is None:
                runs.append((self.values[part], start, part.shape[axis]))
            else:
                runs[-1] = (load(longer), runs[-1][1], longer.shape[axis])
        whole = self.destination(node)
        for value, start, size in runs:
            self.emit.store(value, whole.sliced(axis, start, 1, size))
        return load(whole)

    def product(self, node: Tensor) -> Expr:
        a, b = map(self.in_memory, node.inputs)
        if (terms := thin_products.as_elementwise(a, b)) is not None:
            return self.maybe_store(node, terms)
        if (thin := thin_products.with_few_columns(a, b, self.emit)) is not None:
            return thin
        out = self.destination(node)
        self.emit.block.append(Product(out, a, b, {node.source}))
        return load(out)

    def host_call(self, node: Tensor) -> None:
        self.emit.source = node.source
        function, integers = host.as_call(node)
        values = [(self.values[x], x.shape) for x in node.inputs] + [(expressions.integer(n, ()), ()) for n in integers]
        inputs = [self.emit.store(value, temporary(shape, value.dtype)).known_view for value, shape in values]
        if node.op.kind == "tuple":
            wanted = {x.attrs["position"]: x for x in self.destinations if x.op is RESULT and x.inputs[0] is node}
            types = enumerate(result_types(node))
            outputs = [self.destination(wanted[i]) if i in wanted else temporary(*type_) for i, type_ in types]
            self.results[node] = outputs
        else:
            outputs = [self.destination(node)]
            self.values[node] = load(outputs[0])
        self.emit.block.append(HostCall(function, inputs, outputs, {node.source}))

    def loop(self, region: Region) -> None:
        source, outer = region.results[0].source, self.emit.block
        storage = LoopStorage(region, self.depth, self.destinations, self.shared_totals)
        self.emit.source = source
        for initial, view in zip(region.loop.initials, storage.first):
            self.write(initial, view)
        for total in storage.zeroed:
            self.emit.store(constant(0, total.buffer.dtype), total)
        self.emit.block, self.depth = Block(in_loop=True), self.depth + 1
        self.body(region, storage)
        body, self.emit.block, self.depth = self.emit.block.items, outer, self.depth - 1
        loop = region.loop
        counters = storage.step, storage.parity, loop.length, loop.reverse
        outer.append(Loop(*counters, body, storage.carries, {source}, running=storage.running))
        for result, expr in storage.results.items():
            if result.op is TOTAL and not loop.is_branch:  # narrowed at once, by whichever thread summed it
                expr = self.emit.store(expr, self.destination(result))
            self.values[result] = expr if expr.view else self.maybe_store(result, expr)

    def body(self, region: Region, storage: LoopStorage) -> None:
        self.values[region.loop.step] = expressions.index((), sizes.named(storage.step))
        self.values |= {carry: load(read) for carry, (read, _) in zip(region.loop.carries, storage.carries)}
        own = {x for item in region.body.items for x in _made_in_any_place(item)}
        destinations = {node: view for node, view in reversed(storage.writes) if node in own}
        self.destinations |= destinations
        self.in_place |= storage.in_place
        self.shared_totals |= {x: total for x, total in storage.totals if self.adds_itself(x, region)}
        self.run(region.body, [*region.loop.nexts, *(x.inputs[1] for x in region.results if x.op is not FINAL)])
        for node, view in storage.writes:
            if node in destinations:
                self.destinations.pop(node, None)
            self.write(node, view)
        terms = [(self.values[x], total) for x, total in storage.totals if x not in self.shared_totals]
        for term, total in terms + ([(expressions.integer(1, ()), storage.trips)] if storage.trips else []):
            term = expressions.cast(term, total.buffer.dtype)
            self.emit.store(Expr("add", term.dtype, [load(total), term]), total)

    def adds_itself(self, term: Tensor, region: Region) -> bool:
        """A scatter, or the total of a loop that may not run, costs less added to the total than made on its own."""
        may_be_idle = term.op is TOTAL and loops.Loop.of(term.inputs[0]).is_conditional
        return (
            (is_scatter_add(term) or may_be_idle) and term not in self.reads and loops.level(term) == region.loop.scope
        )


def _made_in_any_place(item: Tensor | Region) -> Sequence[Tensor]:
    """A branch makes its results where they are wanted, so that nothing copies them at a step that does not take it."""
    return [item] if isinstance(item, Tensor) else item.results if item.loop.is_branch else []


def _continued(first: View | None, second: View | None, axis: int) -> View | None:
    """One view for both, if the second goes on in memory where the first ends, as a convolution's slices do."""
    if first is None or second is None or (first.buffer, first.strides) != (second.buffer, second.strides):
        return None
    if first.strides[axis] == 0 or second.offset != first.offset + first.shape[axis] * first.strides[axis]:
        return None
    return first.sliced(axis, 0, 1, first.shape[axis] + second.shape[axis])
