"""Checking gradients against central differences in float64."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.compiler.precision import in_float64
from graphc.errors import GraphcError
from graphc.graph import tree, walk
from graphc.graph.dtypes import FLOAT64
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.ops.control.gradients import vjp
from graphc.ops.creation import zeros_like
from graphc.ops.operands import as_tensor
from graphc.primitives import leaves
from graphc.runtime import eval
from graphc.runtime.function import compile
from graphc.runtime.signature import name_of


def check_grad(
    outputs: Any,
    wrt: Any,
    feed: Mapping[Any, Any] | None = None,
    *,
    eps: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-7,
    backend: str = "numpy",
) -> float:
    """Raise a GraphcError unless the gradient of `outputs` agrees with central differences in float64.

    `feed` maps each input or size, or its name, to a value. Each tensor of `wrt` is tested along a few
    random directions, and no variable changes. Returns the largest relative error.
    """
    results, sources = [as_tensor(y) for y in tree.leaves(outputs)], tree.leaves(wrt)
    weights = [leaves.INPUT(name=f"#weight{i}", shape=y.shape, dtype=FLOAT64) for i, y in enumerate(results)]
    gradients = vjp(results, sources, weights)
    nudges = {x: leaves.INPUT(name=f"#nudge{i}", shape=x.shape, dtype=FLOAT64) for i, x in enumerate(sources)}
    given = eval.resolve([*results, *sources], feed or {})
    graph = in_float64([*results, *gradients, *(x for x in given if isinstance(x, Tensor))], nudges)
    score = sum((y * weight).sum() for y, weight in zip(graph, weights))
    inputs: list[Tensor | Size] = [x for x in walk.nodes([*graph, *weights, *nudges.values()]) if x.op is leaves.INPUT]
    inputs += [size for size in given if isinstance(size, Size)]
    gradients = graph[len(results) : len(results) + len(sources)]
    function = compile(inputs, (score, gradients), backend=backend, optimize=backend != "numpy")

    rng = np.random.default_rng(0)
    extra = [*weights, *nudges.values()]
    values = {name_of(item): value for item, value in given.items()}
    for x, zeros in zip(extra, eval.values_of([zeros_like(x) for x in extra], given)):
        values[name_of(x)] = rng.normal(size=zeros.shape) if x in set(weights) else zeros
    worst = 0.0
    for source, gradient in zip(sources, function(**values)[1]):
        for direction in rng.normal(size=(3, *gradient.shape)):
            up, down = (function(**values | {name_of(nudges[source]): h * direction})[0] for h in (eps, -eps))
            numeric, derived = float(up - down) / (2 * eps), float((gradient * direction).sum())
            scale = max(abs(numeric), abs(derived))
            if not abs(numeric - derived) <= atol * max(1, abs(up)) + rtol * scale:
                raise GraphcError(
                    f"the gradient with respect to {source!r} is wrong: along a random direction it gives "
                    f"{derived:.8g}, but central differences give {numeric:.8g}"
                )
            worst = max(worst, abs(numeric - derived) / max(scale, atol / rtol))
    return worst
