"""A Python function as an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from graphc.errors import GraphcError
from graphc.graph.dtypes import Array
from graphc.graph.primitive import Primitive, like_first, rebuild
from graphc.graph.tensor import Tensor


def _refuse(x: Tensor, g: Tensor, call: str) -> NoReturn:
    raise GraphcError(
        f"a gradient is needed through {call}, which has none: "
        "give it one with gx.custom_grad, or pass its arguments through gx.stop_gradient"
    )


# no_gradient(x, g) stands for the cotangent of x. It is an error only if it is still needed after the passes.
_NO_GRADIENT = Primitive(
    "no_gradient", "other", like_first, gradient=lambda g, node, i: rebuild(node, node.inputs[i], g), expand=_refuse
)

# `function(shape, *arrays)` gives an array of that shape and of `dtype`. The arrays are its own to keep.
# It has no batching rule, so in a loop it is called once in every step.
HOST_CALL = Primitive(
    "host_call",
    "other",
    lambda *_, function, shape, dtype: (shape, dtype),
    lambda *arrays, function, shape, dtype: function(shape, *(array.copy() for array in arrays)),
    lambda g, node, i: _NO_GRADIENT(node.inputs[i], g, call=f"{node.attrs['function']} at {node.source}"),
)


@dataclass(frozen=True)
class _Conditional:
    function: Callable[..., Any]

    def __call__(self, shape: tuple[int, ...], wanted: Array, *arrays: Array) -> Any:
        return self.function(shape, *arrays) if wanted else np.zeros(shape)

    def __str__(self) -> str:
        return str(self.function)


def call_only_if(wanted: Tensor, node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The host call `node` on `inputs`. Unless the scalar `wanted` holds it is not made, and gives zeros."""
    return rebuild(node, wanted, *inputs, function=_Conditional(node.attrs["function"]))
