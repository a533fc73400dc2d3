"""Layers that apply others in turn."""

from collections.abc import Callable, Sequence
from typing import Any

from graphc import ops
from graphc.errors import GraphcError
from graphc.graph import tree
from graphc.graph.layers.layer import Layer
from graphc.graph.sizes import Shape
from graphc.graph.tensor import Tensor
from graphc.nn import padding
from graphc.nn.basic import call, name_of, takes
from graphc.ops import operands


class Sequential(Layer):
    """Layers and functions, applied in turn. `training`, `lengths` and other options go to those that take them.

    With `lengths`, `x` is (time, batch, ...). Its padding is zeroed before and after each layer, and the lengths
    follow each convolution and pooling.
    """

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for layer in layers:
            if not callable(layer):
                raise GraphcError(f"expected layers or functions as separate arguments, but got {layer!r:.60}")
        self.layers = list(layers)

    def __call__(self, x: Any, *, training: bool | None = None, lengths: Any = None, **options: Any) -> Any:
        self._require_taken(options)
        return _applied(self.layers, x, lengths, {"training": training, **options})

    def _parts(self) -> list[Callable[..., Any]]:
        return self.layers

    def _takes_option(self, name: str) -> bool:
        """Whether a layer inside takes the option. `takes` asks this, since our own signature accepts any."""
        return any(takes(layer, name) for layer in self._parts())

    def _require_taken(self, options: dict[str, Any]) -> None:
        for name, value in options.items():
            if value is not None and not self._takes_option(name):
                raise GraphcError(f"no layer of this {type(self).__name__} takes `{name}`")


class Residual(Sequential):
    """x + layers(x), or shortcut(x) + layers(x) where the layers change the shape."""

    def __init__(self, *layers: Callable[..., Any], shortcut: Callable[..., Any] | None = None) -> None:
        super().__init__(*layers)
        self.shortcut = shortcut

    def __call__(self, x: Any, *, training: bool | None = None, lengths: Any = None, **options: Any) -> Tensor:
        self._require_taken(options)
        branches = [] if self.shortcut is None else [self.shortcut], self.layers
        terms = [ops.asarray(_applied(layers, x, lengths, {"training": training, **options})) for layers in branches]
        return ops.add(*operands.same_shape(terms, "a residual block (see `shortcut=`)"))

    def _parts(self) -> list[Callable[..., Any]]:
        return self.layers if self.shortcut is None else [self.shortcut, *self.layers]


def _applied(layers: Sequence[Callable[..., Any]], x: Any, lengths: Any, options: dict[str, Any]) -> Any:
    shape: Shape = ()
    if lengths is not None:
        x = tree.map_leaves(ops.asarray, x) if isinstance(x, tuple | dict) else ops.asarray(x)
        lengths, shape = operands.as_indices(lengths, "lengths"), tree.leaves(x)[0].shape[:2]
        x = _without_padding(x, lengths, shape)
    for layer in layers:
        if lengths is None:
            x = call(layer, x, **options)
        else:
            x, lengths, shape = _padded_call(layer, x, lengths, shape, options)
    return x


def _padded_call(
    layer: Callable[..., Any], x: Any, lengths: Tensor, shape: Shape, options: dict[str, Any]
) -> tuple[Any, Tensor | None, Shape]:
    """The layer's output, its lengths and its (time, batch). The lengths are None once the layer has pooled time."""
    outer = padding.padded_batch.get()
    resizes = [] if outer is None else outer.resizes
    start = len(resizes)
    with padding.setting(padding.padded_batch, padding.PaddedBatch(shape, resizes)):
        y = call(layer, x, lengths=lengths, **options)
    for resize in resizes[start:]:
        if resize.before == shape[0]:  # of parallel branches, only the first counts
            lengths, shape = resize.lengths(lengths), (resize.after, shape[1])
    outputs = [leaf for leaf in tree.leaves(y) if isinstance(leaf, Tensor)]
    if takes(layer, "lengths") and all(leaf.ndim < 3 for leaf in outputs):
        return y, None, ()
    if not any(leaf.shape[:2] == shape for leaf in outputs):
        raise GraphcError(
            f"{name_of(layer)} turns a padded (time, batch) of {shape} into {[each.shape for each in outputs]}, "
            "whose padding is unknown: to pool over time, it needs to take `lengths` and give (batch, features)"
        )
    return _without_padding(y, lengths, shape), lengths, shape


def _without_padding(values: Any, lengths: Tensor, shape: Shape) -> Any:
    def cleaned(x: Any) -> Any:
        is_sequence = isinstance(x, Tensor) and x.shape[:2] == shape
        return padding.zeroed(padding.valid_steps(x, lengths, "Sequential"), x) if is_sequence else x

    return tree.map_leaves(cleaned, values)
