"""Convolution and pooling, over sequences (time, batch, features) and images (batch, height, width, features).

A convolution joins the input's shifted slices, one for each place in the window, along the features, and makes
one matrix product.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from graphc import ops
from graphc.errors import GraphcError, ShapeError
from graphc.graph.layers.layer import Layer
from graphc.graph.tensor import Tensor
from graphc.nn import init
from graphc.nn.padding import Resize, chosen, padded_batch, valid_steps, zeroed
from graphc.ops import operands
from graphc.primitives.views import narrow
from graphc.validation import require_count

Sizes = int | Sequence[int]  # one for all axes of the window, or one for each
Padding = int | Sequence[Sizes] | str  # the same, or a (before, after) pair in place of a width; or a style

_LAYOUTS = {1: ((0,), "(time, batch, features)"), 2: ((1, 2), "(batch, height, width, features)")}


def _each(name: str, sizes: Any, rank: int, least: int = 1) -> list[int]:
    found = list(sizes) if isinstance(sizes, tuple | list) else [sizes] * rank
    if len(found) != rank:
        raise GraphcError(f"`{name}` must be one integer or {rank}, but got {sizes!r}")
    for size in found:
        require_count(least, **{name: size})
    return found


def _extents(window: list[int], dilation: Sizes) -> list[int]:
    return [gap * (size - 1) + 1 for size, gap in zip(window, _each("dilation", dilation, len(window)))]


def _margins(padding: Padding, extents: list[int], stride: Sizes) -> list[tuple[int, int]]:
    """The widths before and after each axis."""
    if not isinstance(padding, str):
        return _explicit_margins(padding, len(extents))
    styles = {
        "valid": [(0, 0) for _ in extents],
        "same": [((extent - 1) // 2, extent // 2) for extent in extents],
        "causal": [(extent - 1, 0) for extent in extents],
    }
    if padding not in styles:
        raise GraphcError(f"`padding` must be a width, 'valid', 'same' or 'causal', but got {padding!r}")
    if padding == "same" and max(_each("stride", stride, len(extents))) > 1:
        raise GraphcError(
            f"padding='same' is ambiguous with a stride of {stride}, as libraries place its margins differently: "
            f"give a (before, after) pair for each axis, such as padding={styles['same']}"
        )
    return styles[padding]


def _explicit_margins(padding: Any, rank: int) -> list[tuple[int, int]]:
    """An entry for each axis, which is a width or a pair. With one axis, two widths can only be its pair."""
    entries = list(padding) if isinstance(padding, tuple | list) else [padding] * rank
    if rank == 1 and len(entries) == 2:
        entries = [entries]
    if len(entries) != rank:
        raise GraphcError(f"`padding` needs a width or a (before, after) pair for {rank} axes, but got {padding!r}")
    return [(before, after) for before, after in (_each("padding", entry, 2, least=0) for entry in entries)]


def output_lengths(lengths: Any, size: Sizes, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1) -> Tensor:
    """Each sequence's length after a convolution or pooling along time. It is 0 if no window fits."""
    ends, extents = operands.as_indices(lengths, "lengths"), _extents(_each("size", size, 1), dilation)
    room = ends + sum(_margins(padding, extents, stride)[0]) - extents[0]
    return ops.where((ends > 0) & (room >= 0), room // _each("stride", stride, 1)[0] + 1, 0)


def _along_time(
    slide: Callable[[Tensor], Tensor], x: Any, lengths: Any, filler: float, what: str, *window: Any
) -> Tensor:
    """`slide(x)`, such that each padded sequence gives what it would alone, then zeros. `window` is its geometry."""
    valid = valid_steps(ops.asarray(x), lengths, what)
    if valid is None:
        return slide(x)
    y = slide(chosen(valid, x, filler))
    resize = Resize(valid.shape[0], y.shape[0], lambda old: output_lengths(old, *window))
    if (batch := padded_batch.get()) is not None:
        batch.resizes.append(resize)
    return zeroed(valid_steps(y, resize.lengths(lengths), what), y)


def _padded(x: Tensor, extents: list[int], stride: Sizes, padding: Padding, filler: float) -> Tensor:
    """`x` with its margins, in which a window that spans `extents` must fit."""
    axes, layout = _LAYOUTS[len(extents)]
    if x.ndim != len(axes) + 2:
        raise ShapeError(f"expected the shape {layout}, but got {x.shape}")
    margins = dict(zip(axes, _margins(padding, extents, stride)))
    problem = f"a window that spans {tuple(extents)} does not fit the shape {x.shape}, read as {layout}"
    x = ops.pad(x, [margins.get(axis, (0, 0)) for axis in range(x.ndim)], filler)
    for axis, extent in zip(axes, extents):
        x = operands.require(x, x.shape[axis], extent, problem, equal=False)
    return x


def _shifted(
    x: Tensor, window: list[int], stride: Sizes, padding: Padding, dilation: Sizes = 1, filler: float = 0
) -> list[Tensor]:
    """For each place in the window, in row-major order, what it sees at every output position."""
    axes = _LAYOUTS[len(window)][0]
    strides, gaps = _each("stride", stride, len(axes)), _each("dilation", dilation, len(axes))
    extents = _extents(window, dilation)
    x = _padded(x, extents, stride, padding, filler)
    parts = [x]
    for axis, size, step, gap, extent in zip(axes, window, strides, gaps, extents):
        count = (x.shape[axis] - extent) // step + 1
        parts = [narrow(part, axis, i * gap, count, step) for part, i in itertools.product(parts, range(size))]
    return parts


def _convolved(
    rank: int, x: Any, weight: Any, bias: Tensor | None, stride: Sizes, padding: Padding, dilation: Sizes, lengths: Any
) -> Tensor:
    x, weight = operands.promote(operands.floating(x), weight)
    problem = (
        f"conv{rank}d needs inputs {_LAYOUTS[rank][1]} and weights (*window, features, outputs), "
        f"but got {x.shape} and {weight.shape}"
    )
    if weight.ndim != rank + 2:
        raise ShapeError(problem)
    x = operands.conform(x, (*x.shape[:-1], weight.shape[-2]), problem)
    window = [int(size) for size in weight.shape[:rank]]

    def slide(x: Tensor) -> Tensor:
        patches = ops.concat(_shifted(x, window, stride, padding, dilation), axis=-1)
        y = ops.matmul(patches, weight.reshape(-1, weight.shape[-1]))
        return y if bias is None else y + bias

    return slide(x) if rank > 1 else _along_time(slide, x, lengths, 0, "conv1d", window, stride, padding, dilation)


def conv1d(
    x: Any, weight: Any, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1, *, lengths: Any = None
) -> Tensor:
    """Correlate (time, batch, inputs) with (window, inputs, outputs). Steps past `lengths` are padding."""
    return _convolved(1, x, weight, None, stride, padding, dilation, lengths)


def conv2d(x: Any, weight: Any, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1) -> Tensor:
    """Correlate (batch, height, width, inputs) with (window height, window width, inputs, outputs)."""
    return _convolved(2, x, weight, None, stride, padding, dilation, None)


class _Convolution(Layer):
    rank: ClassVar[int]

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        bias: bool = True,
    ) -> None:
        require_count(inputs=inputs, outputs=outputs)
        window = _each("kernel_size", kernel_size, self.rank)
        _margins(padding, _extents(window, dilation), stride)  # a mistake is raised where it is made
        bound = (inputs * math.prod(window)) ** -0.5
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.weight = ops.param(init.uniform((*window, inputs, outputs), bound), "kernel")
        self.bias = ops.param(init.uniform(outputs, bound), "bias") if bias else None


class Conv1d(_Convolution):
    """Convolution along the time of (time, batch, features). With `padding="causal"` no step sees a later one."""

    rank = 1

    def __call__(self, x: Any, *, lengths: Any = None) -> Tensor:
        return _convolved(1, x, self.weight, self.bias, self.stride, self.padding, self.dilation, lengths)


class Conv2d(_Convolution):
    """Convolution over (batch, height, width, features)."""

    rank = 2

    def __call__(self, x: Any) -> Tensor:
        return _convolved(2, x, self.weight, self.bias, self.stride, self.padding, self.dilation, None)


def _windows(x: Tensor, window: list[int], stride: Sizes, padding: Padding, filler: float) -> tuple[Tensor, list[int]]:
    """`x` with new axes that run through each window, and which those are."""
    rank = len(window)
    if any(max(margin) >= extent for margin, extent in zip(_margins(padding, window, stride), window)):
        raise GraphcError(f"with a padding of {padding}, some windows of size {window} would hold nothing else")
    if _each("stride", stride, rank) != window:
        return ops.stack(_shifted(x, window, stride, padding, filler=filler)), [0]
    blocks = _padded(x, window, stride, padding, filler)  # windows that tile the input are a view of it
    axes = [axis + i for i, axis in enumerate(_LAYOUTS[rank][0])]  # each split moves the later axes along
    for axis, extent in zip(axes, window):
        count = blocks.shape[axis] // extent
        shape = (*blocks.shape[:axis], count, extent, *blocks.shape[axis + 1 :])
        blocks = narrow(blocks, axis, 0, count * extent).reshape(shape)
    return blocks, [axis + 1 for axis in axes]


def _pooled(
    reduce: Callable[..., Tensor], rank: int, x: Any, size: Sizes, stride: Sizes | None, padding: Padding, lengths: Any
) -> Tensor:
    x, window, filler = operands.floating(x), _each("size", size, rank), -math.inf if reduce is ops.max else 0
    steps = window if stride is None else stride

    def slide(x: Tensor) -> Tensor:
        return reduce(*_windows(x, window, steps, padding, filler))

    return slide(x) if rank > 1 else _along_time(slide, x, lengths, filler, "pooling", window, steps, padding)


def _averaged(
    rank: int, x: Any, size: Sizes, stride: Sizes | None, padding: Padding, count_include_pad: bool, lengths: Any
) -> Tensor:
    mean = _pooled(ops.mean, rank, x, size, stride, padding, lengths)
    if count_include_pad:
        return mean
    filled = _pooled(ops.mean, rank, ops.ones_like(x, mean.dtype)[..., :1], size, stride, padding, lengths)
    return mean / ops.where(filled == 0, 1, filled)


def max_pool1d(
    x: Any, size: Sizes, stride: Sizes | None = None, padding: Padding = 0, *, lengths: Any = None
) -> Tensor:
    """The largest value in each window along time. Windows do not overlap unless `stride` says so."""
    return _pooled(ops.max, 1, x, size, stride, padding, lengths)


def max_pool2d(x: Any, size: Sizes, stride: Sizes | None = None, padding: Padding = 0) -> Tensor:
    """`max_pool1d` over height and width."""
    return _pooled(ops.max, 2, x, size, stride, padding, None)


def avg_pool1d(
    x: Any,
    size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    count_include_pad: bool = True,
    lengths: Any = None,
) -> Tensor:
    """The mean of each window along time. As in PyTorch, the margins count as zeros unless told otherwise."""
    return _averaged(1, x, size, stride, padding, count_include_pad, lengths)


def avg_pool2d(
    x: Any, size: Sizes, stride: Sizes | None = None, padding: Padding = 0, *, count_include_pad: bool = True
) -> Tensor:
    """`avg_pool1d` over height and width."""
    return _averaged(2, x, size, stride, padding, count_include_pad, None)
