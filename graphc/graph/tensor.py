"""The node of a graph, and Python's operators on it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from graphc import ops  # the operators call the public ops, which are built on this class
from graphc.errors import GraphcError, ShapeError
from graphc.graph import sizes
from graphc.graph.context import Source
from graphc.graph.dtypes import Array, DType
from graphc.graph.sizes import Dim, Shape

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from graphc.graph.primitive import Primitive
    from graphc.ops.indexing import Updater

next_serial = itertools.count().__next__


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = getattr(ops, name)(self, *args, **kwargs)
        return result

    method.__doc__ = f"The same as `gx.{name}`."
    return method


def _operator(name: str) -> tuple[Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor]]:
    return _method(name), lambda self, other: getattr(ops, name)(other, self)


class Tensor:
    """An immutable symbolic value: a primitive applied to other tensors.

    `free` holds the loop arguments that it depends on. It is empty outside every scan.
    `serial` rises in the order in which tensors are made.
    """

    __slots__ = ("attrs", "dtype", "free", "inputs", "op", "serial", "shape", "source")
    __array_ufunc__ = None  # makes NumPy's operators defer to ours
    evaluator: ClassVar[Callable[[list[Tensor], dict[Any, Any]], list[Array]]]  # the runtime sets it

    def __init__(
        self,
        op: Primitive,
        inputs: tuple[Tensor, ...],
        attrs: dict[str, Any],
        shape: Shape,
        dtype: DType,
        free: frozenset[Tensor],
        source: Source,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.shape = shape
        self.dtype = dtype
        self.free = free
        self.source = source
        self.serial = next_serial()

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"<{self.op}{name}: {self.dtype}{list(self.shape)} at {self.source}>"

    @property
    def name(self) -> str | None:
        return self.attrs.get("name")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return sizes.product(self.shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return ops.matrix_transpose(self)

    @property
    def at(self) -> Updater:
        """`x.at[i].set(v)` and `x.at[i].add(v)` give a changed copy."""
        return ops.indexing.Updater(self)

    def eval(self, feed: Mapping[Any, Any] | None = None, /, **by_name: Any) -> Array:
        """The value, for a quick look. Inputs and sizes come in `feed` or by name. No variable changes."""
        return Tensor.evaluator([self], {**(feed or {}), **by_name})[0]

    def reshape(self, *shape: Any) -> Tensor:
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        return ops.permute_dims(self, order or range(self.ndim)[::-1])

    def flatten(self) -> Tensor:
        return ops.reshape(self, (self.size,))

    ravel = flatten
    astype = _method("astype")
    squeeze = _method("squeeze")
    swapaxes = _method("swapaxes")
    clip = _method("clip")
    sum = _method("sum")
    prod = _method("prod")
    mean = _method("mean")
    var = _method("var")
    std = _method("std")
    max = _method("max")
    min = _method("min")
    argmax = _method("argmax")
    argmin = _method("argmin")
    any = _method("any")
    all = _method("all")
    cumsum = _method("cumulative_sum")

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __pow__, __rpow__ = _operator("pow")
    __matmul__, __rmatmul__ = _operator("matmul")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift")
    __rshift__, __rrshift__ = _operator("bitwise_right_shift")
    __neg__ = _method("negative")
    __pos__ = _method("positive")
    __abs__ = _method("abs")
    __invert__ = _method("bitwise_invert")
    __lt__ = _method("less")
    __le__ = _method("less_equal")
    __gt__ = _method("greater")
    __ge__ = _method("greater_equal")
    __eq__ = _method("equal")  # type: ignore[assignment]
    __ne__ = _method("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> Tensor:
        return ops.indexing.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise GraphcError("tensors cannot be changed: x.at[i].set(v) gives a changed copy")

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("a scalar tensor has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise GraphcError(
            "a tensor has no value until a compiled function is called, so `if`, `while`, `and`, `or` "
            "and `not` cannot test it: use gx.where to choose, and &, | and ~ to combine conditions"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphcError(
            "a tensor is symbolic, so NumPy and Python cannot read it: use graphc's ops on it, "
            "gx.compile to compute it, or .value for a variable"
        )

    __float__ = __int__ = __array__
