"""Rewrites that let work run along memory: a transpose of the last axis moves past the ops that follow it.

A softmax over another axis is declared between two transposes. These bring them together, and they cancel.
"""

import numpy as np

from graphc.compiler.rewrite import Rule, rule
from graphc.graph.primitive import rebuild
from graphc.graph.tensor import Tensor
from graphc.primitives import views
from graphc.primitives.reductions import COMBINE
from graphc.primitives.views import BROADCAST, TRANSPOSE


def _turn_of(x: Tensor) -> tuple[int, ...] | None:
    """The axes of a transpose that moves the last one. In a loop a matrix stays: its rows may be the batch."""
    if x.op is not TRANSPOSE or (x.free and sum(size != 1 for size in x.shape) < 3):
        return None
    turn: tuple[int, ...] = x.attrs["axes"]
    return None if turn[-1] == x.ndim - 1 else turn


@rule(TRANSPOSE)
def transpose_before_broadcast(node: Tensor) -> Tensor | None:
    if node.inputs[0].op is not BROADCAST:
        return None
    (small,) = node.inputs[0].inputs
    small = views.reshape(small, (1,) * (node.ndim - small.ndim) + small.shape)
    return views.broadcast(rebuild(node, small), node.shape)


@rule(*COMBINE)
def reduce_before_transpose(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    if (turn := _turn_of(x)) is None:
        return None
    return views.transpose(node.op(x.inputs[0], axes=tuple(sorted(turn[axis] for axis in node.attrs["axes"]))), turn)


@rule()
def compute_before_transpose(node: Tensor) -> Tensor | None:
    if node.op.kind != "elementwise":
        return None
    turns = {_turn_of(x) for x in node.inputs if x.op is not BROADCAST}
    if len(turns) != 1 or (turn := turns.pop()) is None:
        return None
    return views.transpose(rebuild(node, *(views.transpose(x, np.argsort(turn).tolist()) for x in node.inputs)), turn)


RULES: tuple[Rule, ...] = (transpose_before_broadcast, reduce_before_transpose, compute_before_transpose)
