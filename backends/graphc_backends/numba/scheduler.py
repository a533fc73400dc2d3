"""The scheduler, which Numba compiles: it runs a whole plan in one native call, on a pool of threads.

The caller runs the plan, and hands out each parallel phase as tasks. A thread takes its own tasks first,
for the sake of its cache, and then other threads'. Nobody waits for a thread that has taken none, so a busy
machine only slows a step down by what it takes away. Tasks' bounds depend on the plan alone.

This module is imported only when the cache lacks its object code.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from graphc_backends.numba import intrinsics as native
from graphc_backends.numba import opcodes

_SPINS = 20_000  # a few hundred microseconds, which outlasts the Python between two steps
_NAP_MICROSECONDS = 50
_BLOCK = 8 * opcodes.THREAD_WORDS

F = TypeVar("F", bound=Callable[..., Any])


def _jit(function: F, *signature: Any, **options: Any) -> F:
    """Even under NUMBA_DISABLE_JIT, which users set to debug their own functions."""
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        return cast(F, numba.njit(*signature, **options)(function))
    finally:
        numba.config.DISABLE_JIT = disabled


def _compiled(function: F) -> F:
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return _jit(function, signature, **options)


def _inlined(function: F) -> F:
    """Each function that is compiled apart is optimised again with its callers, which takes as long again."""
    return _jit(function, inline="always")


@_compiled
def _advance(plan: int, position: int, workspace: int, begin: int, end: int) -> int:
    """Run instructions up to a STOP or a PHASE, and give its position."""
    code, registers = native.words_at(plan), native.words_at(workspace)
    while True:
        kind = code[position]
        if kind >= opcodes.CALL:
            units, timer, count, patches = (
                code[position + 2],
                code[position + 3],
                code[position + 4],
                code[position + 5],
            )
            function, position = code[position + 1], position + 6
            i = 0
            while i < count:
                registers[opcodes.CALL_WORDS + i] = code[position + i]
                i += 1
            position += count
            while patches:
                registers[opcodes.CALL_WORDS + code[position]] += registers[code[position + 1]] * code[position + 2]
                position, patches = position + 3, patches - 1
            if kind == opcodes.LEAVE:
                position = position if native.words_at(registers[opcodes.CALL_WORDS])[0] & 0xFF else function
                continue
            if kind == opcodes.CALL_BACK:
                native.set_float_mode(registers[opcodes.CALLER_MODE])
            started = native.clock() if timer else 0
            native.call(
                function,
                workspace + 8 * opcodes.CALL_WORDS,
                begin * units,
                end * units,
                workspace + 8 * opcodes.SCRATCH,
            )
            if kind == opcodes.CALL_BACK:
                native.set_float_mode(native.STEP_MODE)
            if timer:
                native.atomic_add(timer, native.clock() - started)
        elif kind == opcodes.LOOP or (kind == opcodes.REPEAT and registers[code[position + 1]] != code[position + 2]):
            register = code[position + 1]
            step = code[position + 2] if kind == opcodes.LOOP else registers[register] + code[position + 3]
            registers[register], registers[register + 1] = step, step & 1
            position = position + 3 if kind == opcodes.LOOP else code[position + 4]
        elif kind == opcodes.REPEAT:
            position += 5
        elif kind == opcodes.GATE and not native.atomic_load(code[position + 1]):
            position += 2
        else:
            return position


@_compiled
def _work(blocks: int, thread: int) -> int:
    """Do tasks until there are none to take. A phase is only read once a task of it is held.

    A slow thread may find that the next phase has begun. That has private buffers only for its own threads.
    """
    own = native.words_at(blocks + thread * _BLOCK)
    registers = native.words_at(own[opcodes.WORKSPACE])
    published = native.words_at(native.words_at(blocks)[opcodes.WORKSPACE] + 8 * opcodes.PUBLISHED)
    owner, misses = thread, 0
    while True:
        block = blocks + owner * _BLOCK
        offer = native.atomic_load(block + 8 * opcodes.OFFER)
        threads, left = offer // opcodes.SEATS, offer % opcodes.SEATS
        if thread >= threads or misses >= threads:
            return 0
        if not left:
            owner, misses = (owner + 1) % threads, misses + 1
        elif native.replace(block + 8 * opcodes.OFFER, offer, offer - 1):
            plan, position = native.words_at(block)[opcodes.PLAN], native.words_at(block)[opcodes.POSITION]
            phase, i = native.words_at(plan + 8 * position), 0
            rows, grain, tasks = phase[1], phase[2], phase[3]
            task, grains = tasks * (owner + 1) // threads - left, (rows + grain - 1) // grain
            while i < opcodes.REGISTERS and thread:
                registers[i] = published[i]
                i += 1
            begin, end = grains * task // tasks * grain, grains * (task + 1) // tasks * grain
            registers[opcodes.THREAD], registers[opcodes.BEGIN] = thread, begin
            _advance(plan, position + 6, own[opcodes.WORKSPACE], begin, end if end < rows else rows)
            native.publish(blocks + thread * _BLOCK + 8 * opcodes.DONE, own[opcodes.DONE] + 1)


@_inlined
def _done(blocks: int, threads: int) -> int:
    total = 0
    while threads:
        threads -= 1
        total += native.atomic_load(blocks + threads * _BLOCK + 8 * opcodes.DONE)
    return total


@_inlined
def _offer(pool: int, plan: int, position: int) -> int:
    """Hand out the tasks of a phase. No store waits for another, so all their cache lines travel at once."""
    blocks, phase = pool + 8 * opcodes.FIRST_THREAD, native.words_at(plan + 8 * position)
    tasks, threads, registers = phase[3], phase[4], native.words_at(native.words_at(blocks)[opcodes.WORKSPACE])
    i, thread = 0, threads
    while i < opcodes.REGISTERS:  # writing only what has changed leaves the rest in the workers' caches
        if registers[opcodes.PUBLISHED + i] != registers[i] and i != opcodes.BEGIN:
            registers[opcodes.PUBLISHED + i] = registers[i]
        i += 1
    while thread:
        thread -= 1
        block, share = blocks + thread * _BLOCK, tasks * (thread + 1) // threads - tasks * thread // threads
        native.words_at(block)[opcodes.PLAN], native.words_at(block)[opcodes.POSITION] = plan, position
        native.publish(block + 8 * opcodes.OFFER, threads * opcodes.SEATS + share)
    native.fence()
    while thread < threads:
        block = blocks + thread * _BLOCK
        if native.atomic_load(block + 8 * opcodes.ASLEEP) and native.atomic_swap(block + 8 * opcodes.ASLEEP, 0):
            native.call(native.words_at(pool)[opcodes.RELEASE], native.words_at(block)[opcodes.LOCK], 0, 0, 0)
        thread += 1
    return 0


@_inlined
def _run(pool: int, plan: int) -> int:
    blocks, code = pool + 8 * opcodes.FIRST_THREAD, native.words_at(plan)
    own = native.words_at(blocks)
    position = _advance(plan, 0, own[opcodes.WORKSPACE], 0, 1)
    while code[position] == opcodes.PHASE:
        threads, spins = code[position + 4], 0
        goal = _done(blocks, threads) + code[position + 3]
        _offer(pool, plan, position)
        _work(blocks, 0)
        while _done(blocks, threads) != goal:
            spins += 1 + native.pause()
            if spins > _SPINS:  # the other thread may be waiting for this very core
                native.call(native.words_at(pool)[opcodes.ACQUIRE], own[opcodes.LOCK], _NAP_MICROSECONDS, 0, 0)
        position = _advance(plan, code[position + 5], own[opcodes.WORKSPACE], 0, 1)
    return 0


@_inlined
def _serve(pool: int, thread: int) -> int:
    blocks, spins = pool + 8 * opcodes.FIRST_THREAD, 0
    block = blocks + thread * _BLOCK
    while spins >= 0:
        if native.atomic_load(block + 8 * opcodes.OFFER) % opcodes.SEATS:
            spins = _work(blocks, thread)
        elif spins < _SPINS:
            spins += 1 + native.pause()
        else:
            spins = native.atomic_swap(block + 8 * opcodes.ASLEEP, 1)
            # If work came meanwhile, take the flag back; if the caller was quicker, take its wake-up.
            idle = not native.atomic_load(block + 8 * opcodes.OFFER) % opcodes.SEATS
            if idle or not native.atomic_swap(block + 8 * opcodes.ASLEEP, 0):
                native.call(native.words_at(pool)[opcodes.ACQUIRE], native.words_at(block)[opcodes.LOCK], -1, 0, 0)
    return 0


def _enter(pool: int, plan: int, thread: int) -> None:
    mode = native.get_float_mode()
    native.set_float_mode(native.STEP_MODE)
    if thread:
        _serve(pool, thread)
    else:
        native.words_at(native.words_at(pool)[opcodes.FIRST_THREAD + opcodes.WORKSPACE])[opcodes.CALLER_MODE] = mode
        _run(pool, plan)
    native.set_float_mode(mode)


def module() -> str:
    """IR that exports `enter(pool, plan, thread)`. Thread 0 runs the plan; any other serves for ever."""
    entry = numba.cfunc(numba.void(numba.int64, numba.int64, numba.int64), error_model="numpy", _nrt=False)(_enter)
    text = re.sub(rf'@"?{re.escape(entry.native_name)}"?', "@$.enter", entry.inspect_llvm())
    return text.replace("define linkonce_odr", "define internal")
