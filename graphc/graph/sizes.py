"""Named sizes: integer polynomials in a canonical form, so that equal sizes compare equal.

An expression without names is always a plain int.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias, overload

import numpy as np

from graphc.errors import ShapeError

if TYPE_CHECKING:
    from graphc.graph.tensor import Tensor


class Atom(NamedTuple):
    """A factor of a term: a name, `max(p, 0)` or `p // q`. Its text identifies it."""

    text: str
    kind: str = "name"
    args: tuple[Dim, ...] = ()


Monomial: TypeAlias = tuple[Atom, ...]


def _as_number(op: str, a: Any, b: Any) -> Any:
    """The tensor that the elementwise `op` gives."""
    from graphc.ops import elementwise  # the ops are built on sizes

    return getattr(elementwise, op)(a, b)


def _scalar_method(op: str, swap: bool = False) -> Callable[[Size, Any], Tensor]:
    return lambda self, other: _as_number(op, other, self) if swap else _as_number(op, self, other)


def _power(base: Any, exponent: Any) -> Tensor:
    """`base ** exponent` as a tensor. As in Python, an integer to a negative power is a float."""
    inverse = is_dim(base) and is_dim(exponent) and exponent != 0 and is_nonnegative(-_python_int(exponent))
    result: Tensor = _as_number("pow", base * 1.0 if inverse else base, exponent)
    return result


def _shift_left(a: Any, b: Any) -> Tensor:
    """`a << b` as a tensor. Between ints and sizes it is a product, which never drops bits."""
    result: Tensor = a * _as_number("pow", 2, b) if is_dim(a) and is_dim(b) else _as_number("bitwise_left_shift", a, b)
    return result


def _python_int(dim: Dim) -> Dim:
    """`dim` with a NumPy integer made a Python int, whose arithmetic cannot overflow."""
    return dim if isinstance(dim, Size) else int(dim)


class Size:
    """A size that is bound at each call. With ints it gives sizes; with anything else it is a scalar."""

    __slots__ = ("_hash", "terms")
    __array_ufunc__ = None

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)  # a name has another hash in another process

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __repr__(self) -> str:
        from graphc.graph.size_text import show  # which is built on this module

        return show(self)

    @overload
    def __add__(self, other: Dim) -> Dim: ...
    @overload
    def __add__(self, other: float | Tensor) -> Any: ...
    def __add__(self, other: Any) -> Any:
        if not is_dim(other):
            return _as_number("add", self, other)
        return from_terms([*self.terms.items(), *terms(other).items()])

    @overload
    def __mul__(self, other: Dim) -> Dim: ...
    @overload
    def __mul__(self, other: float | Tensor) -> Any: ...
    def __mul__(self, other: Any) -> Any:
        if not is_dim(other):
            return _as_number("multiply", self, other)
        if type(other) is int and other == 1:
            return self
        pairs = ((a, b) for a in self.terms.items() for b in terms(other).items())
        return from_terms((tuple(sorted(a[0] + b[0])), a[1] * b[1]) for a, b in pairs)

    def __radd__(self, other: Dim) -> Dim:
        return self + other

    def __rmul__(self, other: Dim) -> Dim:
        return self * other

    def __neg__(self) -> Dim:
        return self * -1

    def __pos__(self) -> Size:
        return self

    def __invert__(self) -> Dim:
        return -self - 1

    def __abs__(self) -> Dim:
        return clamp(self) + clamp(-self)

    def __sub__(self, other: Dim) -> Dim:
        return self + -_python_int(other) if is_dim(other) else _as_number("subtract", self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, _python_int(other)) if is_dim(other) else _as_number("floor_divide", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(_python_int(other), self) if is_dim(other) else _as_number("floor_divide", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if is_dim(other) else _as_number("remainder", self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return _python_int(other) - other // self * self if is_dim(other) else _as_number("remainder", other, self)

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __rdivmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return other // self, other % self

    def __pow__(self, other: Any) -> Tensor:
        return _power(self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return _power(other, self)

    def __lshift__(self, other: Any) -> Tensor:
        return _shift_left(self, other)

    def __rlshift__(self, other: Any) -> Tensor:
        return _shift_left(other, self)

    __truediv__, __rtruediv__ = _scalar_method("divide"), _scalar_method("divide", swap=True)
    __rshift__, __rrshift__ = _scalar_method("bitwise_right_shift"), _scalar_method("bitwise_right_shift", swap=True)
    __and__ = __rand__ = _scalar_method("bitwise_and")
    __or__ = __ror__ = _scalar_method("bitwise_or")
    __xor__ = __rxor__ = _scalar_method("bitwise_xor")
    __lt__ = _scalar_method("less")
    __le__ = _scalar_method("less_equal")
    __gt__ = _scalar_method("greater")
    __ge__ = _scalar_method("greater_equal")

    def __index__(self) -> NoReturn:
        raise ShapeError(
            f"the size '{self}' is only known at each call, so Python cannot use it as a number: "
            "use gx.scan in place of a loop over it, and tensor ops such as gx.sqrt in place of math"
        )


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def is_dim(value: object) -> bool:
    return isinstance(value, int | Size | np.integer)


def named(name: str) -> Size:
    return Size({(Atom(name),): 1})


def canonical(dim: Dim) -> str:
    """The text that identifies a size, and orders atoms. Users see `repr`, which is free to change."""
    parts = []
    for monomial, factor in sorted(terms(dim).items(), key=lambda term: (not term[0], term[1] < 0, term[0])):
        number = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
        parts.append(("- " if factor < 0 else "+ ") + "*".join(number + [atom.text for atom in monomial]))
    return " ".join(parts).removeprefix("+ ") if isinstance(dim, Size) else str(dim)


def terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Size) else {(): int(dim)} if dim else {}


def from_terms(items: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, factor in items:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    return Size(total) if any(total) else total.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    return from_terms(term for dim in dims for term in terms(dim).items())


def split_multiples(dim: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Polynomial division: `(q, r)` with `dim == q * divisor + r`, and r as small as the terms allow."""
    if isinstance(dim, int) and isinstance(divisor, int):
        return divmod(dim, divisor) if divisor else (0, dim)
    if divisor == 0:
        return 0, dim
    quotient: Dim = 0
    remainder: Dim = 0
    lead, scale = _leading_term(divisor)
    while dim != 0:
        monomial, factor = _leading_term(dim)
        rest = _without(monomial, lead)
        if rest is not None and (times := factor // scale):
            part = from_terms([(rest, times)])
            quotient, dim = quotient + part, dim - part * divisor
        else:
            part = from_terms([(monomial, factor)])
            remainder, dim = remainder + part, dim - part
    return quotient, remainder


def _leading_term(dim: Dim) -> tuple[Monomial, int]:
    return max(terms(dim).items(), key=lambda term: (len(term[0]), term[0]))


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise ShapeError(f"the size {a} is divided by zero")
    quotient, rest = split_multiples(a, b)
    if rest == 0 or (isinstance(rest, int) and isinstance(b, int)):
        return quotient
    return quotient + Size({(Atom(f"(({canonical(rest)})//({canonical(b)}))", "divide", (rest, b)),): 1})


def _atom_is_nonnegative(atom: Atom) -> bool:
    return atom.kind != "divide" or all(map(is_nonnegative, atom.args))


def is_nonnegative(dim: Dim, smallest: int = 0) -> bool:
    """Whether `dim >= 0` can be shown, given that no name is below `smallest` (0 or 1)."""
    least = 0
    for monomial, factor in terms(dim).items():
        if monomial and (factor < 0 or not all(map(_atom_is_nonnegative, monomial))):
            return False
        least += factor * math.prod(smallest * (atom.kind == "name") for atom in monomial)
    return least >= 0


def clamp(dim: Dim, smallest: int = 0) -> Dim:
    """`max(dim, 0)`."""
    if is_nonnegative(dim, smallest):
        return dim
    if is_nonnegative(-dim, smallest):
        return 0
    offset = terms(dim).get((), 0)
    if (inner := _clamped(dim - offset)) is not None:  # the offset is negative: x[1:][1:] is as long as x[2:]
        return clamp(inner + offset, smallest)
    if _leading_term(dim)[1] < 0:  # one form for both signs lets x[:1] and x[1:] add up to x
        return dim + clamp(-dim, smallest)
    return Size({(Atom(f"max({canonical(dim)}, 0)", "clamp", (dim,)),): 1})


def _clamped(dim: Dim) -> Dim | None:
    """The p of `max(p, 0)`."""
    match list(terms(dim).items()):
        case [((Atom(_, "clamp", (inner,)),), 1)]:
            return inner
    return None


def smaller(a: Dim, b: Dim) -> Dim:
    return a - clamp(a - b)


def larger(a: Dim, b: Dim) -> Dim:
    return b + clamp(a - b)


def reaches(count: Dim, least: int) -> Dim:
    """1 if `count >= least`, and otherwise 0. `count` is not negative, and `least` is positive."""
    if isinstance(count, int):
        return int(count >= least)
    # As max(p, 0) >= p, this bounds a size such as min(n, 65) from above.
    parts = [(from_terms([(monomial, 1)]), factor) for monomial, factor in count.terms.items()]
    most = total(factor * ((_clamped(part) or part) if factor < 0 else part) for part, factor in parts)
    if is_nonnegative(least - 1 - most):
        return 0
    return Size({(Atom(f"({canonical(count)} >= {least})", "divide", (count, larger(count, least))),): 1})


def threshold(atom: Atom) -> int | None:
    """The `least` of an atom that `reaches` made, and None for any other."""
    if atom.kind != "divide":
        return None
    count, divisor = atom.args
    least = evaluate(divisor, dict.fromkeys(names(divisor), 0))
    return least if least > 0 and larger(count, least) == divisor else None


def replace(dim: Dim, old: Atom, new: Dim) -> Dim:
    """`dim` with `new` in place of each factor `old`. Atoms' own arguments stay as they are."""
    return total(
        factor * product(new if atom == old else Size({(atom,): 1}) for atom in monomial)
        for monomial, factor in terms(dim).items()
    )


def substitute(dim: Dim, values: Mapping[str, Dim], smallest: int = 0) -> Dim:
    """Replace names, and simplify, given that no other name is below `smallest`."""
    if isinstance(dim, int):
        return dim

    def value(atom: Atom) -> Dim:
        if atom.kind == "name":
            return values[atom.text] if atom.text in values else named(atom.text)
        args = [substitute(arg, values, smallest) for arg in atom.args]
        if atom.kind == "clamp":
            return clamp(args[0], smallest)
        return 0 if args[1] == 0 else args[0] // args[1]

    result: Dim = 0
    for monomial, factor in dim.terms.items():
        result = result + factor * product(map(value, monomial))
    return result


def is_unit(dim: Dim) -> bool:
    """Whether `dim` is 1, or is 1 unless a name is 0, like the length of `x[:1]`."""
    return substitute(dim, {}, smallest=1) == 1


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    result = substitute(dim, values)
    assert isinstance(result, int), f"{result} is not bound"
    return result


def names(*dims: Dim) -> set[str]:
    found: set[str] = set()
    for atom in (atom for dim in dims for monomial in terms(dim) for atom in monomial):
        found |= {atom.text} if atom.kind == "name" else names(*atom.args)
    return found


def typical(dim: Dim) -> int:
    """A guess at a size, for choices that only affect speed."""
    return dim if isinstance(dim, int) else evaluate(dim, dict.fromkeys(names(dim), 48))


def dims_in(value: Any) -> list[Size]:
    """The named sizes in a value or in nested tuples."""
    if isinstance(value, tuple):
        return [size for item in value for size in dims_in(item)]
    return [value] if isinstance(value, Size) else []


def map_dims(function: Callable[[Size], Dim], value: Any) -> Any:
    """Apply `function` to each named size in a value or in nested tuples."""
    if isinstance(value, Size):
        return function(value)
    return tuple(map_dims(function, item) for item in value) if type(value) is tuple else value
