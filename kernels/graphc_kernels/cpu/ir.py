"""Writing LLVM IR as text, which is several times quicker than building it as objects."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from graphc.graph.dtypes import DType

_SCALARS = {"bool": "i1", "int32": "i32", "int64": "i64", "float32": "float", "float64": "double"}
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}


class Type(NamedTuple):
    """A scalar if `lanes` is 0."""

    element: str
    lanes: int = 0

    @staticmethod
    def of(dtype: DType, lanes: int = 0) -> Type:
        return Type(_SCALARS[dtype.name], lanes)

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(self.element, self.element)

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    def holding(self, element: str) -> Type:
        return Type(element, self.lanes)


I32, I64, POINTER, VOID = Type("i32"), Type("i64"), Type("ptr"), Type("void")


def _integer_op(opcode: str, swap: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        a, b = self, self.function.operand(other, self.type)
        return self.function.binary(opcode, *((b, a) if swap else (a, b)))

    return method


class Value:
    """Python's operators do integer arithmetic on it. Adding to a pointer moves it by bytes."""

    __slots__ = ("function", "text", "type")

    def __init__(self, function: Function, type: Type, text: str) -> None:
        self.function, self.type, self.text = function, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __add__(self, other: Any) -> Value:
        if isinstance(other, int) and other == 0:
            return self
        if self.type.element != "ptr":
            return _integer_op("add")(self, other)
        offset = self.function.operand(other, I64)
        return self.function.emit(
            Type("ptr", self.type.lanes or offset.type.lanes), f"getelementptr i8, {self}, {offset}"
        )

    __radd__ = __add__
    __sub__, __rsub__ = _integer_op("sub"), _integer_op("sub", swap=True)
    __mul__ = __rmul__ = _integer_op("mul")
    __floordiv__, __mod__ = _integer_op("udiv"), _integer_op("urem")
    __and__, __or__, __xor__ = _integer_op("and"), _integer_op("or"), _integer_op("xor")
    __lt__, __le__ = _integer_op("icmp slt"), _integer_op("icmp sle")
    __gt__, __ge__ = _integer_op("icmp sgt"), _integer_op("icmp sge")
    equals, differs = _integer_op("icmp eq"), _integer_op("icmp ne")

    def at_most(self, other: Any) -> Value:
        return self.function.intrinsic("smin", self, self.function.operand(other, self.type))

    def at_least(self, other: Any) -> Value:
        return self.function.intrinsic("smax", self, self.function.operand(other, self.type))

    def blocks_of(self, size: Any) -> Value:
        blocks: Value = (self + size - 1) // size
        return blocks


class Cell:
    """A mutable variable. LLVM turns it into a register."""

    def __init__(self, initial: Value) -> None:
        self.type, self.function = initial.type, initial.function
        self.address = self.function.reserve(self.type, 1)
        self.set(initial)

    def get(self) -> Value:
        return self.function.emit(self.type, f"load {self.type}, {self.address}")

    def set(self, value: Value) -> None:
        self.function.lines.append(f"store {value}, {self.address}")


class Function:
    """A function that returns nothing."""

    def __init__(self, parameters: Sequence[Type]) -> None:
        self.parameters: list[Value] = []
        self.add_parameters(*parameters)
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._count = 0

    def add_parameters(self, *types: Type) -> list[Value]:
        added = [Value(self, type, f"%p{i}") for i, type in enumerate(types, len(self.parameters))]
        self.parameters += added
        return added

    def definition(self, name: str, linkage: str = "") -> str:
        head = f"define {linkage} void @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([head, *self.entry, *self.lines, "ret void", "}"])

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit(self, type: Type, instruction: str) -> Value:
        value = Value(self, type, "%" + self._name())
        self.lines.append(instruction if type == VOID else f"{value.text} = {instruction}")
        return value

    def reserve(self, type: Type, count: int) -> Value:
        """Room on the stack."""
        value = Value(self, POINTER, "%" + self._name())
        self.entry.append(f"{value.text} = alloca [{count} x {type}], align 64")
        return value

    def constant(self, type: Type, number: Any) -> Value:
        if type.is_float:
            with np.errstate(all="ignore"):
                exact = float(np.float32(number)) if type.element == "float" else float(number)
            text = "0x" + struct.pack(">d", exact).hex().upper()
        else:
            text = str(int(number))
        return Value(self, type, f"splat ({type.element} {text})" if type.lanes else text)

    def sequence(self, element: str, numbers: Sequence[int]) -> Value:
        return Value(self, Type(element, len(numbers)), f"<{', '.join(f'{element} {n}' for n in numbers)}>")

    def operand(self, value: Any, type: Type = I64) -> Value:
        return self.splat(value, type.lanes) if isinstance(value, Value) else self.constant(type, value)

    def splat(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane. A vector stays as it is."""
        if value.type.lanes or not lanes:
            return value
        type = Type(value.type.element, lanes)
        if not value.text.startswith("%"):
            return Value(self, type, f"splat ({value})")
        first = self.emit(type, f"insertelement {type} poison, {value}, i32 0")
        return self.shuffle(first, first, [0] * lanes)

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        return self.emit(Type(a.type.element, len(order)), f"shufflevector {a}, {b}, {self.sequence('i32', order)}")

    def shuffle_many(self, parts: Sequence[Value], order: Sequence[int]) -> Value:
        """A shuffle of any number of vectors of one type, whose lanes are counted as if they lay end to end."""
        lanes = parts[0].type.lanes
        result = self.constant(Type(parts[0].type.element, len(order)), 0)
        for i, part in enumerate(parts):
            own = self.shuffle(part, part, [source % lanes for source in order])
            blend = [j + len(order) * (source // lanes == i) for j, source in enumerate(order)]
            result = self.shuffle(result, own, blend)
        return result

    def lane(self, vector: Value, position: int) -> Value:
        return self.emit(Type(vector.type.element), f"extractelement {vector}, i32 {position}")

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        a, b = self.splat(a, b.type.lanes), self.splat(b, a.type.lanes)
        return self.emit(a.type.holding("i1") if "cmp" in opcode else a.type, f"{opcode} {a}, {b.text}")

    def select(self, condition: Value, yes: Value, no: Any) -> Value:
        return self.emit(yes.type, f"select {condition}, {yes}, {self.operand(no, yes.type)}")

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        type = value.type.holding(element)
        return self.emit(type, f"{opcode} {value} to {type}")

    def call(self, callee: str, *arguments: Any, returns: Type = VOID) -> Value:
        return self.emit(returns, f"call {returns} {callee}({', '.join(str(self.operand(x)) for x in arguments)})")

    def external(self, name: str, returns: Type, *arguments: Value) -> Value:
        self.declarations.add(f"declare {returns} @{name}({', '.join(str(x.type) for x in arguments)})")
        return self.call(f"@{name}", *arguments, returns=returns)

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call an LLVM intrinsic whose arguments and result share a type."""
        return self.external(f"llvm.{name}.{arguments[0].type.suffix}", arguments[0].type, *arguments)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the lanes below `count`."""
        return self.sequence("i32", range(lanes)) < self.convert("trunc", count.at_most(lanes), "i32")

    def load(self, type: Type, address: Value, mask: Value | None = None) -> Value:
        """A vector of addresses is gathered. Masked lanes give 0."""
        if mask is None and not address.type.lanes:
            return self.emit(type, f"load {type}, {address}, align 1")
        return self.external(*self._masked("gather", "load", type, address, mask, type), self.constant(type, 0))

    def store(self, value: Value, address: Value, mask: Value | None = None) -> None:
        if mask is None and not address.type.lanes:
            self.lines.append(f"store {value}, {address}, align 1")
        else:
            name, returns, *rest = self._masked("scatter", "store", value.type, address, mask, VOID)
            self.external(name, returns, value, *rest)

    def _masked(
        self, apart: str, together: str, type: Type, address: Value, mask: Value | None, returns: Type
    ) -> tuple[str, Type, Value, Value, Value]:
        name = f"llvm.masked.{apart if address.type.lanes else together}.{type.suffix}.{address.type.suffix}"
        return name, returns, address, self.constant(I32, 1), mask or self.constant(type.holding("i1"), 1)

    def prefetch(self, address: Value, locality: int, to_write: bool = False) -> None:
        """Prefetch a line: into L1 with a `locality` of 3, into L2 with 2."""
        self.external("llvm.prefetch.p0", VOID, address, *(self.constant(I32, n) for n in (to_write, locality, 1)))

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        counter, name = Cell(self.operand(start)), self._name()
        self.lines += [f"br label %{name}.test", f"{name}.test:"]
        position = counter.get()
        self.lines += [f"br {position < stop}, label %{name}.body, label %{name}.end", f"{name}.body:"]
        yield position
        counter.set(position + step)
        self.lines += [f"br label %{name}.test", f"{name}.end:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        name = self._name()
        self.lines += [f"br {condition}, label %{name}.then, label %{name}.end", f"{name}.then:"]
        yield
        self.lines += [f"br label %{name}.end", f"{name}.end:"]


def entry_point() -> Function:
    """What the scheduler calls: `f(arguments, begin, end, scratch)` does the units of work from `begin` to `end`."""
    return Function([POINTER, I64, I64, POINTER])


def module(definitions: Sequence[str], functions: Sequence[Function]) -> str:
    declarations = sorted({line for function in functions for line in function.declarations})
    wide = '"min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins"'
    return "\n".join([*definitions, *declarations, f"attributes #0 = {{ nounwind {wide} }}"])
