"""Splitting a step in two so that the ranks together compute what one process would."""

from collections.abc import Mapping, Sequence

from graphc import ops
from graphc.graph import sizes, walk
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.ops.operands import as_tensor
from graphc.parallel import collectives
from graphc.parallel.batch import Batch
from graphc.parallel.layout import Layout
from graphc.parallel.partition import Partition, with_reductions_exposed
from graphc.parallel.shard import Shard
from graphc.parallel.step import DeclaredStep, first_met, is_param_gradient, with_call_count
from graphc.primitives import views
from graphc.primitives.leaves import INPUT
from graphc.primitives.loops import LOOP
from graphc.primitives.markers import REQUIRE, VJP


class ExactSplit:
    """The first half reads a rank's rows and changes nothing. It gives:

    gradients: this rank's parts of the params' gradients.
    parts: its parts of the other values that the second half needs, such as the sum behind a loss.
    rows: the outputs that hold rows, with that axis split into (outer, batch, inner).

    The parts are combined first. They give a scale for each gradient, such as one over the count of labels, which is
    applied as it is copied for sending. The second half is the same in all ranks. It takes the combined gradients and
    parts, commits the updates, and gives the other outputs.
    """

    def __init__(self, step: DeclaredStep, batch: Batch, shard: Shard) -> None:
        self.step, self.batch, self.shard = step, batch, shard
        declared = with_reductions_exposed(with_call_count(step.graph, step.calls), batch)
        self._layout = layout = Layout(batch, walk.nodes(declared))
        partition = Partition(declared, layout, shard)
        count = len(step.outputs)
        self.row_axes = [layout.axis(x) for x in declared[:count]]
        outputs = list(zip(declared, partition.graph, self.row_axes))
        self.rows = [self._split(x, new, axis) for x, new, axis in outputs if axis is not None]
        self._replicated = [new for _, new, axis in outputs if axis is None]
        self._replicated += [*partition.graph[count:], *partition.checks]
        self._find_crossing(partition.scaled)
        self.parts = [x.inputs[0] if x.op is collectives.ALL_REDUCE else x for x in self._others]
        # What is already replicated travels as a maximum, which gives every rank the same bits.
        self.combines = [x.attrs["combine"] if x.op is collectives.ALL_REDUCE else "maximum" for x in self._others]

    def _split(self, declared: Tensor, x: Tensor, axis: int) -> Tensor:
        outer, inner = self._layout.factors(declared)
        return views.reshape(x, (*x.shape[:axis], outer, self.batch.size, inner, *x.shape[axis + 1 :]))

    def _find_crossing(self, scaled: Mapping[Tensor, tuple[Tensor, Tensor]]) -> None:
        """The replicated values that the second half reads, and that only the first can compute."""
        local, one = self._local_nodes(), as_tensor(1.0)

        def crosses(x: Tensor) -> bool:
            return collectives.is_outside_loops(x) or (x not in local and not local.isdisjoint(x.inputs))

        def is_gradient(x: Tensor) -> bool:
            total, _ = scaled.get(x, (x, one))
            return collectives.is_outside_loops(total) and is_param_gradient(total.inputs[0])

        crossing = first_met(self._replicated, lambda x: crosses(x) or is_gradient(x))
        self._gradients = [*filter(is_gradient, crossing)]
        factors = [scaled.get(x, (x, one)) for x in self._gradients]
        self.gradients = [total.inputs[0] for total, _ in factors]
        self._scales = list(dict.fromkeys(scale for _, scale in factors))
        self.scale_of = [next(i for i, x in enumerate(self._scales) if x is scale) for _, scale in factors]
        self._others = first_met([*(x for x in crossing if not is_gradient(x)), *self._scales], crosses)

    def _local_nodes(self) -> set[Tensor]:
        """The nodes that hold rows, with the loop bodies and gradient requests that read them or communicate."""
        local: set[Tensor] = set()
        for node in walk.nodes(self._replicated):
            inherits = bool(node.free) or node.op in (LOOP, VJP) or node.op.kind == "tuple"
            exchanges = node.op is collectives.ALL_REDUCE and bool(node.free)
            if self._layout.is_sharded(node) or exchanges or (inherits and not local.isdisjoint(node.inputs)):
                local.add(node)
        return local

    def first_half(self) -> list[list[Tensor]]:
        """The gradients, the parts and the rows."""
        groups = self.gradients, self.parts, self.rows
        graph = iter(collectives.bucketed([x for group in groups for x in group]))
        return [[next(graph) for _ in group] for group in groups]

    def scales(self) -> tuple[list[Tensor | Size], list[Tensor]]:
        """The inputs and outputs of the function from the combined parts to the scales, which `scale_of` indexes."""
        return self._reading(self._others, self._scales)

    def second_half(self) -> tuple[list[Tensor | Size], list[Tensor], dict[Variable, Tensor]]:
        """Inputs, outputs and updates. The outputs end with the checks of the whole batch's size."""
        inputs, graph = self._reading([*self._others, *self._gradients], self._replicated)
        values, count = iter(graph), self.row_axes.count(None)
        outputs, updates = [next(values) for _ in range(count)], dict(zip(self.step.updates, values))
        updates = self.step.guarded(updates, [next(values) for _ in self.step.conditions])
        return inputs, [*outputs, *values], updates

    def _reading(self, crossing: list[Tensor], graph: list[Tensor]) -> tuple[list[Tensor | Size], list[Tensor]]:
        """An input for each of `crossing`, then those of the step's inputs and sizes that it needs; and `graph`."""
        combined = {x: ops.input(f"combined {i}", x.shape, x.dtype) for i, x in enumerate(crossing)}
        graph = walk.transform(walk.replace(graph, combined), self._without_batch_checks)
        nodes = walk.nodes([*combined.values(), *graph])
        names = sizes.names(*(dim for node in nodes for dim in sizes.dims_in(tuple(node.attrs.values()))))
        return [*(node for node in nodes if node.op is INPUT), *map(sizes.named, sorted(names))], graph

    def _without_batch_checks(self, node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Drop the checks on the batch size, since the second half does not know a shard's size."""
        if node.op is REQUIRE and self.batch.is_in(*node.attrs["check"][:2]):
            return inputs[0]
        return walk.with_inputs(node, inputs)
