"""Refusing ranks that built different models."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import zip_longest

from graphc.errors import GraphcError
from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.parallel.step import DeclaredStep
from graphc.parallel.world import world
from graphc.primitives.leaves import LITERAL


def describe(step: DeclaredStep, own: Collection[Variable], shared_updates: Iterable[Tensor]) -> list[str]:
    """What all ranks must have in common. Shards may differ in size, so only the variables' shapes count."""
    lines = [
        f"the variable {name!r}, {each.dtype}{'' if each in own else list(each.shape)}"
        for name, each in step.variables.items()
    ]
    ops = Counter(node.op.name for node in step.nodes if node.op.kind not in ("leaf", "view"))
    lines += [f"{count} of the op {name!r}" for name, count in sorted(ops.items())]
    constants = [node.attrs["value"] for node in walk.nodes(shared_updates) if node.op is LITERAL]
    return [*lines, *(f"the constant {value!r} in its updates" for value in constants)]


def require(lines: list[str]) -> None:
    """All ranks raise if one's description is not rank 0's."""
    ranks = world()
    ranks.barrier("the comparison of the models")
    differences = (
        f"rank {ranks.rank} has {own} where rank 0 has {first}"
        for own, first in zip_longest(lines, ranks.comm.bcast(lines), fillvalue="nothing more")
        if own != first
    )
    if found := next(filter(None, ranks.comm.allgather(next(differences, None))), None):
        raise GraphcError(f"the ranks built different models: {found}")
