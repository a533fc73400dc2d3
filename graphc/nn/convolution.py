"""Convolution and pooling, over sequences (time, batch, features) and images (batch, height, width, features).

A convolution joins the input's shifted slices, one for each place in the window, along the features, and makes
one matrix product.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import graphc as gx
from graphc.errors import GraphcError, ShapeError
from graphc.graph.tensor import Tensor
from graphc.nn import init
from graphc.nn.layer import Layer
from graphc.ops import operands
from graphc.primitives.views import narrow
from graphc.settings import require_count

Sizes = int | Sequence[int]  # one for all axes of the window, or one for each

_LAYOUTS = {1: ((0,), "(time, batch, features)"), 2: ((1, 2), "(batch, height, width, features)")}


def _each(name: str, sizes: Any, rank: int, least: int = 1) -> list[int]:
    found = list(sizes) if isinstance(sizes, tuple | list) else [sizes] * rank
    if len(found) != rank:
        raise GraphcError(f"`{name}` must be one integer or {rank}, but got {sizes!r}")
    for size in found:
        require_count(least, **{name: size})
    return found


def _margins(padding: Sizes | str, extents: list[int]) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(width, width) for width in _each("padding", padding, len(extents), least=0)]
    styles = {
        "valid": [(0, 0) for _ in extents],
        "same": [((extent - 1) // 2, extent // 2) for extent in extents],
        "causal": [(extent - 1, 0) for extent in extents],
    }
    if padding not in styles:
        raise GraphcError(f"`padding` must be a width, 'valid', 'same' or 'causal', but got {padding!r}")
    return styles[padding]


def _padded(x: Tensor, extents: list[int], padding: Sizes | str, filler: float) -> Tensor:
    """`x` with its margins, in which a window that spans `extents` must fit."""
    axes, layout = _LAYOUTS[len(extents)]
    if x.ndim != len(axes) + 2:
        raise ShapeError(f"expected the shape {layout}, but got {x.shape}")
    margins = dict(zip(axes, _margins(padding, extents)))
    problem = f"a window that spans {tuple(extents)} does not fit the shape {x.shape}, read as {layout}"
    x = gx.pad(x, [margins.get(axis, (0, 0)) for axis in range(x.ndim)], filler)
    for axis, extent in zip(axes, extents):
        x = operands.require(x, x.shape[axis], extent, problem, equal=False)
    return x


def _shifted(
    x: Tensor, window: list[int], stride: Sizes, padding: Sizes | str, dilation: Sizes = 1, filler: float = 0
) -> list[Tensor]:
    """For each place in the window, in row-major order, what it sees at every output position."""
    axes = _LAYOUTS[len(window)][0]
    strides, gaps = _each("stride", stride, len(axes)), _each("dilation", dilation, len(axes))
    extents = [gap * (size - 1) + 1 for size, gap in zip(window, gaps)]
    x = _padded(x, extents, padding, filler)
    parts = [x]
    for axis, size, step, gap, extent in zip(axes, window, strides, gaps, extents):
        count = (x.shape[axis] - extent) // step + 1
        parts = [narrow(part, axis, i * gap, count, step) for part, i in itertools.product(parts, range(size))]
    return parts


def _convolved(rank: int, x: Any, weight: Any, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> Tensor:
    x, weight = operands.promote(operands.floating(x), weight)
    problem = (
        f"conv{rank}d needs inputs {_LAYOUTS[rank][1]} and weights (*window, features, outputs), "
        f"but got {x.shape} and {weight.shape}"
    )
    if weight.ndim != rank + 2:
        raise ShapeError(problem)
    x = operands.conform(x, (*x.shape[:-1], weight.shape[-2]), problem)
    patches = gx.concat(_shifted(x, [int(size) for size in weight.shape[:rank]], stride, padding, dilation), axis=-1)
    return gx.matmul(patches, weight.reshape(-1, weight.shape[-1]))


def conv1d(x: Any, weight: Any, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1) -> Tensor:
    """Correlate (time, batch, inputs) with (window, inputs, outputs)."""
    return _convolved(1, x, weight, stride, padding, dilation)


def conv2d(x: Any, weight: Any, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1) -> Tensor:
    """Correlate (batch, height, width, inputs) with (window height, window width, inputs, outputs)."""
    return _convolved(2, x, weight, stride, padding, dilation)


class _Convolution(Layer):
    rank: ClassVar[int]

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        bias: bool = True,
    ) -> None:
        require_count(inputs=inputs, outputs=outputs)
        window = _each("kernel_size", kernel_size, self.rank)
        bound = (inputs * math.prod(window)) ** -0.5
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.weight = gx.param(init.uniform((*window, inputs, outputs), bound), "kernel")
        self.bias = gx.param(init.uniform(outputs, bound), "bias") if bias else None

    def __call__(self, x: Any) -> Tensor:
        y = _convolved(self.rank, x, self.weight, self.stride, self.padding, self.dilation)
        return y if self.bias is None else y + self.bias


class Conv1d(_Convolution):
    """Convolution along the time of (time, batch, features). With `padding="causal"` no step sees a later one."""

    rank = 1


class Conv2d(_Convolution):
    """Convolution over (batch, height, width, features)."""

    rank = 2


def _windows(
    rank: int, x: Any, size: Sizes, stride: Sizes | None, padding: Sizes | str, filler: float
) -> tuple[Tensor, list[int]]:
    """`x` with new axes that run through each window, and which those are."""
    window = _each("size", size, rank)
    if any(before >= extent for (before, _), extent in zip(_margins(padding, window), window)):
        raise GraphcError(f"with a padding of {padding}, some windows of size {size} would hold nothing else")
    x = operands.floating(x)
    if stride is not None and _each("stride", stride, rank) != window:
        return gx.stack(_shifted(x, window, stride, padding, filler=filler)), [0]
    blocks = _padded(x, window, padding, filler)  # windows that tile the input are a view of it
    axes = [axis + i for i, axis in enumerate(_LAYOUTS[rank][0])]  # each split moves the later axes along
    for axis, extent in zip(axes, window):
        count = blocks.shape[axis] // extent
        shape = (*blocks.shape[:axis], count, extent, *blocks.shape[axis + 1 :])
        blocks = narrow(blocks, axis, 0, count * extent).reshape(shape)
    return blocks, [axis + 1 for axis in axes]


def max_pool1d(x: Any, size: Sizes, stride: Sizes | None = None, padding: Sizes | str = 0) -> Tensor:
    """The largest value in each window along time. Windows do not overlap unless `stride` says so."""
    return gx.max(*_windows(1, x, size, stride, padding, -math.inf))


def max_pool2d(x: Any, size: Sizes, stride: Sizes | None = None, padding: Sizes | str = 0) -> Tensor:
    return gx.max(*_windows(2, x, size, stride, padding, -math.inf))


def avg_pool1d(x: Any, size: Sizes, stride: Sizes | None = None, padding: Sizes | str = 0) -> Tensor:
    """The mean of each window along time. Padding counts as zeros."""
    return gx.mean(*_windows(1, x, size, stride, padding, 0))


def avg_pool2d(x: Any, size: Sizes, stride: Sizes | None = None, padding: Sizes | str = 0) -> Tensor:
    return gx.mean(*_windows(2, x, size, stride, padding, 0))
