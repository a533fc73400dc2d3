"""The basic ops of `graphc_kernels.math` as LLVM instructions, on scalars or vectors."""

from collections.abc import Sequence

from graphc_kernels.cpu.ir import Value

# A multiply is never fused with an add: a value that two kernels compute must come out the same in both.
_FLOAT = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "less": "fcmp olt",
    "less_equal": "fcmp ole",
    "equal": "fcmp oeq",
    "not_equal": "fcmp une",
}
_INTEGER = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "quotient": "sdiv",
    "less": "icmp slt",
    "less_equal": "icmp sle",
    "equal": "icmp eq",
    "not_equal": "icmp ne",
} | {name: name for name in ("and", "or", "xor", "shl", "ashr", "lshr")}
_INTRINSICS = {"fma": "fmuladd", "abs": "fabs", "round": "roundeven"}


def compute(name: str, element: str, arguments: Sequence[Value]) -> Value:
    """The op `name`, giving `element`s. The arguments have equally many lanes."""
    f, (first, *rest) = arguments[0].function, arguments
    if name == "where":
        return f.select(first, *rest)
    if name == "cast":
        return cast(first, element)
    if name == "bitcast":
        return f.convert("bitcast", first, element)
    if name == "negative":
        return f.emit(first.type, f"fneg {first}") if first.type.is_float else 0 - first
    opcodes = _FLOAT if first.type.is_float else _INTEGER
    if name in opcodes:
        return f.binary(opcodes[name], first, *rest)
    return f.intrinsic(_INTRINSICS.get(name, name), first, *rest)


def cast(value: Value, element: str) -> Value:
    f, source, result = value.function, value.type, value.type.holding(element)
    if source == result:
        return value
    if element == "i1":
        return compute("not_equal", element, [value, f.constant(source, 0)])
    if source.element == "i1":
        return f.convert("uitofp" if result.is_float else "zext", value, element)
    if source.is_float and not result.is_float:
        return f.external(f"llvm.fptosi.sat.{result.suffix}.{source.suffix}", result, value)
    if result.is_float and not source.is_float:
        return f.convert("sitofp", value, element)
    return f.convert({"double": "fpext", "float": "fptrunc", "i64": "sext", "i32": "trunc"}[element], value, element)


def combine(kind: str, a: Value, b: Value) -> Value:
    """One step of a reduction. NaN wins a maximum or a minimum."""
    f = a.function
    if kind == "add":
        return compute("add", a.type.element, [a, b])
    if not a.type.is_float:
        return f.intrinsic("smax" if kind == "maximum" else "smin", a, b)
    better = f.select(f.binary("fcmp ogt" if kind == "maximum" else "fcmp olt", b, a), b, a)
    # Setting every bit makes a NaN, and keeps the comparison out of the chain from one step to the next.
    bits = "i32" if a.type.element == "float" else "i64"
    spoiled = f.convert("bitcast", better, bits) | f.convert("sext", f.binary("fcmp uno", b, b), bits)
    return f.convert("bitcast", spoiled, a.type.element)


def combine_lanes(kind: str, vector: Value) -> Value:
    f = vector.function
    while (half := vector.type.lanes // 2) >= 1:
        low, high = (f.shuffle(vector, vector, range(start, start + half)) for start in (0, half))
        vector = combine(kind, low, high)
    return f.lane(vector, 0)
