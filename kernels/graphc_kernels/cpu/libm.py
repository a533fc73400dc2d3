"""Calls to the C library's math functions: their vector forms where glibc has them, or else lane by lane."""

import functools
from collections.abc import Sequence
from contextlib import suppress

import llvmlite.binding as llvm

from graphc_kernels.cpu.ir import Type, Value
from graphc_kernels.cpu.target import Target

_ABI_LETTERS = {"avx512f": "e", "avx2": "d", "avx": "c"}  # in x86's vector ABI; without any of these, "b"


def call(target: Target, name: str, arguments: Sequence[Value]) -> Value:
    """A scalar takes the vector form too: a value that two kernels compute must come out the same in both."""
    f, type = arguments[0].function, arguments[0].type
    name, itemsize = (name + "f", 4) if type.element == "float" else (name, 8)
    letter = next((letter for feature, letter in _ABI_LETTERS.items() if target.has(feature)), "b")
    lanes, count = target.vector_bytes // itemsize, type.lanes or 1
    symbol = f"_ZGV{letter}N{lanes}{'v' * len(arguments)}_{name}"
    if not (target.is_x86 and _exists(symbol)):
        return _by_lanes(name, arguments)
    vectors, parts = [f.splat(argument, count) for argument in arguments], []
    for start in range(0, count, lanes):
        order = [(start + i) % count for i in range(lanes)]
        parts.append(f.external(symbol, Type(type.element, lanes), *(f.shuffle(v, v, order) for v in vectors)))
    return f.shuffle_many(parts, range(count)) if type.lanes else f.lane(parts[0], 0)


@functools.cache
def _exists(symbol: str) -> bool:
    with suppress(RuntimeError):  # other C libraries have no such file
        llvm.load_library_permanently("libmvec.so.1")
    return llvm.address_of_symbol(symbol) is not None


def _by_lanes(name: str, arguments: Sequence[Value]) -> Value:
    f, type = arguments[0].function, arguments[0].type
    if not type.lanes:
        return f.external(name, type, *arguments)
    result = f.constant(type, 0)
    for i in range(type.lanes):
        value = f.external(name, Type(type.element), *(f.lane(argument, i) for argument in arguments))
        result = f.emit(type, f"insertelement {result}, {value}, i32 {i}")
    return result
