"""Everything that a function changes: the updates that it is given, and those that its graph asks for."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import graphc as gx
from graphc.errors import DTypeError, GraphcError
from graphc.graph import walk
from graphc.graph.context import deriving
from graphc.graph.dtypes import FLOAT64
from graphc.graph.primitive import require_in_scope
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.ops import operands
from graphc.primitives.loops import LOOP, TOTAL, Loop, level
from graphc.primitives.markers import ATTACH, GUARD


def with_update(x: Tensor, variable: Variable, value: Any) -> Tensor:
    """`x`, such that any function that computes it also sets `variable` to `value`.

    Several such updates of one variable apply in turn. One inside a scan is averaged over its steps.
    """
    return ATTACH(x, variable, _next_value(variable, value))


def guard(value: Tensor, ok: Tensor) -> Tensor:
    """An update that is always committed. The function's other updates are, only if the scalar `ok` holds."""
    return GUARD(value, ok)


def _next_value(variable: Any, value: Any) -> Tensor:
    if not isinstance(variable, Variable):
        raise GraphcError(f"only a param or a state can be updated, but got {variable!r}")
    tensor = value if isinstance(value, Tensor) else operands.as_tensor(value, variable.dtype)
    if tensor.dtype != variable.dtype and not tensor.dtype.kind == variable.dtype.kind == "i":
        raise DTypeError(f"{variable!r} cannot be updated with {tensor.dtype} values: use .astype")
    problem = f"{variable!r} has the shape {variable.shape}, but its update has {tensor.shape}"
    return operands.conform(tensor.astype(variable.dtype), variable.shape, problem)


def collect(outputs: Sequence[Tensor], given: Mapping[Any, Any]) -> tuple[dict[Variable, Tensor], Tensor | None]:
    """All updates, and the condition under which the unguarded ones hold, if there is one."""
    updates = {variable: _next_value(variable, value) for variable, value in given.items()}
    for tensor in [*outputs, *updates.values()]:
        require_in_scope(tensor)
    for variable, value in _attached(walk.nodes([*outputs, *updates.values()])).items():
        if variable in updates:
            raise GraphcError(f"{variable!r} would be updated twice: by `updates` and by the layer that owns it")
        updates[variable] = value
    conditions = [value.inputs[1] for value in updates.values() if value.op is GUARD]
    if not conditions:
        return updates, None
    ok = functools.reduce(operator.and_, conditions)
    for variable, value in updates.items():
        with deriving(value.source):
            updates[variable] = value if value.op is GUARD else gx.where(ok, value, variable)
    return updates, ok


def _attached(nodes: Sequence[Tensor]) -> dict[Variable, Tensor]:
    loops = {Loop.of(node).scope: node for node in nodes if node.op is LOOP}
    updates: dict[Variable, Tensor] = {}
    for node in (node for node in nodes if node.op is ATTACH):
        _, variable, value = node.inputs
        assert isinstance(variable, Variable)
        with deriving(node.source):
            while value.free:
                loop = loops[level(value)]
                steps = operands.as_tensor(Loop.of(loop).length, FLOAT64)
                value = gx.where(steps > 0, (TOTAL(loop, value) / steps).astype(value.dtype), variable)
        updates[variable] = _after(updates[variable], variable, value) if variable in updates else value
    return updates


def _after(earlier: Tensor, variable: Variable, value: Tensor) -> Tensor:
    """`value` as if `variable` had been set to `earlier`. What `earlier` is made from stays as it is."""
    before = set(walk.nodes([earlier]))
    return walk.replace([value], {variable: earlier}, lambda node: node not in before and node.op is not ATTACH)[0]
