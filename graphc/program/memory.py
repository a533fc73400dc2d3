"""Buffers, and the strided views through which kernels read and write them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from graphc.graph import sizes
from graphc.graph.dtypes import INT64, DType
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor

Role = Literal["input", "output", "variable", "constant", "temporary", "local", "window"]


@dataclass(eq=False)
class Buffer:
    """`size` elements. A bool takes one byte.

    Inputs, variables and constants have their `tensor`. Outputs and temporaries live in the arena.
    A local is private to one row of one kernel. A window is the part of `parent`, from `start`, that
    belongs to the current step of a loop.
    """

    role: Role
    dtype: DType
    size: Dim
    tensor: Tensor | None = None
    parent: Buffer | None = None
    start: Dim = 0

    @property
    def root(self) -> Buffer:
        return self.parent or self


NO_MEMORY = Buffer("constant", INT64, 0)  # for a view of which only the geometry matters


def contiguous_strides(shape: Shape) -> Shape:
    strides: list[Dim] = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1]) if shape else ()


class View(NamedTuple):
    """Element `i` is `buffer[offset + sum(i * strides)]`. Strides count elements; an axis of size 1 has 0.

    The offset may name the counters of the loops around it, linearly.
    """

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @staticmethod
    def whole(buffer: Buffer, shape: Shape, offset: Dim = 0) -> View:
        return View(buffer, shape, (), offset).laid_out(shape, contiguous_strides(shape))

    def laid_out(self, shape: Shape, strides: Sequence[Dim], shift: Dim = 0) -> View:
        tidy = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        return View(self.buffer, shape, tidy, self.offset + shift)

    def resolved(self) -> View:
        """The same elements, addressed from the start of real storage and not of a window."""
        return self._replace(buffer=self.buffer.root, offset=self.offset + self.buffer.start)

    def permuted(self, axes: Sequence[int]) -> View:
        return self.laid_out(tuple(self.shape[i] for i in axes), [self.strides[i] for i in axes])

    def broadcast(self, shape: Shape) -> View:
        return self.laid_out(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def sliced(self, axis: int, start: Dim, step: int, size: Dim) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        return self.laid_out(tuple(shape), strides, start * self.strides[axis])

    def in_pieces(self, axis: int, start: Dim, length: Dim, count: Dim) -> View:
        """`count` consecutive slices of `length` along `axis`, from `start` on, stacked on a new first axis."""
        piece = self.sliced(axis, start, 1, length)
        return piece.laid_out((count, *piece.shape), (self.strides[axis] * length, *piece.strides))

    def at(self, position: Dim) -> View:
        return self.laid_out(self.shape[1:], self.strides[1:], position * self.strides[0])

    def runs(self) -> list[tuple[Dim, Dim]]:
        """The (size, stride) of each stretch of axes that acts as one, innermost first."""
        runs: list[tuple[Dim, Dim]] = []
        for size, stride in zip(self.shape[::-1], self.strides[::-1]):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size != 1:
                runs.append((size, stride))
        return runs

    def reshaped(self, shape: Shape) -> View | None:
        """None if it would take a copy."""
        runs = self.runs() or [(1, 0)]
        strides: list[Dim] = []
        covered: Dim = 1
        for size in shape[::-1]:
            if covered == runs[0][0] and len(runs) > 1:
                runs, covered = runs[1:], 1
            strides.append(runs[0][1] * covered)
            covered = covered * size
        return self.laid_out(shape, strides[::-1]) if len(runs) == 1 else None


def row_pitch(view: View, lead: int, rows: Dim) -> Dim | None:
    """Cut the first `lead` axes, flattened, into `rows` equal parts; this gives the distance between them.

    It is None unless part `r` touches only addresses with `address // pitch % rows == r`. So where all
    accesses to a buffer have the same pitch, no row touches what another does.
    """
    return _row_pitch(view._replace(buffer=NO_MEMORY), lead, rows)


@functools.lru_cache(maxsize=4096)  # a model repeats a few layouts, and symbolic arithmetic is slow
def _row_pitch(view: View, lead: int, rows: Dim) -> Dim | None:
    each, rest = sizes.split_multiples(sizes.product(view.shape[:lead]), rows)
    split = view.reshaped((rows, each, *view.shape[lead:])) if rest == 0 else None
    if split is None and rest == 0 and view.shape[:1] == (rows,):
        split = view
    if split is None or not sizes.is_nonnegative(split.strides[0] - 1, smallest=1):
        return None
    pitch = split.strides[0]
    spans = [sizes.split_multiples(split.offset, pitch * rows)[1]]
    for size, stride in zip(split.shape[1:], split.strides[1:]):
        if sizes.split_multiples(stride, pitch * rows)[1] != 0:
            spans.append((size - 1) * stride)
    backwards = any(not sizes.is_nonnegative(stride) for stride in split.strides) or not sizes.is_nonnegative(spans[0])
    return None if backwards or not sizes.is_nonnegative(pitch - 1 - sizes.total(spans)) else pitch
