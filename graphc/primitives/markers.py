"""Nodes that carry a request to the compiler. None of them reaches a backend."""

from typing import NamedTuple

from graphc import ops
from graphc.errors import GraphcError
from graphc.graph.dtypes import BOOL
from graphc.graph.primitive import Primitive, like_first, rebuild
from graphc.graph.sizes import Dim
from graphc.graph.tensor import Tensor
from graphc.primitives.loops import scope_of


def _first(x: Tensor, *_: Tensor, **__: object) -> Tensor:
    return x


def _pass_to_first(g: Tensor, node: Tensor, i: int) -> Tensor | None:
    return g if i == 0 else None


class SizeCheck(NamedTuple):
    """At each call, `left == right` must hold, or `left >= right` if not `equal`."""

    left: Dim
    right: Dim
    equal: bool
    problem: str
    error: type[GraphcError]


REQUIRE = Primitive("require", "other", like_first, doc="require(x, check=...) is x, and has each call make the check.")

ATTACH = Primitive(
    "attach",
    "other",
    like_first,
    doc="attach(x, variable, value, taken) is x, and has any function that computes it update the variable, if the "
    "scalar `taken` holds. Updates of one variable apply by rising `order`.",
)

GUARD = Primitive(
    "guard",
    "other",
    like_first,
    doc="guard(x, ok) is x. As an update it is always committed, and all others only if the scalar `ok` holds.",
)

STOP_GRADIENT = Primitive(
    "stop_gradient",
    "other",
    like_first,
    None,
    lambda *_: None,
    rebuild,
    _first,
    doc="stop_gradient(x) is x, which gradients treat as a constant.",
)

GATE = Primitive(
    "gate",
    "other",
    like_first,
    None,
    lambda g, node, _: ops.where(node.inputs[1], g, 0),
    None,
    _first,
    doc="gate(x, open) is x. Its gradient passes only if the scalar `open` holds, whatever NaN it carries.",
)

BRANCH = Primitive(
    "branch",
    "other",
    like_first,
    None,
    _pass_to_first,
    None,
    _first,
    doc="branch(x, wanted, branch=token) is x, which is used only if the scalar `wanted` holds. One token for each "
    "branch.",
)

ROWWISE = Primitive(
    "rowwise",
    "other",
    like_first,
    None,
    _pass_to_first,
    None,
    _first,
    doc="rowwise(x, gradient, old) is x, in which a row with a zero gradient is that of `old`. rowwise(x, gradient)"
    " is a scalar x that is the same with or without the gradient's rows of zeros.",
)

MARK = Primitive(
    "mark",
    "other",
    like_first,
    None,
    _pass_to_first,
    None,
    _first,
    doc="Keeps a tensor that a gradient is taken with respect to from being merged or rewritten away.",
)

VJP = Primitive(
    "vjp",
    "other",
    lambda *_, count: ((), BOOL),
    doc="vjp(*outputs, *cotangents, *wrt), with `count` outputs, asks for a backward pass.",
)
GRADIENT = Primitive(
    "gradient",
    "other",
    lambda vjp, position: like_first(vjp.inputs[2 * vjp.attrs["count"] + position]),
    doc="gradient(vjp, position=i) is the request's result for wrt[i].",
)

CUSTOM = Primitive(
    "custom_grad",
    "other",
    like_first,
    expand=_first,
    binds=lambda value, cotangent, *_: scope_of(cotangent),
    doc="custom(value, cotangent, *inputs, *their cotangents) is the value. `cotangent` is a placeholder argument.",
)
