"""What a loss or a metric is the mean or the sum of, so that its values on several batches combine into one.

A score is read as a formula of terms, each a mean, a sum or an extreme over the samples. Pooling each term in its
own way and then applying the formula gives the score of one large batch.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphc.compiler.rewrite import rewrite
from graphc.graph import sizes, walk
from graphc.graph.dtypes import FLOAT64
from graphc.graph.primitive import rebuild
from graphc.graph.sizes import Dim, Size
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_tensor
from graphc.primitives import leaves, views
from graphc.primitives.elementwise import ADD, CAST, DIVIDE, MAXIMUM, MULTIPLY, NEGATIVE, SUBTRACT, WHERE, cast
from graphc.primitives.loops import FINAL, STACK, Loop
from graphc.primitives.markers import ATTACH, BRANCH, GATE, REQUIRE, STOP_GRADIENT
from graphc.primitives.matmul import MATMUL
from graphc.primitives.reductions import MAX, MIN, SUM

_SAME_VALUES = (views.RESHAPE, views.RESIZE, views.TRANSPOSE, CAST, REQUIRE, ATTACH, BRANCH, GATE, STOP_GRADIENT)
_EXTREMES = {MAX: "max", MIN: "min"}


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar of one batch. `kind` is "mean", "sum", "max" or "min". A mean is one of `count` things."""

    value: Tensor
    kind: str
    count: Tensor
    summed: frozenset[str]  # the named sizes that it adds up along, and does not divide by


@dataclass(frozen=True, eq=False)
class Pooled:
    terms: list[Term]
    _formula: Tensor
    _places: list[Tensor]  # of the terms in it

    @property
    def is_one_term(self) -> bool:
        """Whether the score is one mean or one sum, with no formula around it."""
        return self._places[0] is self._formula and self.terms[0].kind in ("mean", "sum")

    def combined(self, values: Sequence[Tensor]) -> Tensor:
        """The score, from a float64 scalar for each term."""
        new = {x: views.reshape(value, x.shape) for x, value in zip(self._places, values)}
        for node in walk.postorder([self._formula], lambda node: () if node in new else _operands(node)):
            if node in new:
                continue
            inputs = [new[x] for x in _operands(node)]
            is_idle = node.op in (CAST, REQUIRE, ATTACH, BRANCH, GATE, SUM)
            new[node] = inputs[0] if is_idle else cast(walk.with_inputs(node, inputs), FLOAT64)
        return views.reshape(new[self._formula], ())


@dataclass(frozen=True, eq=False)
class _Form:
    """How a tensor follows from the samples: added up along `summed`, then divided by `counts` of `divided`."""

    summed: tuple[Dim, ...] = ()
    divided: tuple[Dim, ...] = ()
    counts: tuple[Tensor, ...] = ()
    extreme: str | None = None


_FORMULA = _Form()  # a scalar function of several terms, or not a linear one


def summed_over_samples(total: Tensor) -> Tensor:
    """`total`, known to be such a sum even where the shapes cannot show it. The mark is a sum over no axis."""
    return SUM(total, axes=())


def pool(score: Tensor) -> Pooled:
    """The terms of a scalar. What cannot be read, such as `x[0]`, counts as a mean over the samples."""
    forms = _Forms(score)
    inside = walk.postorder([score], lambda x: _operands(x) if forms.get(x) is _FORMULA else ())
    places = [x for x in inside if forms.get(x) is not _FORMULA and views.literal_value(x) is None] or [score]
    values = [views.reshape(x, ()) for x in places]
    for marker in (x for x in inside if forms.get(x) is _FORMULA and x.op in (REQUIRE, ATTACH)):
        values[0] = rebuild(marker, values[0], *marker.inputs[1:])
    return Pooled([forms.term(value, forms.get(x) or _Form()) for x, value in zip(places, values)], score, places)


def _operands(node: Tensor) -> Sequence[Tensor]:
    return node.inputs[:1] if node.op in _SAME_VALUES else node.inputs


class _Forms(dict[Tensor, _Form]):
    """The form of each node that the samples reach."""

    def __init__(self, score: Tensor) -> None:
        nodes = walk.nodes([score])
        self.axes = _sample_axes(nodes)
        for node in nodes:
            if node.op is leaves.SIZE and self.is_samples(node.attrs["size"]):
                self[node] = _Form((node.attrs["size"],))
            elif node.op.kind == "leaf":
                if node.free or node.op is leaves.CALL_COUNT or (node.op is leaves.INPUT and node.ndim):
                    self[node] = _Form()
            elif any(x in self for x in _operands(node)) or any(map(self.has_name, node.shape)):
                self[node] = self._form(node)

    def has_name(self, dim: Dim) -> bool:
        return isinstance(dim, Size) and not sizes.names(dim).isdisjoint(sizes.names(*self.axes))

    def is_samples(self, dim: Dim) -> bool:
        """Whether an axis of this size may run through the samples."""
        if isinstance(dim, Size):
            return self.has_name(dim)
        return any(isinstance(n, int) and (dim == n or (n > 1 and dim % n == 0)) for n in self.axes)

    def kind(self, form: _Form) -> str:
        adds_up = any(map(self.is_samples, form.summed)) and not any(map(self.is_samples, form.divided))
        return form.extreme or ("sum" if adds_up else "mean")

    def term(self, value: Tensor, form: _Form) -> Term:
        factors: list[Any] = [x for x in form.counts if not x.free]
        if not any(x in self or self._is_literal_count(x) for x in factors) and len(self.axes) == 1:
            factors += self.axes
        count = functools.reduce(operator.mul, (as_tensor(x, FLOAT64).reshape(()) for x in factors or [1]))
        return Term(value, self.kind(form), count, frozenset(sizes.names(*form.summed) - sizes.names(*form.divided)))

    def _is_literal_count(self, x: Tensor) -> bool:
        return isinstance(size := _as_size(x), int) and self.is_samples(size)

    def _form(self, node: Tensor) -> _Form:
        first = self.get(node.inputs[0], _Form())
        if node.op in _SAME_VALUES:
            return first
        if node.op is STACK:
            return self.get(node.inputs[1], _Form()) if node.inputs[1].free else _Form()
        if node.op is FINAL:
            return self._accumulator(Loop.of(node.inputs[0]), node.inputs[1])
        if node.op is SUM or (node.op is MATMUL and node.size == 1):
            return self._summed(node, first) if first is not _FORMULA else first
        if node.op in _EXTREMES and node.size == 1 and any(map(self.is_samples, node.inputs[0].shape)):
            return _Form(extreme=_EXTREMES[node.op])
        if node.op.kind != "elementwise":
            return _Form()
        forms = [self[x] for x in node.inputs if x in self]
        if all(form is not _FORMULA and not form.extreme for form in forms) and (form := self._linear(node)):
            return form
        if node.size == 1 and not node.free and node.dtype.kind == "f" and node.op is not WHERE:
            is_read = any(form is _FORMULA or form.summed or form.counts or form.extreme for form in forms)
            return _FORMULA if is_read else _Form()
        return _Form(divided=tuple({dim for form in forms for dim in form.divided}))

    def _summed(self, node: Tensor, form: _Form) -> _Form:
        shape = node.inputs[0].shape
        if node.op is MATMUL:
            return _Form(shape[-1:], form.divided + self.get(node.inputs[1], _Form()).divided)
        axes = node.attrs["axes"]
        return replace(form, summed=form.summed + (tuple(shape[axis] for axis in axes) if axes else self.axes))

    def _accumulator(self, loop: Loop, carry: Tensor) -> _Form:
        following = loop.nexts[loop.position(carry)]
        if following.op is not ADD or not any(x is carry for x in following.inputs):
            return _Form()
        form = self.get(following.inputs[following.inputs[0] is carry], _Form())
        return replace(form, summed=(*form.summed, loop.length))

    def _linear(self, node: Tensor) -> _Form | None:
        """The form of a node that only scales, masks or adds what it reads."""
        inputs = node.inputs[1:] if node.op is WHERE else node.inputs
        forms = [self[x] for x in inputs if x in self]
        if node.op in (DIVIDE, MULTIPLY) and (form := self._divided(node)):
            return form
        if len(forms) == 1 and (node.op in (NEGATIVE, MULTIPLY, WHERE) or (node.op is DIVIDE and inputs[0] in self)):
            return forms[0]
        if not forms or node.op not in (ADD, SUBTRACT, WHERE):
            return None
        if len(forms) == 1:  # a penalty, which is the same in every batch
            return forms[0] if self.kind(forms[0]) == "mean" else None
        return forms[0] if self._pool_alike(*forms) else None

    def _divided(self, node: Tensor) -> _Form | None:
        """The form of a quotient by a count."""
        x, count = node.inputs[0], _uniform(node.inputs[1])
        if node.op is MULTIPLY:  # by 1 / 32, but not by the half of a squared loss
            x, factor = sorted(node.inputs, key=lambda x: views.literal_value(x) is not None)
            value = views.literal_value(factor)
            if not (value and 1e-9 < value < 0.5 and math.isclose(1 / value, round(1 / value))):
                return None
            count = leaves.literal(round(1 / value), FLOAT64)
        form, size = self.get(x), _as_size(count)
        if form is None or count.size != 1:
            return None
        if size is None:
            dims = self[count].summed if count in self and self.kind(self[count]) == "sum" else ()
        else:
            dims = (size,) if isinstance(size, Size) or (form.summed and self.is_samples(size)) else ()
        return _Form(form.summed, form.divided + dims, (*form.counts, count)) if dims else None

    def _pool_alike(self, a: _Form, b: _Form) -> bool:
        """Whether both are sums, or means whose counts are in proportion."""
        if self.kind(a) != self.kind(b) or self.kind(a) == "sum":
            return self.kind(a) == self.kind(b)
        known = [sizes.product(filter(None, map(_as_size, form.counts))) for form in (a, b)]
        known = [size if self.has_name(size) else size * sizes.product(self.axes) for size in known]
        scales = [math.gcd(*sizes.terms(size).values()) for size in known]
        counted = [[x for x in form.counts if _as_size(x) is None] for form in (a, b)]
        if known[0] * scales[1] != known[1] * scales[0] or len(counted[0]) != len(counted[1]):
            return False
        shared = rewrite([*counted[0], *counted[1]], (), Counter())  # equal expressions become one node
        return all(x is y for x, y in zip(shared, shared[len(counted[0]) :]))


def _sample_axes(nodes: Sequence[Tensor]) -> tuple[Dim, ...]:
    """The sizes that may be the number of samples: "batch", or else those that lead the shapes of all inputs."""
    inputs, batch = [x for x in nodes if x.op is leaves.INPUT and x.ndim], sizes.named("batch")
    if any("batch" in sizes.names(*x.shape) for x in inputs):
        checks = [x.attrs["check"] for x in nodes if x.op is REQUIRE and x.attrs["check"].equal]
        return tuple(dict.fromkeys([batch, *(dim for check in checks if batch in check[:2] for dim in check[:2])]))
    leading = [dim for x in inputs for dim in dict.fromkeys(x.shape[:2])]
    everywhere = [dim for dim in leading if leading.count(dim) == len(inputs)]
    return tuple(dict.fromkeys(everywhere or leading or [1]))


def _uniform(x: Tensor) -> Tensor:
    """A divisor, without its broadcasting and whatever keeps it from being 0."""
    while True:
        operands = x.inputs[1:] if x.op is WHERE else x.inputs
        varying = [each for each in operands if views.literal_value(each) is None]
        is_epsilon = x.op is ADD and all(abs(views.literal_value(each) or 0) < 1e-3 for each in operands)
        if x.op in _SAME_VALUES or x.op is views.BROADCAST:
            x = x.inputs[0]
        elif (x.op in (MAXIMUM, WHERE) or is_epsilon) and x.size == 1 and len(varying) <= 1:
            x = (varying or operands)[0]
        else:
            return x


def _as_size(x: Tensor) -> Dim | None:
    if x.op is leaves.SIZE:
        size: Dim = x.attrs["size"]
        return size
    value = views.literal_value(x)
    return int(value) if value is not None and value >= 1 and float(value).is_integer() else None
