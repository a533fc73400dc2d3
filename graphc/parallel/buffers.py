"""Many arrays as a few flat buffers, so that an exchange is a few messages."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np

from graphc.graph.dtypes import Array, DType
from graphc.graph.locks import Access
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable, assign_together


class Flat:
    """One buffer for each dtype, and in `views` a part of one for each tensor. `dtype` overrides their own."""

    def __init__(
        self, tensors: Sequence[Tensor], dtype: DType | None = None, zeros: Callable[..., Array] = np.zeros
    ) -> None:
        shapes = [cast("tuple[int, ...]", x.shape) for x in tensors]
        dtypes = [x.dtype if dtype is None else dtype for x in tensors]
        lengths, starts = dict.fromkeys(dtypes, 0), []
        for shape, each in zip(shapes, dtypes):
            starts.append(lengths[each])
            lengths[each] += math.prod(shape)
        buffers = {each: zeros(length, each) for each, length in lengths.items()}
        self.buffers = [buffer for buffer in buffers.values() if buffer.size]
        self.views = [
            buffers[each][start : start + math.prod(shape)].reshape(shape)
            for shape, each, start in zip(shapes, dtypes, starts)
        ]

    def fill(self, arrays: Iterable[Array], share: float) -> None:
        """Hold `share` times each array. A share of 0 hides even NaN, such as the mean over an empty shard."""
        self.fill_each(arrays, itertools.repeat(share))

    def fill_each(self, arrays: Iterable[Array], shares: Iterable[float]) -> None:
        """As `fill`, with a share for each array."""
        for view, array, share in zip(self.views, arrays, shares):
            if not share:
                view[...] = 0
            elif math.isfinite(share):
                np.multiply(array, share, out=view, dtype=view.dtype)
            else:  # one over a count of 0, which must not reach a gradient that a mask has kept at 0
                view[...] = np.where(array == 0, 0, array * share)


class Snapshot(Flat):
    """The values of some variables."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        super().__init__(variables)
        self.variables = variables

    def take(self) -> None:
        def copy() -> None:
            for view, each in zip(self.views, self.variables):
                view[...] = each.current()

        Access(reads=self.variables).run(copy)

    def restore(self) -> None:
        assign_together(dict(zip(self.variables, self.views)))
