"""The all-reduce as an op.

In a backward pass each rank holds only a part of a replicated tensor's cotangent, and the parts add up to the whole.
So the gradient of an all-reduce is another all-reduce, and a replicated param's gradient is a sum over the ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from graphc import ops
from graphc.graph import walk
from graphc.graph.dtypes import Array
from graphc.graph.primitive import Primitive, like_first, rebuild
from graphc.graph.tensor import Tensor
from graphc.primitives.markers import STOP_GRADIENT

# (label, how to combine each array, this rank's arrays) -> the arrays combined over all ranks
Reducer = Callable[[str, Sequence[str], Sequence[Array]], list[Array]]


def _host_call(reducer: Reducer, label: str, combines: Sequence[str], parts: Sequence[Tensor]) -> list[Tensor]:
    def all_reduce(*arrays: Array) -> list[Array]:
        return reducer(label, combines, arrays)

    results: list[Tensor] = ops.host_call(all_reduce, *parts, like=list(parts))
    return results


def _expand(part: Tensor, *_: Tensor, reducer: Reducer, label: str, combine: str) -> Tensor:
    return _host_call(reducer, label, [combine], [part])[0]


def _summed(x: Tensor, node: Tensor, what: str = "gradient") -> Tensor:
    return ALL_REDUCE(x, reducer=node.attrs["reducer"], label=f"{node.attrs['label']}'s {what}", combine="add")


def _gradient(g: Tensor, node: Tensor, i: int) -> Tensor | None:
    if i or node.attrs["combine"] == "add":
        return None if i else _summed(g, node)
    part, ties = node.inputs
    own = ops.where(part == node, ties, 0)
    return ops.divide(_summed(g, node) * own, _summed(own, node, "ties"))


def _first(x: Tensor, *_: Tensor, **__: Any) -> Tensor:
    return x


ALL_REDUCE: Primitive = Primitive(
    "all_reduce",
    "other",
    like_first,
    None,
    _gradient,
    rebuild,
    _expand,
    doc='all_reduce(part, reducer=, label=, combine=) combines the ranks\' parts by "add", "maximum" or "minimum". A'
    " floating extreme has a second input: how many elements tie for this rank's part. All ties share the "
    "gradient.",
)

SUM_COTANGENT = Primitive(
    "sum_cotangent",
    "other",
    like_first,
    None,
    lambda g, node, _: _summed(g, node),
    rebuild,
    _first,
    doc="sum_cotangent(x, reducer=, label=) is x. Its gradient hands every rank the whole cotangent.",
)

_RECEIVED = Primitive(
    "received",
    "other",
    like_first,
    None,
    lambda g, _, i: g if i else None,
    None,
    _first,
    doc="received(value, all_reduce) is the all-reduce's value, which has come in one message with others.",
)


def is_outside_loops(node: Tensor) -> bool:
    """Whether `node` is an all-reduce that a call makes once."""
    return node.op is ALL_REDUCE and not node.free


def bucketed(graph: Sequence[Tensor]) -> list[Tensor]:
    """The graph with one round of communication for all the all-reduces that are ready at the same time."""
    buckets: dict[int, list[Tensor]] = defaultdict(list)
    for node, depth in _depths(graph).items():
        if is_outside_loops(node):
            buckets[depth].append(node)
    new: dict[Tensor, Tensor] = {}
    for _, bucket in sorted(buckets.items()):
        _rebuild(bucket, new)
        new |= zip(bucket, _in_one_round([new[node] for node in bucket]))
    return _rebuild(graph, new)


def _rebuild(roots: Sequence[Tensor], new: dict[Tensor, Tensor]) -> list[Tensor]:
    """As `walk.replace`, but adds to `new`, so that no node is ever copied twice."""
    for node in walk.nodes(roots, lambda node: node not in new):
        new[node] = walk.with_inputs(node, [new[x] for x in node.inputs])
    return [new[root] for root in roots]


def _in_one_round(bucket: list[Tensor]) -> list[Tensor]:
    if len(bucket) == 1:
        return bucket
    first, combines = bucket[0].attrs, [node.attrs["combine"] for node in bucket]
    values = _host_call(first["reducer"], first["label"], combines, [STOP_GRADIENT(x.inputs[0]) for x in bucket])
    return [*map(_RECEIVED, values, bucket)]


def _depths(graph: Sequence[Tensor]) -> dict[Tensor, int]:
    """How many rounds each node has to wait for. All the results of a loop come from one run, so they wait together."""
    results: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in walk.nodes(graph):
        if node.op.kind == "loop":
            results[node.inputs[0]] += node.inputs

    def sources(node: Tensor) -> Sequence[Tensor]:
        return results[node.inputs[0]] if node.op.kind == "loop" else node.inputs

    depths: dict[Tensor, int] = {}
    for node in walk.postorder(graph, sources):
        depths[node] = max((depths.get(x, 0) for x in sources(node)), default=0) + is_outside_loops(node)
    return depths
