"""Everything that a function changes: the updates that it is given, and those that its graph asks for."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from graphc import ops
from graphc.errors import DTypeError, GraphcError
from graphc.graph import walk
from graphc.graph.context import deriving
from graphc.graph.dtypes import BOOL, FLOAT64
from graphc.graph.primitive import require_in_scope
from graphc.graph.tensor import Tensor, next_serial
from graphc.graph.variable import Variable
from graphc.ops import operands
from graphc.ops.scalars import has_own_type
from graphc.primitives.leaves import literal
from graphc.primitives.loops import LOOP, TOTAL, Loop, scope_of
from graphc.primitives.markers import ATTACH, GATE, GUARD
from graphc.primitives.views import literal_value


def with_update(x: Tensor, variable: Variable, value: Any) -> Tensor:
    """`x`, such that any function that computes it also sets `variable` to `value`.

    Several such updates of one variable apply in the order of their declaration. One inside a loop is averaged
    over the steps that are taken.
    """
    following = _next_value(variable, value)
    return ATTACH(operands.as_tensor(x), variable, following, literal(True, BOOL), order=next_serial())


def guard(value: Tensor, ok: Tensor) -> Tensor:
    """An update that is always committed. The function's other updates are, only if the scalar `ok` holds."""
    return GUARD(value, ok)


def _next_value(variable: Any, value: Any) -> Tensor:
    if not isinstance(variable, Variable):
        raise GraphcError(f"only a param or a state can be updated, but got {variable!r}")
    tensor = value if has_own_type(value) else operands.as_tensor(value, variable.dtype)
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
    ok = condition(updates)
    if ok is not None:
        for variable, value in updates.items():
            with deriving(value.source):
                updates[variable] = value if value.op is GUARD else ops.where(ok, value, variable)
    return updates, ok


def condition(updates: Mapping[Variable, Tensor]) -> Tensor | None:
    """Whether a call commits the updates that are not guards; None if it always does."""
    conditions = [value.inputs[1] for value in updates.values() if value.op is GUARD]
    return functools.reduce(operator.and_, conditions) if conditions else None


def detached(graph: Sequence[Tensor]) -> list[Tensor]:
    """The same values, without the updates that are attached to them."""
    return walk.transform(graph, lambda x, inputs: inputs[0] if x.op is ATTACH else walk.with_inputs(x, inputs))


def _attached(nodes: Sequence[Tensor]) -> dict[Variable, Tensor]:
    loops = {Loop.of(node).scope: node for node in nodes if node.op is LOOP}
    updates: dict[Variable, Tensor] = {}
    for node in sorted((node for node in nodes if node.op is ATTACH), key=lambda node: node.attrs["order"]):
        variable = node.inputs[1]
        assert isinstance(variable, Variable)
        with deriving(node.source):
            value = _outside_loops(node, loops)
        updates[variable] = _after(updates[variable], variable, value) if variable in updates else value
    return updates


def _outside_loops(node: Tensor, loops: Mapping[int, Tensor]) -> Tensor:
    """An attached update's mean over the steps that are taken, or the old value if there are none."""
    _, variable, value, taken = node.inputs
    if not node.free:
        return value if literal_value(taken) else ops.where(taken, value, variable)
    total, steps = ops.where(taken, value.astype(FLOAT64), 0), taken.astype(FLOAT64)
    scopes = set(map(scope_of, node.free))
    while scopes:
        if (scope := max(scopes)) not in loops:
            raise GraphcError(f"custom_grad's backward cannot update a variable, as it does at {node.source}")
        total, steps = TOTAL(loops[scope], total), TOTAL(loops[scope], steps)
        scopes = scopes - {scope} | set(map(scope_of, total.free))
    return ops.where(steps > 0, (total / steps).astype(value.dtype) if value.free else value, variable)


def _after(earlier: Tensor, variable: Variable, value: Tensor) -> Tensor:
    """`value` as if `variable` had been set to `earlier`. What `earlier` is made from stays as it is."""
    before, aliases = set[Tensor](), set[Tensor]([variable])
    for node in walk.nodes([earlier]):  # a branch reads the variable through one gate, for all its updates
        (aliases if node.op is GATE and node.inputs[0] in aliases else before).add(node)
    return walk.replace([value], {variable: earlier}, lambda node: node not in before and node.op is not ATTACH)[0]
