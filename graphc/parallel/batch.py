"""Finding the batch in a graph's sizes."""

from collections.abc import Sequence

from graphc.graph import sizes
from graphc.graph.sizes import Atom, Dim, Shape, Size
from graphc.graph.tensor import Tensor
from graphc.runtime.signature import Signature


def quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """`dim / divisor`, if it divides exactly at every call."""
    result, rest = sizes.split_multiples(dim, divisor)
    return result if rest == 0 and divisor != 0 else None


class Batch:
    """The size that the ranks divide, however the graph spells it.

    size: its canonical form, once names that must be equal have been merged.
    tie: its name and value, if the graph ties it to a literal, as a carry that is kept in a state does.
    fixed_by: the line that does so, or None.
    is_fed: whether it is among the sizes of the inputs, whose names are `fed_names`.
    """

    def __init__(self, name: str, inputs: Sequence[Tensor | Size], nodes: Sequence[Tensor]) -> None:
        signature = Signature(inputs, nodes)
        known = signature.equalities({})
        canonical = sizes.substitute(sizes.named(name), known)
        self.tie = {name: canonical} if isinstance(canonical, int) else {}
        checks = (node for node in signature.checks if name in sizes.names(*node.attrs["check"][:2]))
        self.fixed_by = next(x for x in checks if x.attrs["check"].equal).source if self.tie else None
        self.name = next((other for other in sizes.names(canonical) if canonical == sizes.named(other)), name)
        self.size = sizes.named(self.name)
        self._known = known if canonical == self.size else {}
        fed = [dim for item in inputs for dim in (item.shape if isinstance(item, Tensor) else [item])]
        self.is_fed, self.fed_names = sizes.named(name) in fed, sorted(sizes.names(*fed))
        self._shapes: dict[Shape, Shape] = {}

    def canonical(self, dim: Dim, smallest: int = 1) -> Dim:
        """`dim` with equal names merged, given that none is below `smallest`."""
        dim = sizes.substitute(dim, self._known, smallest)
        return sizes.total(
            factor * sizes.product(map(self._cancelled, term)) for term, factor in sizes.terms(dim).items()
        )

    def _cancelled(self, atom: Atom) -> Dim:
        """The -1 of `x.reshape(batch, -1, 4)` is a quotient of two multiples of the batch, which cancels."""
        if atom.kind == "divide":
            top, bottom = (quotient(side, self.size) for side in atom.args)
            if top is not None and bottom is not None:
                return top // bottom
        return Size({(atom,): 1})

    def is_in(self, *dims: Dim, smallest: int = 1) -> bool:
        return self.name in sizes.names(*(self.canonical(dim, smallest) for dim in dims))

    def shape(self, x: Tensor) -> Shape:
        if x.shape not in self._shapes:
            self._shapes[x.shape] = tuple(map(self.canonical, x.shape))
        return self._shapes[x.shape]

    def axes(self, x: Tensor) -> list[int]:
        """The axes of `x` whose length depends on the batch."""
        return [axis for axis, dim in enumerate(self.shape(x)) if self.name in sizes.names(dim)]
