"""One rank's place in the whole batch, as tensors."""

import functools
import itertools

from graphc import ops
from graphc.errors import GraphcError
from graphc.graph import sizes
from graphc.graph.sizes import Atom, Dim, Monomial, Size
from graphc.graph.tensor import Tensor
from graphc.ops.elementwise import checked
from graphc.parallel.batch import Batch
from graphc.parallel.collectives import ALL_REDUCE, SUM_COTANGENT, Reducer
from graphc.parallel.layout import PER_SHARD_HINT
from graphc.primitives import views
from graphc.primitives.leaves import IOTA, size_value


class Shard:
    """One rank's rows of the batch, as the graph sees them.

    With `split`, each call feeds the whole batch's size and this rank's start. Without, the ranks exchange them."""

    def __init__(self, batch: Batch, split: bool, rank: int, ranks: int, reducer: Reducer) -> None:
        self._batch, self._ranks, self._reducer = batch, ranks, reducer
        self._rank = ops.state(rank, "parallel.rank", "int64")  # not a literal, so that ranks share code
        self.fed = [ops.input(name, (), "int64") for name in ("rows in all", "first row")] if split else []
        self._labels = map(str, itertools.count())
        self._terms: dict[Monomial, Tensor] = {}

    def all_reduce(self, part: Tensor, combine: str = "add", *ties: Tensor) -> Tensor:
        return ALL_REDUCE(part, *ties, reducer=self._reducer, label=next(self._labels), combine=combine)

    def with_whole_cotangent(self, x: Tensor) -> Tensor:
        return SUM_COTANGENT(x, reducer=self._reducer, label=next(self._labels))

    def part_of(self, x: Tensor) -> Tensor:
        """This rank's part of a replicated `x`, such that the parts add up to it."""
        if x.op is ALL_REDUCE and x.attrs["combine"] == "add":
            return x.inputs[0]
        return ops.where(self._leads, x, 0)

    @functools.cached_property
    def _leads(self) -> Tensor:
        """A flag that is true on just one rank. It need not be rank 0, since a rank without rows computes nothing."""
        return self._rank == self.all_reduce(self._rank, "minimum")

    @functools.cached_property
    def _start(self) -> Tensor:
        if self.fed:
            return self.fed[1]
        ranks = ops.arange(self._ranks)
        return self.all_reduce(ops.where(ranks > self._rank, size_value(self._batch.size), 0))[self._rank]

    def whole(self, dim: Dim) -> Tensor:
        """The value of a size for the whole batch."""
        terms = sizes.terms(self._batch.canonical(dim, smallest=0))
        parts = [self._term(term) if factor == 1 else self._term(term) * factor for term, factor in terms.items()]
        return functools.reduce(ops.add, parts) if parts else size_value(0)

    def _term(self, term: Monomial) -> Tensor:
        """Ranks that feed themselves may pad to different lengths, so `time * batch` is added up as a whole."""
        if term not in self._terms:
            own = sizes.product(Size({(atom,): 1}) for atom in term)
            if self._batch.name not in sizes.names(own):
                self._terms[term] = size_value(own)
            elif (rest := sizes.substitute(own, {self._batch.name: 1})) * self._batch.size == own:
                self._terms[term] = self.fed[0] * rest if self.fed else self.all_reduce(size_value(own))
            else:
                self._terms[term] = functools.reduce(ops.multiply, map(self._atom, term))
        return self._terms[term]

    def _atom(self, atom: Atom) -> Tensor:
        if atom.kind == "name":
            return self._term((atom,))
        values = [self.whole(dim) for dim in atom.args]
        return ops.maximum(values[0], 0) if atom.kind == "clamp" else ops.floor_divide(*values)

    def positions(self, outer: Dim, inner: Dim) -> Tensor:
        """For each place on an axis of this rank's rows, its place on the whole batch's axis."""
        rows, whole = self._batch.size, self.whole(self._batch.size)
        index = (IOTA(size=outer)[:, None] * whole + self._start + IOTA(size=rows))[..., None] * inner + IOTA(
            size=inner
        )
        return views.reshape(index, (outer * rows * inner,))

    def local(self, positions: Tensor, outer: Dim, inner: Dim, strict: bool) -> Tensor:
        """The inverse of `positions`. Another rank's row is an error if `strict`, and otherwise becomes 0."""
        length, whole = self._batch.size * inner, self.whole(self._batch.size) * inner
        block, place = (0, positions) if outer == 1 else (positions // whole, positions % whole)
        place = place - self._start * inner
        index, ok = place + block * length, (place >= 0) & (place < length)
        if not strict:
            return ops.where(ok, index, 0)
        text = f"this line mixes the rows of the batch: it picks a row that another rank holds. {PER_SHARD_HINT}"
        return checked(index, ok, 0, GraphcError, text)
