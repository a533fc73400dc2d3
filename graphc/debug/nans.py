"""`find_nan`: replaying one call op by op, to see where a NaN or an inf came from."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphc.compiler.schedule import schedule
from graphc.debug.blame import GIVEN, NOBODY, Blaming
from graphc.debug.origin import Origin
from graphc.debug.places import expand_with_places
from graphc.errors import GraphcError
from graphc.graph import variable, walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives.elementwise import CHECK
from graphc.primitives.markers import VJP
from graphc.primitives.views import literal_value
from graphc.runtime.function import Function


def find_nan(function: Function, /, *arguments: Any, **by_name: Any) -> Origin | None:
    """Where the first NaN or inf that spoils the call `function(*arguments)` is made; None if there is none.

    The call is replayed as declared, with NumPy, and changes no variable. A value that reaches no output,
    update or gradient, such as a mask of -inf or the branch that `where` did not take, is passed over.
    """
    if not isinstance(function, Function):
        raise GraphcError(f"find_nan needs a compiled function and its arguments, but got {function!r:.60}")
    values, bound, prepared = function.declared_for(*arguments, **by_name)
    forward = _differentiated(prepared)
    graph = expand_with_places([*forward, *prepared])
    values.update(variable.read_together(node for node in walk.nodes(graph) if isinstance(node, Variable)).items())
    with np.errstate(all="ignore"):
        evaluation = Blaming(values, bound)
        try:
            evaluation.run(schedule(graph))
        except GraphcError:  # some checks fail because of a NaN, as in drawing from logits
            node = evaluation.node
            tested = _tested(node.inputs[1]) if node is not None and node.op is CHECK else []
            if (found := _first(evaluation, [(x, "a check, which fails") for x in tested])) is None:
                raise
            return found
        return _first(evaluation, _watched(function, graph[len(forward) :]))


def _differentiated(graph: Sequence[Tensor]) -> list[Tensor]:
    """What gradients are taken of. It runs first, needed or not, so that a forward fault is met going forward."""
    requests = [node for node in walk.nodes(graph) if node.op is VJP and not node.free]
    return [y for request in requests for y in request.inputs[: request.attrs["count"]]]


def _watched(function: Function, results: Sequence[Tensor]) -> list[tuple[Tensor, str]]:
    """The values that must be finite, each with what to call it."""
    count = len(function._outputs) - function._guarded
    watched = [(y, f"output {i}" if count > 1 else "the output") for i, y in enumerate(results[:count])]
    if function._guarded:
        watched += [(x, "the gradient, so the step is skipped") for x in _tested(results[count])]
    names = {each: name for name, each in function.variables.items()}
    updates = zip(function._updates, results[len(function._outputs) :])
    return watched + [(value, f"the update of {names[target]!r}") for target, value in updates]


def _tested(condition: Tensor) -> list[Tensor]:
    """The computed floats that a condition looks at."""
    reached = walk.postorder([condition], lambda node: () if node.dtype.kind == "f" else node.inputs)
    return [node for node in reached if node.dtype.kind == "f" and literal_value(node) is None]


def _first(evaluation: Blaming, watched: Iterable[tuple[Tensor, str]]) -> Origin | None:
    found = []
    for node, label in watched:
        blame = evaluation.blame.get(node)
        for number in [] if blame is None else np.unique(blame[blame != NOBODY]).tolist():
            origin, cause = evaluation.events[number]
            if number < GIVEN or origin.op != "constant" or not node.shape:  # a masked array is meant to hold -inf
                found.append((min(number, cause), cause == NOBODY, number, label))
    if not found:
        return None
    *_, number, label = min(found, key=lambda each: each[:3])
    origin, cause = evaluation.events[number]
    related = None if cause == NOBODY else evaluation.events[cause].origin
    if related is not None and not related.given:
        origin, related = related, origin
    return dataclasses.replace(origin, reached=label, related=related)
