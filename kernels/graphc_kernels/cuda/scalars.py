"""The basic ops of `graphc_kernels.math` as C expressions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

TYPES = {BOOL: "bool", INT32: "i32", INT64: "i64", FLOAT32: "float", FLOAT64: "double"}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shl": "<<", "lshr": ">>"}  # unsigned, on integers
_OPERATORS = _WRAPPING | {
    "divide": "/",
    "quotient": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
    "and": "&",
    "or": "|",
    "xor": "^",
    "ashr": ">>",
}
_FUNCTIONS = {"abs": "fabs", "round": "rint"}


def stored_type(dtype: DType) -> str:
    return "u8" if dtype == BOOL else TYPES[dtype]


def literal(value: Any, dtype: DType) -> str:
    with np.errstate(over="ignore"):
        number = np.array(value).astype(dtype)
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind == "i":
        return f"({TYPES[dtype]}){int(number) % 2**64}ull" if number < 0 else f"({TYPES[dtype]}){number}"
    if not np.isfinite(number):
        bits = number.view(INT32 if dtype == FLOAT32 else INT64)
        return f"bitcast({literal(bits, bits.dtype)})"
    return repr(float(number)) + "f" * (dtype == FLOAT32)


def expression(name: str, dtype: DType, source: DType, args: Sequence[str]) -> str:
    """The op `name` on variables, of which the first has the type `source`. It is assigned to a `dtype`."""
    unsigned = f"(u{8 * source.itemsize})" if source.kind == "i" else ""
    if name == "where":
        return "{} ? {} : {}".format(*args)
    if name == "cast":
        saturates = source.kind == "f" and dtype.kind == "i"
        return f"saturated<{TYPES[dtype]}>({args[0]})" if saturates else f"({TYPES[dtype]}){args[0]}"
    if name == "bitcast":
        return f"bitcast({args[0]})"
    if name == "negative":
        return f"0 - {unsigned}{args[0]}" if unsigned else f"-{args[0]}"
    if name in _OPERATORS:
        return f" {_OPERATORS[name]} ".join(unsigned * (name in _WRAPPING) + arg for arg in args)
    return f"{_FUNCTIONS.get(name, name)}{'f' * (dtype == FLOAT32)}({', '.join(args)})"
