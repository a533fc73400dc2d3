"""An ONNX graph under construction: its names, constants and sizes."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc.graph import sizes
from graphc.graph.dtypes import INT64, Array, DType
from graphc.graph.sizes import Atom, Dim, Shape
from graphc.graph.tensor import Tensor
from graphc.primitives.views import BROADCAST


def value_info(name: str, dtype: DType, shape: Shape) -> onnx.ValueInfoProto:
    dims = [dim if isinstance(dim, int) else str(dim) for dim in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dims)


class Builder:
    """The main graph, or a loop's body. Values go by name. Constants and sizes all live in the main graph."""

    def __init__(self, outer: Builder | None = None, reserved: Iterable[str] = ()) -> None:
        self.main: Builder = outer.main if outer else self
        self.nodes: list[onnx.NodeProto] = []
        self.values: ChainMap[Tensor, str] = outer.values.new_child() if outer else ChainMap()
        self.initializers: list[onnx.TensorProto] = []
        self.sizes: dict[Dim, str] = {}  # each is a vector of one int64
        self._known: dict[Any, str] = {}
        self._taken = set(reserved)
        self._numbers = itertools.count()

    def name(self, wanted: str) -> str:
        """`wanted` if it is free, and otherwise that with a number."""
        name = wanted
        while name in self.main._taken:
            name = f"{wanted}_{next(self.main._numbers)}"
        self.main._taken.add(name)
        return name

    def emit(self, op: str, *inputs: str, label: str | None = None, **attributes: Any) -> str:
        name = self.name(label or op)
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def value(self, node: Tensor) -> str:
        """A broadcast is written only when it is asked for, since elementwise ops do without."""
        if node not in self.values:
            assert node.op is BROADCAST, node
            self.values[node] = self.expand(self.value(node.inputs[0]), node.shape)
        return self.values[node]

    def initializer(self, array: Array, wanted: str) -> str:
        name = self.name(wanted)
        self.main.initializers.append(numpy_helper.from_array(array, name))
        return name

    def constant(self, value: Any, dtype: DType = INT64) -> str:
        """A scalar or a short list."""
        key, known = (repr(value), dtype), self.main._known
        if key not in known:
            with np.errstate(over="ignore"):
                known[key] = self.initializer(np.array(value).astype(dtype), "constant")
        return known[key]

    def cast(self, name: str, dtype: DType) -> str:
        return self.emit("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def reshape(self, name: str, shape: Shape) -> str:
        return self.emit("Reshape", name, self.shape([*map(sizes.clamp, shape)]), allowzero=1)

    def expand(self, name: str, shape: Shape) -> str:
        return self.emit("Expand", name, self.shape([*map(sizes.clamp, shape)]))

    def shape(self, dims: Sequence[Dim]) -> str:
        """The sizes as an int64 vector."""
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(list(dims))
        key, main = tuple(dims), self.main
        if key not in main._known:
            parts = [main._size(dim) for dim in dims]
            main._known[key] = main.emit("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        return main._known[key]

    def scalar(self, dim: Dim) -> str:
        return self.constant(dim) if isinstance(dim, int) else self.main.emit("Squeeze", self.shape([dim]))

    def zero_if(self, ok: str, problem: str) -> str:
        """Zeros, where all of `ok` holds. ONNX has no assertion, but a lookup out of range names its node."""
        return self.emit("Gather", self.constant([0]), self.cast(self.emit("Not", ok), INT64), label=problem)

    def _size(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return self.constant([dim])
        if dim not in self.sizes:
            terms = [self._term(monomial, factor) for monomial, factor in dim.terms.items()]
            self.sizes[dim] = functools.reduce(functools.partial(self.emit, "Add"), terms)
        return self.sizes[dim]

    def _term(self, monomial: sizes.Monomial, factor: int) -> str:
        factors = [*map(self._atom, monomial), *([] if factor == 1 and monomial else [self._size(factor)])]
        return functools.reduce(functools.partial(self.emit, "Mul"), factors)

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "name":
            return self.sizes[sizes.named(atom.text)]
        if atom.kind == "clamp":
            return self.emit("Max", self._size(atom.args[0]), self._size(0))
        top, bottom = map(self._size, atom.args)
        by_zero = self.emit("Equal", bottom, self._size(0))
        bottom = self.emit("Where", by_zero, self._size(1), bottom)
        exact = self.emit("Sub", top, self.emit("Mod", top, bottom))  # Div rounds towards zero, and sizes round down
        return self.emit("Where", by_zero, self._size(0), self.emit("Div", exact, bottom))
