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


def skip_serials(last: int) -> None:
    """Make every later serial higher than `last`."""
    for _ in range(last - next_serial()):
        next_serial()


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    """The operator that calls `gx.<name>`. It is looked up late, since the ops are built on Tensor."""
    return lambda self: getattr(ops, name)(self)


def _binary(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: getattr(ops, name)(self, other)


def _operator(name: str) -> tuple[Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor]]:
    """A binary operator and its reflection."""
    return _binary(name), lambda self, other: getattr(ops, name)(other, self)


class Tensor:
    """An immutable symbolic value: a primitive applied to other tensors.

    It has a `dtype`, and a `shape` of ints and named sizes. `source` is the user's line that made it.
    `free` holds the loop arguments that it depends on, and is empty outside every scan.
    `serial` rises in the order in which tensors are made.
    """

    __slots__ = ("attrs", "dtype", "free", "inputs", "op", "serial", "shape", "source")
    __array_ufunc__ = None  # makes NumPy's operators defer to ours
    _evaluator: ClassVar[Callable[[list[Tensor], dict[Any, Any]], list[Array]]]  # the runtime sets it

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

    def __reduce__(self) -> tuple[Any, ...]:
        from graphc.graph import pickling  # it needs the primitives, which need this class

        return pickling.reduce_node(self)

    def __copy__(self) -> Tensor:
        return self

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"<{self.op}{name}: {self.dtype}{list(self.shape)} at {self.source}>"

    @property
    def name(self) -> str | None:
        """The name that an input or a variable was given, or None."""
        return self.attrs.get("name")

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements: an int, or a Size if the shape has named sizes."""
        return sizes.product(self.shape)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes exchanged."""
        return ops.matrix_transpose(self)

    @property
    def at(self) -> Updater:
        """`x.at[i].set(v)`, `.add`, `.max` and `.min` give a changed copy."""
        return ops.indexing.Updater(self)

    def eval(self, feed: Mapping[Any, Any] | None = None, /, **by_name: Any) -> Array:
        """The value on the reference backend. Inputs and sizes come in `feed` or by name. No variable changes."""
        return Tensor._evaluator([self], {**(feed or {}), **by_name})[0]

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in a new shape, given as a tuple or size by size: see `gx.reshape`."""
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """The tensor with its axes in the given order, or by default reversed."""
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        return ops.permute_dims(self, order or range(self.ndim)[::-1])

    def flatten(self) -> Tensor:
        """The elements in row-major order, along one axis."""
        return ops.reshape(self, (self.size,))

    def ravel(self) -> Tensor:
        """NumPy's other name for `flatten`."""
        return self.flatten()

    def astype(self, dtype: Any) -> Tensor:
        """The values converted to another dtype: see `gx.astype`."""
        return ops.astype(self, dtype)

    def squeeze(self, axis: Any = None) -> Tensor:
        """The tensor without axes of size 1: see `gx.squeeze`."""
        return ops.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """The tensor with two axes exchanged: see `gx.swapaxes`."""
        return ops.swapaxes(self, axis1, axis2)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """The values limited to a range: see `gx.clip`."""
        return ops.clip(self, min, max)

    def sum(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
        """The sum over `axis`: see `gx.sum`."""
        return ops.sum(self, axis, dtype, keepdims)

    def prod(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
        """The product over `axis`: see `gx.prod`."""
        return ops.prod(self, axis, dtype, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        """The mean over `axis`: see `gx.mean`."""
        return ops.mean(self, axis, keepdims)

    def var(self, axis: Any = None, correction: float = 0, keepdims: bool = False) -> Tensor:
        """The variance over `axis`: see `gx.var`."""
        return ops.var(self, axis, correction, keepdims)

    def std(self, axis: Any = None, correction: float = 0, keepdims: bool = False) -> Tensor:
        """The standard deviation over `axis`: see `gx.std`."""
        return ops.std(self, axis, correction, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        """The largest element over `axis`: see `gx.max`."""
        return ops.max(self, axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        """The smallest element over `axis`: see `gx.min`."""
        return ops.min(self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The index of the first largest element: see `gx.argmax`."""
        return ops.argmax(self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The index of the first smallest element: see `gx.argmin`."""
        return ops.argmin(self, axis, keepdims)

    def any(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        """Whether some element is true: see `gx.any`."""
        return ops.any(self, axis, keepdims)

    def all(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        """Whether every element is true: see `gx.all`."""
        return ops.all(self, axis, keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
        """Running sums along `axis`: see `gx.cumulative_sum`."""
        return ops.cumulative_sum(self, axis, dtype, include_initial)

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
    __neg__ = _unary("negative")
    __pos__ = _unary("positive")
    __abs__ = _unary("abs")
    __invert__ = _unary("bitwise_invert")
    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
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
