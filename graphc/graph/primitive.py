"""What defines a primitive, and how one makes a node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from graphc.errors import GraphcError
from graphc.graph import context
from graphc.graph.dtypes import BOOL, FLOAT32, DType
from graphc.graph.sizes import Shape
from graphc.graph.tensor import Tensor

_NO_ARGUMENTS: frozenset[Tensor] = frozenset()

PRIMITIVES: dict[str, Primitive] = {}  # every primitive, by name


class Lowering(Enum):
    """How a primitive becomes machine code, if not by `Native`."""

    INSTRUCTION = auto()  # elementwise, and one of the basic ops that every target has
    FORMULA = auto()  # elementwise, by the formula of its name in graphc_kernels/math.py
    LIBRARY = auto()  # elementwise, by the C library's function of its name, such as sin and sinf
    STRUCTURAL = auto()  # program/lower.py knows it
    NONE = auto()  # it never reaches a backend: `expand` or a pass replaces it


class Native(NamedTuple):
    """Lowering to a call of the `numba.njit` function "module:name", which is imported only when it is needed.

    The function gets the inputs, and then the integer `attributes` with these names, as arrays that it may change.
    """

    function: str
    attributes: tuple[str, ...] = ()


class Onnx(NamedTuple):
    """How a primitive is exported. With neither of the first two, interop/export/translation.py knows it.

    decomposition(node, *inputs): the op in other ops. It may use the primitive itself, which then stands for `op`.
    """

    op: str | None = None
    decomposition: Callable[..., Tensor] | None = None
    float64: bool = True  # whether ONNX Runtime has `op` in that type


class NoExport(NamedTuple):
    reason: str


_NO_SUCH_OP = NoExport("ONNX has no such op")


class Public(NamedTuple):
    """Asks for an elementwise primitive to be a public op, whose operands are broadcast and promoted."""

    operands: int = 1
    least: DType = FLOAT32  # the narrowest type that it computes in
    wraps: bool = False  # whether an integer result is right in its low bits even on overflow


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """The record of an operation: all that graphc knows of it. Calling it with tensors and attributes makes a node.

    infer(*inputs, **attrs): the shape and dtype. Inputs have been checked by the public op.
    numpy(*arrays, **attrs): the value, with named sizes already bound.
    gradient(g, node, i): the cotangent of input `i`, or None where it is zero.
    batch(node, *inputs): the same op with one more leading axis on every input and on the result.
    expand(*inputs, **attrs): the op in other primitives; it replaces the op once gradients are taken.
    binds(*inputs): the scope whose arguments the op closes over.

    A primitive of the kind "tuple" has several results, which `tuples.results` takes from its node. Its `infer`,
    `numpy` and `expand` give a list with an entry for each. Its `g` is such a list too, with None for a zero.
    """

    name: str
    kind: str  # "leaf", "elementwise", "view", "loop", "tuple" or "other"
    infer: Callable[..., Any]
    numpy: Callable[..., Any] | None = None
    gradient: Callable[[Any, Tensor, int], Tensor | None] | None = None
    batch: Callable[..., Tensor] | None = None
    expand: Callable[..., Any] | None = None
    binds: Callable[..., int] | None = None
    _: KW_ONLY
    doc: str = ""
    lowering: Lowering | Native = Lowering.NONE
    export: Onnx | NoExport = _NO_SUCH_OP
    cost: int = 1  # for each element, in additions
    public: Public | None = None

    def __post_init__(self) -> None:
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise GraphcError(f"there is a primitive called {self.name!r} already")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str], Primitive], tuple[str]]:
        return named, (self.name,)  # primitives are told apart by identity, so a copy is the same object

    def __call__(self, *inputs: Tensor, **attrs: Any) -> Tensor:
        shape, dtype = ((), BOOL) if self.kind == "tuple" else self.infer(*inputs, **attrs)
        free = _NO_ARGUMENTS
        for tensor in inputs:
            if not tensor.free <= free:
                free = free | tensor.free if free else tensor.free
        if self.binds is not None:
            scope = self.binds(*inputs)
            free = frozenset(argument for argument in free if argument.attrs["scope"] != scope)
        source = context.current.derived_from
        node = Tensor(self, inputs, attrs, shape, dtype, free, source or context.user_line())
        if free and source is None:
            require_in_scope(node)
        return node


def named(name: str) -> Primitive:
    if name not in PRIMITIVES:
        raise GraphcError(f"there is no primitive called {name!r}: import the module that defines it first")
    return PRIMITIVES[name]


def require_in_scope(tensor: Tensor) -> None:
    open_scopes = {argument.attrs["scope"] for argument in context.current.open_scopes}
    for argument in tensor.free:
        if argument.attrs["scope"] not in open_scopes:
            raise GraphcError(
                f"a tensor from the body of the scan at {argument.source} is used outside it: "
                "return it from the step function, as part of the carry or of the output"
            )


def like_first(first: Tensor, *_: Tensor, **__: Any) -> tuple[Shape, DType]:
    return first.shape, first.dtype


def rebuild(node: Tensor, *inputs: Tensor, **changes: Any) -> Tensor:
    """The op of `node` on other inputs."""
    return node.op(*inputs, **(node.attrs | changes))
