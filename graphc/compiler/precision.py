"""A graph in float64, as a reference for checks."""

from collections.abc import Mapping, Sequence

from graphc.graph import walk
from graphc.graph.dtypes import FLOAT32, FLOAT64
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives import leaves
from graphc.primitives.markers import ATTACH


def in_float64(outputs: Sequence[Tensor], nudges: Mapping[Tensor, Tensor] | None = None) -> list[Tensor]:
    """A float64 copy of a graph, with copies of its variables. Each key of `nudges` has its value added."""

    def change(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is ATTACH:
            new = inputs[0]
        elif node.op is leaves.CALL_COUNT:
            new = leaves.literal(0, node.dtype)  # every call draws what a function's first call does
        elif "dtypes" in node.attrs:  # of a tuple's results
            new = rebuild(node, *inputs, dtypes=tuple(FLOAT64 if x == FLOAT32 else x for x in node.attrs["dtypes"]))
        elif node.dtype != FLOAT32:
            new = walk.with_inputs(node, inputs)
        elif isinstance(node, Variable):
            new = Variable(node.value.astype(FLOAT64), node.name, node.trainable)
        elif node.op is leaves.CONSTANT:
            new = leaves.from_array(node.attrs["data"].array.astype(FLOAT64))
        else:
            new = rebuild(node, *inputs, **({"dtype": FLOAT64} if "dtype" in node.attrs else {}))
        return new + nudges[node] if nudges and node in nudges else new

    return walk.transform(outputs, change)
