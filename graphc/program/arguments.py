"""Kernel arguments: the 64-bit addresses and sizes that generated code is given, so that it serves all sizes."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.primitives.elementwise import Failure
from graphc.program.memory import Buffer, View


class Address(NamedTuple):
    """The address of element `offset` of a buffer that is not a window."""

    buffer: Buffer
    offset: Dim = 0

    @staticmethod
    def of(view: View) -> Address:
        """Where `view` starts."""
        return Address(view.buffer.root, view.offset + view.buffer.start)


# A Failure stands for whatever the backend uses to report that check: the address of a record, or a number.
Argument: TypeAlias = Dim | Address | Failure


def base_address(view: View, counters: Iterable[str]) -> tuple[Address, Dim]:
    """The argument through which a kernel reaches `view`, and the offset in elements that its code adds.

    The code adds the literal part, so that slices of one buffer share an argument, and the part that follows
    `counters`, those of the loops that the kernel runs itself.
    """
    buffer, offset = Address.of(view)
    base = split_by_counters(offset, counters)[0] - sizes.terms(view.offset).get((), 0)
    return Address(buffer, base), offset - base


def split_by_counters(dim: Dim, counters: Iterable[str]) -> tuple[Dim, tuple[tuple[str, Dim], ...]]:
    """`dim` as `fixed + sum(counter * factor)`: the fixed part, and each of `counters` in it with its factor."""
    named = () if isinstance(dim, int) else tuple(sorted(sizes.names(dim).intersection(counters)))
    return _split(dim, named) if named else (dim, ())


@functools.lru_cache(maxsize=65536)  # every plan asks again
def _split(dim: Dim, counters: tuple[str, ...]) -> tuple[Dim, tuple[tuple[str, Dim], ...]]:
    factors = tuple((name, sizes.split_multiples(dim, sizes.named(name))[0]) for name in counters)
    return sizes.substitute(dim, dict.fromkeys(counters, 0)), factors
