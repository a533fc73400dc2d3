"""A Python or Numba function as an op."""

import dataclasses
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from graphc.errors import GraphcError, ShapeError
from graphc.graph import context, dtypes, locks, tree
from graphc.graph.context import Source
from graphc.graph.dtypes import INT64, Array, DType
from graphc.graph.primitive import Lowering, Native, NoExport, Primitive, like_first, rebuild
from graphc.graph.sizes import Dim, Shape
from graphc.graph.tensor import Tensor
from graphc.primitives.tuples import result_types, results


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HostFunction:
    """`function` as a backend calls it: on a flat list of arrays, with its results checked.

    `arguments` and `results` are trees with a dtype for each array. Ahead of the arguments come `conditions`
    booleans. Unless they all hold, the function is not called, and its results are zeros.
    """

    function: Callable[..., Any]
    name: str
    arguments: tuple[Any, ...]
    results: Any
    source: Source
    conditions: int = 0

    def __repr__(self) -> str:
        return self.name

    @property
    def is_jitted(self) -> bool:
        """Whether the function is from `numba.njit`. It cannot be unless Numba has been imported."""
        extending = sys.modules.get("numba.core.extending")
        return extending is not None and extending.is_jitted(self.function)

    def __call__(self, shapes: Sequence[tuple[int, ...]], *arrays: Array) -> list[Array]:
        """An array of each of the `shapes`, which the caller casts. The function may keep or change `arrays`."""
        if not all(arrays[: self.conditions]):
            return [np.zeros(shape, bool) for shape in shapes]
        try:
            returned = locks.paused(self.function, *tree.refill(self.arguments, arrays[self.conditions :]))
        except Exception as error:
            self.annotate(error)
            raise
        return self.checked(returned, shapes)

    def annotate(self, error: BaseException) -> None:
        """Add the user's line to an exception that the function has raised."""
        error.add_note(f"in {self} (at {self.source}); no variable has changed")

    def checked(self, returned: Any, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        """What the function has returned, as a flat list. It must have the right structure, shapes and kinds."""
        try:
            values = tree.leaves_like(self.results, returned)
        except GraphcError as error:
            raise GraphcError(f"{self} must return results like `like`: {error} (at {self.source})") from None
        arrays = []
        for i, (value, dtype, shape) in enumerate(zip(values, tree.leaves(self.results), shapes)):
            what = f"{f'result {i}' if len(values) > 1 else 'the result'} of {self} (at {self.source})"
            array = dtypes.as_numbers(value, what)
            if array.shape != shape:
                raise ShapeError(f"{what} must have the shape {shape}, but has {array.shape}")
            dtypes.convert(array, dtype, what)  # only to check: check_grad needs the digits that it drops
            arrays.append(array)
        return arrays


def _refuse(x: Tensor, g: Tensor, call: str) -> NoReturn:
    raise GraphcError(
        f"a gradient is needed through {call}, which has none: "
        "give it one with gx.custom_grad, or pass its arguments through gx.stop_gradient"
    )


_NO_GRADIENT = Primitive(
    "no_gradient",
    "other",
    like_first,
    gradient=lambda g, node, i: rebuild(node, node.inputs[i], g),
    expand=_refuse,
    doc="no_gradient(x, g) stands for the cotangent of x. It is an error only if it is needed after the passes.",
)


def _missing_gradient(cotangents: Sequence[Tensor | None], node: Tensor, i: int) -> Tensor:
    g = next(each for each in cotangents if each is not None)
    return _NO_GRADIENT(node.inputs[i], g, call=f"{node.attrs['function']} at {node.source}")


HOST_CALL = Primitive(
    "host_call",
    "tuple",
    lambda *_, function, shapes, dtypes: list(zip(shapes, dtypes)),
    lambda *arrays, function, shapes, dtypes: function(shapes, *(array.copy() for array in arrays)),
    _missing_gradient,
    doc="host_call(*inputs, function=, shapes=, dtypes=) calls a HostFunction. It is not batched: each step calls it.",
    lowering=Lowering.STRUCTURAL,
    export=NoExport("a model cannot call Python"),
)


def call(function: Callable[..., Any], name: str, arguments: tuple[Any, ...], like: Any) -> Any:
    """The results of `function(*arguments)`, as a tree like `like`. Both trees have tensors as leaves."""
    shapes: tuple[Shape, ...] = tuple(x.shape for x in tree.leaves(like))
    types: tuple[DType, ...] = tuple(x.dtype for x in tree.leaves(like))
    argument_types = tree.map_leaves(lambda x: x.dtype, arguments)
    host = HostFunction(function, name, argument_types, tree.refill(like, types), context.user_line())
    return tree.refill(like, results(HOST_CALL(*tree.leaves(arguments), function=host, shapes=shapes, dtypes=types)))


def as_call(node: Tensor) -> tuple[HostFunction, list[Dim]]:
    """What computes a host call, or a primitive with a `Native` lowering; and the integers that follow its inputs."""
    native = node.op.lowering
    if not isinstance(native, Native):
        return node.attrs["function"], []
    arguments = (*(x.dtype for x in node.inputs), *(INT64 for _ in native.attributes))
    returned = tuple(dtype for _, dtype in result_types(node)) if node.op.kind == "tuple" else node.dtype
    function = HostFunction(pkgutil.resolve_name(native.function), node.op.name, arguments, returned, node.source)
    return function, [node.attrs[name] for name in native.attributes]


def call_only_if(wanted: Tensor, node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The host call `node` on `inputs`. Unless the scalar `wanted` holds it is not made, and gives zeros."""
    function = node.attrs["function"]
    return rebuild(node, wanted, *inputs, function=dataclasses.replace(function, conditions=function.conditions + 1))
