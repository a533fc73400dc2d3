"""Loops.

A loop's body lies in the same graph as everything else: it is whatever depends on the loop's arguments,
which are its step index and its carries. So work that does not depend on them is already outside, and
most loop optimisations are local rewrites.
AT reads a sequence from outside; STACK, TOTAL and FINAL take values out.

Each loop has a scope number, and an inner loop's is always higher than those of the loops around it.
"""

import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphc.graph import walk
from graphc.graph.dtypes import BOOL, INT64, DType
from graphc.graph.primitive import Lowering, Onnx, Primitive, rebuild
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor
from graphc.primitives.leaves import literal
from graphc.primitives.lookups import scatter_add
from graphc.primitives.views import move_axis

_serials = itertools.count(1)


def new_serial() -> int:
    return next(_serials)


class _Argument(Primitive):
    def __call__(self, *inputs: Tensor, **attrs: Any) -> Tensor:
        node = super().__call__(*inputs, **attrs)
        node.free = frozenset([node])
        return node


ARGUMENT = _Argument(
    "argument",
    "leaf",
    lambda shape, dtype, **_: (shape, dtype),
    doc="A loop's step index or carry, or the placeholder for a custom gradient's cotangent.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)


class Mode(enum.Enum):
    """How a loop runs its steps. In the last three, its first carry is a flag that starts false or turns false."""

    PLAIN = enum.auto()
    RECOMPUTE = enum.auto()  # stacks only its outputs and carries: its gradient computes the rest again
    LATCHED = enum.auto()  # a `while_loop` as declared: once the flag is false, its steps change nothing
    MAPPED = enum.auto()  # the same under `vmap`, where each lane has a flag of its own
    CONDITIONAL = enum.auto()  # ends when the flag is false. Its stacks hold leftovers from there on.


def new_index(length: Dim, mode: Mode = Mode.PLAIN) -> Tensor:
    """The step index of a new loop."""
    scope = new_serial()
    return ARGUMENT(scope=scope, serial=scope, shape=(), dtype=INT64, length=length, mode=mode)


def lets_work_leave(argument: Tensor) -> bool:
    """Whether `argument` is the step index of a loop whose work may be done outside it, for all steps at once."""
    return argument.attrs.get("mode") in (Mode.PLAIN, Mode.LATCHED, Mode.MAPPED)


def new_argument(scope: int, shape: Shape, dtype: DType) -> Tensor:
    return ARGUMENT(scope=scope, serial=new_serial(), shape=shape, dtype=dtype)


def scope_of(argument: Tensor) -> int:
    scope: int = argument.attrs["scope"]
    return scope


def level(node: Tensor) -> int:
    """The scope of the innermost loop that `node` must be computed in; 0 if there is none."""
    return max(map(scope_of, node.free)) if node.free else 0


def instantiate(values: Sequence[Tensor], arguments: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """A copy of the body behind `values`, with `arguments` put in for all those of its scope.

    The loops inside it get new scopes, so as to lie inside those that the replacements depend on.
    """
    scope = min(map(scope_of, arguments))

    def in_body(node: Tensor) -> bool:
        return node.op is LOOP or level(node) >= scope

    inner = [x for x in walk.nodes(values, in_body) if x.op is ARGUMENT and x not in arguments]
    scopes = {old: new_serial() for old in sorted(set(map(scope_of, inner)))}
    renamed = {x: rebuild(x, scope=scopes[scope_of(x)]) for x in inner}
    return walk.replace(values, {**renamed, **arguments}, in_body)


class Loop(NamedTuple):
    """The parts of a LOOP node."""

    step: Tensor
    carries: Sequence[Tensor]
    initials: Sequence[Tensor]
    nexts: Sequence[Tensor]
    reverse: bool

    @staticmethod
    def of(node: Tensor) -> "Loop":
        step, *rest = node.inputs
        n = len(rest) // 3
        return Loop(step, rest[:n], rest[n : 2 * n], rest[2 * n :], node.attrs["reverse"])

    @property
    def scope(self) -> int:
        return scope_of(self.step)

    @property
    def length(self) -> Dim:
        length: Dim = self.step.attrs["length"]
        return length

    @property
    def mode(self) -> Mode:
        mode: Mode = self.step.attrs["mode"]
        return mode

    @property
    def recomputes(self) -> bool:
        return self.mode is Mode.RECOMPUTE

    @property
    def is_latched(self) -> bool:
        return self.mode in (Mode.LATCHED, Mode.MAPPED)

    @property
    def is_conditional(self) -> bool:
        return self.mode is Mode.CONDITIONAL

    @property
    def is_branch(self) -> bool:
        """One step that may not be taken, with no carry but the flag."""
        return self.is_conditional and self.length == 1 and len(self.carries) == 1

    def position(self, carry: Tensor) -> int:
        return next(i for i, other in enumerate(self.carries) if other is carry)

    def node(self) -> Tensor:
        return LOOP(self.step, *self.carries, *self.initials, *self.nexts, reverse=self.reverse)


def data_flow(nodes: Iterable[Tensor]) -> Callable[[Tensor], Sequence[Tensor]]:
    """What each of `nodes` is computed from. Unlike its inputs, this tells the carries of one loop apart."""
    sources: dict[Tensor, list[Tensor]] = defaultdict(list)
    for loop in (Loop.of(node) for node in nodes if node.op is LOOP):
        for carry, *pair in zip(loop.carries, loop.initials, loop.nexts):
            sources[carry] += pair

    def sources_of(node: Tensor) -> Sequence[Tensor]:
        if node.op is LOOP:
            return node.inputs[1:2] if Loop.of(node).is_conditional else ()
        return sources.get(node, node.inputs)

    return sources_of


def trips(header: Tensor) -> Tensor:
    """How many steps a loop takes."""
    return TOTAL(header, literal(1, INT64))


def _like_value(loop: Tensor, value: Tensor) -> tuple[Shape, DType]:
    return value.shape, value.dtype


def _stacked(loop: Tensor, value: Tensor) -> tuple[Shape, DType]:
    return (loop.inputs[0].attrs["length"], *value.shape), value.dtype


def _own_scope(loop: Tensor, value: Tensor) -> int:
    return scope_of(loop.inputs[0])


LOOP = Primitive(
    "loop",
    "other",
    lambda *_, reverse: ((), BOOL),
    binds=lambda step, *_: scope_of(step),
    doc="loop(index, *carries, *initial values, *next values) is the recurrence itself.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
STACK = Primitive(
    "stack",
    "loop",
    _stacked,
    binds=_own_scope,
    doc="stack(loop, value) is a body value at every step.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
TOTAL = Primitive(
    "total",
    "loop",
    _like_value,
    binds=_own_scope,
    doc="total(loop, value) is a body value summed over the steps.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
FINAL = Primitive(
    "final",
    "loop",
    _like_value,
    binds=_own_scope,
    doc="final(loop, carry) is a carry after the last step.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx(),
)
AT: Primitive = Primitive(
    "at",
    "other",
    lambda sequence, step: (sequence.shape[1:], sequence.dtype),
    lambda sequence, step: sequence[step],
    lambda g, node, _: scatter_add(g, node.inputs[1], node.inputs[0].shape[0]),
    lambda node, sequence, _: AT(move_axis(sequence, 1, 0), node.inputs[1]),
    doc="at(sequence, step) is this step's element of a sequence.",
    lowering=Lowering.STRUCTURAL,
    export=Onnx("Gather"),
)
