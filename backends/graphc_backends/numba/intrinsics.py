"""What the scheduler needs and Numba lacks: raw addresses, atomics, indirect calls and the float mode."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphc_kernels.cpu.target import host

_WORD, _INT = ir.IntType(64), ir.IntType(32)


def _define(count: int, emit: Callable[..., Any], result: Any = types.int64) -> Any:
    """An intrinsic of `count` words. `emit(builder, *words)` gives its result."""

    def typed(*_: Any) -> Any:
        return result(*[types.int64] * count), lambda context, builder, signature, args: emit(builder, *args)

    arities = {
        0: lambda context: typed(),
        1: lambda context, a: typed(),
        2: lambda context, a, b: typed(),
        3: lambda context, a, b, c: typed(),
        5: lambda context, a, b, c, d, e: typed(),
    }
    return intrinsic(arities[count])


def _pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _WORD.as_pointer())


def _call(builder: Any, function: Any, *words: Any) -> Any:
    """Arguments and the result travel in registers, so this also suits a function with fewer, or with no result."""
    return builder.call(builder.inttoptr(function, ir.FunctionType(_WORD, [_WORD] * len(words)).as_pointer()), words)


def _llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    function = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(result, [arg.type for arg in args]))
    return builder.call(function, args)


def _publish(builder: Any, address: Any, value: Any) -> Any:
    """A store that other threads see after all earlier ones. It does not wait for them to."""
    builder.store_atomic(value, _pointer(builder, address), "release", 8)
    return value


def _replace(builder: Any, address: Any, old: Any, new: Any) -> Any:
    """Whether the word was `old`, and is now `new`."""
    outcome = builder.cmpxchg(_pointer(builder, address), old, new, "seq_cst", "seq_cst")
    return builder.zext(builder.extract_value(outcome, 1), _WORD)


def _fence(builder: Any) -> Any:
    builder.fence("seq_cst")
    return _WORD(0)


def _pause(builder: Any) -> Any:
    name, *args = ("llvm.x86.sse2.pause",) if host().is_x86 else ("llvm.aarch64.hint", _INT(1))
    _llvm(builder, name, ir.VoidType(), *args)
    return _WORD(0)


def _get_mode(builder: Any) -> Any:
    if not host().is_x86:
        return _llvm(builder, "llvm.aarch64.get.fpcr", _WORD)
    place = cgutils.alloca_once(builder, _INT)
    _llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), place)
    return builder.zext(builder.load(place), _WORD)


def _set_mode(builder: Any, mode: Any) -> Any:
    if not host().is_x86:
        _llvm(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return mode
    place = cgutils.alloca_once(builder, _INT)  # in the entry block: in a loop, each pass would take more stack
    builder.store(builder.trunc(mode, _INT), place)
    _llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), place)
    return mode


# Round to nearest, no traps, and subnormals flushed to zero: they can slow arithmetic a hundredfold.
STEP_MODE = 0x9FC0 if host().is_x86 else 1 << 24

words_at = _define(1, _pointer, types.CPointer(types.int64))
atomic_load = _define(1, lambda b, address: b.load_atomic(_pointer(b, address), "seq_cst", 8, typ=_WORD))
atomic_add = _define(2, lambda b, address, value: b.atomic_rmw("add", _pointer(b, address), value, "seq_cst"))
atomic_swap = _define(2, lambda b, address, value: b.atomic_rmw("xchg", _pointer(b, address), value, "seq_cst"))
publish = _define(2, _publish)
replace = _define(3, _replace)
fence = _define(0, _fence)
call = _define(5, _call)
pause = _define(0, _pause)
clock = _define(0, lambda builder: _llvm(builder, "llvm.readcyclecounter", _WORD))
get_float_mode = _define(0, _get_mode)
set_float_mode = _define(1, _set_mode)
