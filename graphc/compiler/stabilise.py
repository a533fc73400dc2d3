"""Textbook formulas that overflow or lose digits, changed to stable ones. docs/semantics.md lists them."""

from collections.abc import Callable

from graphc import ops
from graphc.compiler.rewrite import Rule, rule
from graphc.graph.primitive import Primitive, rebuild
from graphc.graph.tensor import Tensor
from graphc.primitives import elementwise as ew
from graphc.primitives.lookups import TAKE
from graphc.primitives.reductions import LOG_SOFTMAX, SOFTMAX, SUM
from graphc.primitives.views import BROADCAST, CONCAT, RESHAPE, literal_value


def _argument(x: Tensor | None, op: Primitive) -> Tensor | None:
    return x.inputs[0] if x is not None and x.op is op else None


def _beside_one(x: Tensor) -> Tensor | None:
    """The y of `1 + y` or `y + 1`."""
    if x.op is not ew.ADD:
        return None
    a, b = x.inputs
    return b if literal_value(a) == 1 else a if literal_value(b) == 1 else None


def _taken_from_one(x: Tensor) -> Tensor | None:
    """The y of `1 - y`."""
    return x.inputs[1] if x.op is ew.SUBTRACT and literal_value(x.inputs[0]) == 1 else None


def _beneath_selection(x: Tensor, change: Callable[[Tensor], Tensor | None]) -> Tensor | None:
    """`change` applied under the views and lookups that lead to `x`, as in log(p[rows, labels])."""
    path = []
    while x.op is TAKE or (x.op.kind == "view" and x.op is not CONCAT):
        path.append(x)
        x = x.inputs[0]
    result = change(x)
    if result is not None:
        for step in reversed(path):
            result = rebuild(step, result, *step.inputs[1:])
    return result


@rule(ew.LOG)
def log_of_sigmoid(node: Tensor) -> Tensor | None:
    """log(sigmoid(x)) and log(1 - sigmoid(x))."""
    complement = _taken_from_one(node.inputs[0])

    def stable(p: Tensor) -> Tensor | None:
        x = _argument(p, ew.SIGMOID)
        return None if x is None else ops.log_sigmoid(x if complement is None else -x)

    return _beneath_selection(node.inputs[0] if complement is None else complement, stable)


@rule(ew.LOG)
def log_of_softmax(node: Tensor) -> Tensor | None:
    return _beneath_selection(node.inputs[0], lambda p: LOG_SOFTMAX(*p.inputs) if p.op is SOFTMAX else None)


@rule(ew.LOG)
def log_of_one_plus(node: Tensor) -> Tensor | None:
    x = _beside_one(node.inputs[0])
    return None if x is None else ops.log1p(x)


@rule(ew.LOG1P)
def log1p_of_exp(node: Tensor) -> Tensor | None:
    x = _argument(node.inputs[0], ew.EXP)
    return None if x is None or (x.op is ew.WHERE and _is_softplus_core(x)) else ops.softplus(x)


def _is_softplus_core(x: Tensor) -> bool:
    """Whether `x` is where(y > 0, -y, y), which cannot overflow."""
    condition, negated, y = x.inputs
    return condition.op is ew.LESS and condition.inputs[1] is y and negated.op is ew.NEGATIVE


@rule(ew.LOG)
def log_of_sum_of_exp(node: Tensor) -> Tensor | None:
    def stable(total: Tensor) -> Tensor | None:
        if total.op is ew.ADD and all(x.op is ew.EXP for x in total.inputs):
            return ops.logaddexp(*(x.inputs[0] for x in total.inputs))
        x = _argument(_argument(total, SUM), ew.EXP)
        return None if x is None else ops.logsumexp(x, total.attrs["axes"], keepdims=True)

    return _beneath_selection(node.inputs[0], stable)


@rule(ew.SUBTRACT)
def exp_minus_one(node: Tensor) -> Tensor | None:
    """exp(x) - 1 and 1 - exp(x)."""
    if (x := _argument(_taken_from_one(node), ew.EXP)) is not None:
        return 0 - ops.expm1(x)  # a negation would give -0.0 at 0
    x = _argument(node.inputs[0], ew.EXP)
    return ops.expm1(x) if x is not None and literal_value(node.inputs[1]) == 1 else None


@rule(ew.DIVIDE)
def spelled_out_sigmoid(node: Tensor) -> Tensor | None:
    """1 / (1 + exp(-x)) and exp(x) / (1 + exp(x))."""
    top, bottom = node.inputs
    x = _argument(_beside_one(bottom), ew.EXP)
    if x is None:
        return None
    return ops.sigmoid(-x) if literal_value(top) == 1 else ops.sigmoid(x) if _argument(top, ew.EXP) is x else None


@rule(ew.DIVIDE)
def spelled_out_softmax(node: Tensor) -> Tensor | None:
    """exp(x) / sum(exp(x), axis, keepdims=True)."""
    top, total = node.inputs[0], _argument(node.inputs[1], BROADCAST)
    if top.op is not ew.EXP or total is None:
        return None
    aligned = (1,) * (top.ndim - total.ndim) + total.shape
    while total.op is RESHAPE:
        total = total.inputs[0]
    if _argument(total, SUM) is not top or total.shape != aligned:
        return None
    return ops.softmax(top.inputs[0], total.attrs["axes"])


RULES: tuple[Rule, ...] = (
    log_of_sigmoid,
    log_of_softmax,
    log_of_one_plus,
    log1p_of_exp,
    log_of_sum_of_exp,
    exp_minus_one,
    spelled_out_sigmoid,
    spelled_out_softmax,
)
