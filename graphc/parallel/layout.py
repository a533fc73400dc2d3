"""Following the batch's rows through a declared graph, and refusing the ops that mix them.

A tensor has at most one axis that holds rows. It is `outer * batch * inner` long, in that order: flattening
(time, batch) gives an `inner` of 1, and flattening (batch, time) an `inner` of time. A tensor without such an axis is
replicated, which means the same in all ranks, unless it is in the body of a loop over the rows, such as a `vmap`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from graphc.errors import GraphcError
from graphc.graph import sizes, walk
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor
from graphc.parallel.batch import Batch, quotient
from graphc.parallel.step import target_of
from graphc.primitives.host import HOST_CALL
from graphc.primitives.leaves import INPUT, IOTA
from graphc.primitives.lookups import SCATTER, TAKE
from graphc.primitives.loops import ARGUMENT, AT, LOOP, STACK, TOTAL, Loop, scope_of
from graphc.primitives.markers import CUSTOM, GRADIENT, VJP
from graphc.primitives.matmul import MATMUL
from graphc.primitives.reductions import COMBINE
from graphc.primitives.tuples import RESULT
from graphc.primitives.views import BROADCAST, CONCAT, RESHAPE, RESIZE, SLICE

PER_SHARD_HINT = "To compute it within each rank's shard, pass per_shard=True"

_GAIN_ROWS = (INPUT, IOTA, ARGUMENT, BROADCAST, STACK, SCATTER, GRADIENT)
_LOSE_ROWS = (*COMBINE, MATMUL, SCATTER, TAKE, AT, LOOP, VJP)


def refuse(node: Tensor, what: str) -> NoReturn:
    raise GraphcError(
        f"the line {node.source} mixes the rows of the batch, so ranks that each hold some of them cannot give one "
        f"process's result: it {what}. {PER_SHARD_HINT}"
    )


class _Link(NamedTuple):
    """Two tensors whose rows `node` needs to line up."""

    node: Tensor
    first: Tensor
    second: Tensor


class Layout:
    """Where each of `nodes` holds the rows. Making one raises if they are mixed in any way but a reduction."""

    def __init__(self, batch: Batch, nodes: Sequence[Tensor]) -> None:
        self.batch = batch
        nodes = sorted(nodes, key=lambda node: node.serial)  # so that the first line to mix is blamed
        self._row_scopes = self._scopes_over_rows(nodes)
        for node in nodes:
            self._check_shape(node)
            self._check_op(node)
        self._inner = self._solved([x for x in nodes if self._holds_rows(x)], [*self._links(nodes)])
        for node in nodes:
            if node.op is SLICE and node.attrs["axis"] == self.axis(node):
                self._check_slice(node)

    def axis(self, x: Tensor) -> int | None:
        return next(iter(self.batch.axes(x)), None)

    def is_row_step(self, x: Tensor) -> bool:
        """Whether `x` is the step index of a loop over the rows."""
        return x.op is ARGUMENT and self.batch.is_in(x.attrs.get("length", 0))

    def is_per_row(self, x: Tensor) -> bool:
        """Whether `x` is computed inside a loop over the rows."""
        return any(scope_of(argument) in self._row_scopes for argument in x.free)

    def is_sharded(self, x: Tensor) -> bool:
        """Whether `x` belongs to this rank's rows, as opposed to being replicated."""
        return self.axis(x) is not None or self.is_per_row(x)

    def factors(self, x: Tensor) -> tuple[Dim, Dim]:
        """The `outer` and `inner` of a declared tensor or step index that holds rows."""
        outer = self._outer(x, self._inner[x])
        assert outer is not None
        return outer, self._inner[x]

    def _scopes_over_rows(self, nodes: Sequence[Tensor]) -> set[int]:
        """The scopes of the loops over the rows, and of all inside them. Outer scopes have lower numbers."""
        scopes = {scope_of(x) for x in nodes if self.is_row_step(x)}
        binders = [(node.op.binds(*node.inputs), node) for node in nodes if node.op.binds is not None]
        for scope, node in sorted(binders, key=lambda pair: pair[0]):
            if not scopes.isdisjoint(map(scope_of, node.free)):
                scopes.add(scope)
        return scopes

    def _holds_rows(self, x: Tensor) -> bool:
        return self.axis(x) is not None or self.is_row_step(x)

    def _parts(self, x: Tensor) -> tuple[Shape, Dim, Shape]:
        """The sizes before the axis of rows, its length, and the sizes after it. A step index counts as its range."""
        if (axis := self.axis(x)) is None:
            return (), self.batch.canonical(x.attrs["length"]), ()
        shape = self.batch.shape(x)
        return shape[:axis], shape[axis], shape[axis + 1 :]

    def _outer(self, x: Tensor, inner: Dim) -> Dim | None:
        return quotient(self._parts(x)[1], self.batch.size * inner)

    def _check_shape(self, node: Tensor) -> None:
        axes = self.batch.axes(node)
        is_nested = node.op.kind == "loop" and self.is_row_step(node.inputs[0].inputs[0]) and self.is_per_row(node)
        if len(axes) > 1 or is_nested or (axes and self.is_per_row(node)):
            refuse(node, "pairs each row with all the others")
        if self._holds_rows(node):
            rest = quotient(length := self._parts(node)[1], self.batch.size)
            if rest is None or self.batch.is_in(rest):
                refuse(node, f"makes an axis of size {length}, which does not hold each row equally often")

    def _check_op(self, node: Tensor) -> None:
        if node.op is RESIZE and self.batch.fixed_by:
            return
        op, has, had = node.op, self.axis(node) is not None, any(self.axis(x) is not None for x in node.inputs)
        call = node.inputs[0] if op is RESULT else node
        if call.op is HOST_CALL:
            if (has or had) and str(call.attrs["function"]) != "gx.debug.print":
                refuse(node, "hands them to a host_call, which may do anything with them (one under gx.vmap cannot)")
        elif op is LOOP and self.is_row_step(node.inputs[0]) and Loop.of(node).carries:
            refuse(node, "carries a value from row to row")
        elif op is SLICE and node.attrs["axis"] != self.axis(node):
            if self.batch.is_in(node.attrs["start"], node.inputs[0].shape[node.attrs["axis"]]):
                refuse(node, "picks by position along the batch")
        elif self.indexes_rows(node):
            self._check_indices(node, node.inputs[1])
        elif (has and not had and op not in _GAIN_ROWS) or (had and not has and op not in (*_LOSE_ROWS, CUSTOM)):
            refuse(node, f"turns the shape {node.inputs[0].shape} into {node.shape}")

    def reduces_rows(self, node: Tensor) -> bool:
        if node.op is TOTAL:
            return self.is_row_step(node.inputs[0].inputs[0])
        reads_rows = node.op in (*COMBINE, MATMUL, SCATTER) and self.is_sharded(node.inputs[0])
        return reads_rows and not self.is_sharded(node)

    def indexes_rows(self, node: Tensor) -> bool:
        """Whether `node` is a lookup or a scatter whose table has the rows on its indexed axis."""
        return node.op in (TAKE, SCATTER) and self.axis(table_of(node)) == 0

    def _check_indices(self, node: Tensor, indices: Tensor) -> None:
        """Indices that are made from the rows' own positions may stay within a row. Each call checks the rest."""
        sources = walk.nodes([indices], lambda x: x.dtype.kind != "f")
        if not self.is_sharded(indices) or not any(x.op in (IOTA, ARGUMENT) and self._holds_rows(x) for x in sources):
            refuse(node, "picks rows by index")

    def _check_slice(self, node: Tensor) -> None:
        """A slice may take whole copies of the batch, as in splitting what `concat` has joined."""
        start = self.batch.canonical(node.attrs["start"])
        if node.attrs["step"] != 1 or quotient(start, self.batch.size * self._inner[node]) is None:
            refuse(node, "reorders them")

    def _links(self, nodes: Sequence[Tensor]) -> Iterator[_Link]:
        for node in nodes:
            for group in self._aligned(node):
                members = [x for x in group if self._holds_rows(x) and 0 not in x.shape]
                yield from (_Link(node, *pair) for pair in itertools.pairwise(members))

    def _aligned(self, node: Tensor) -> list[Sequence[Tensor]]:
        """The groups of tensors whose rows `node` needs to line up."""
        inputs = node.inputs
        if node.op is LOOP:
            loop = Loop.of(node)
            return [*zip(loop.initials, loop.carries, loop.nexts)]
        if node.op is VJP:
            return [*zip(inputs[: node.attrs["count"]], inputs[node.attrs["count"] :])]
        if node.op is GRADIENT:
            return [(target_of(node), node)]
        if node.op is CUSTOM:
            middle = len(inputs) // 2 + 1
            return [(*inputs[:2], node), *zip(inputs[2:middle], inputs[middle:])]
        if node.op is STACK and self.is_row_step(step := inputs[0].inputs[0]):
            return [(step, node)]
        if self.indexes_rows(node):
            return [(inputs[1], node) if node.op is TAKE else inputs]
        return [inputs if node.op is AT and self.axis(node) is None else [x for x in (*inputs, node) if x.ndim]]

    def _solved(self, tensors: Sequence[Tensor], links: list[_Link]) -> dict[Tensor, Dim]:
        """Each one's `inner`. What is the same in all rows, such as a broadcast bias, takes that of what it meets."""
        inner: dict[Tensor, Dim] = {x: 1 for x in tensors if self._parts(x)[1] == self.batch.size}
        links = self._spread(inner, links)
        for x in tensors:
            if x not in inner:  # any order will do
                inner[x] = self._parts(x)[1] // self.batch.size
                links = self._spread(inner, links)
        return inner

    def _spread(self, inner: dict[Tensor, Dim], links: list[_Link]) -> list[_Link]:
        """Follow the links from what `inner` holds, forwards and backwards in turn. Returns those out of reach."""
        while True:
            waiting = [link for link in links if not self._follow(inner, link)]
            if len(waiting) == len(links):
                return waiting
            links = waiting[::-1]

    def _follow(self, inner: dict[Tensor, Dim], link: _Link) -> bool:
        node, known, other = link if link.first in inner else (link.node, link.second, link.first)
        if known not in inner:
            return False
        options = self._reshaped(known, inner[known], other) if node.op is RESHAPE else [inner[known]]
        options = [each for each in options if each is not None and self._outer(other, each) is not None]
        if not options or inner.setdefault(other, options[0]) not in options:
            refuse(node, "joins different rows" if node.op is CONCAT else "puts elements of different rows together")
        return True

    def _reshaped(self, x: Tensor, inner: Dim, result: Tensor) -> list[Dim | None]:
        """The `inner` of `result` by which as many elements come after a row's index as in `x`, or before it."""
        (before, _, after), (new_before, length, new_after) = self._parts(x), self._parts(result)
        outer = quotient(sizes.product([*before, self._outer(x, inner) or 0]), sizes.product(new_before))
        return [
            quotient(sizes.product([inner, *after]), sizes.product(new_after)),
            quotient(length, self.batch.size * (outer or 0)),
        ]


def table_of(lookup: Tensor) -> Tensor:
    return lookup.inputs[0] if lookup.op is TAKE else lookup
