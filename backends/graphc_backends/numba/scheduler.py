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
from graphc_backends.numba import layout as at

_SPINS = 20_000  # a few hundred microseconds, which outlasts the Python between two steps
_NAP_MICROSECONDS = 50

F = TypeVar("F", bound=Callable[..., Any])


def _compiled(function: F) -> F:
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, numba.njit(signature, **options)(function))


@_compiled
def _advance(plan: int, position: int, workspace: int, begin: int, end: int) -> int:
    """Run instructions up to a STOP or a PHASE, and give its position."""
    code, registers = native.words_at(plan), native.words_at(workspace)
    while True:
        kind = code[position]
        if kind >= at.CALL:
            units, timer, count, patches = (
                code[position + 2],
                code[position + 3],
                code[position + 4],
                code[position + 5],
            )
            function, position = code[position + 1], position + 6
            i = 0
            while i < count:
                registers[at.CALL_WORDS + i] = code[position + i]
                i += 1
            position += count
            while patches:
                registers[at.CALL_WORDS + code[position]] += registers[code[position + 1]] * code[position + 2]
                position, patches = position + 3, patches - 1
            if kind == at.LEAVE:
                position = position if native.words_at(registers[at.CALL_WORDS])[0] & 0xFF else function
                continue
            if kind == at.CALL_BACK:
                native.set_float_mode(registers[at.CALLER_MODE])
            started = native.clock() if timer else 0
            native.call(function, workspace + 8 * at.CALL_WORDS, begin * units, end * units, workspace + 8 * at.SCRATCH)
            if kind == at.CALL_BACK:
                native.set_float_mode(native.STEP_MODE)
            if timer:
                native.atomic_add(timer, native.clock() - started)
        elif kind == at.LOOP or (kind == at.REPEAT and registers[code[position + 1]] != code[position + 2]):
            register = code[position + 1]
            step = code[position + 2] if kind == at.LOOP else registers[register] + code[position + 3]
            registers[register], registers[register + 1] = step, step & 1
            position = position + 3 if kind == at.LOOP else code[position + 4]
        elif kind == at.REPEAT:
            position += 5
        elif kind == at.GATE and not native.atomic_load(code[position + 1]):
            position += 2
        else:
            return position


@_compiled
def _work(pool: int, thread: int) -> int:
    """Do tasks until there are none to take. The phase is only read once a task of it is held."""
    shared = native.words_at(pool)
    workspace = shared[at.FIRST_THREAD + thread * at.THREAD_WORDS + at.WORKSPACE]
    registers = native.words_at(workspace)
    owner, threads, misses = thread, 1, 0
    while misses < threads:
        counter = pool + 8 * (at.FIRST_THREAD + owner * at.THREAD_WORDS + at.LEFT)
        left = native.atomic_add(counter, -1) if native.atomic_load(counter) > 0 else 0
        if left <= 0:
            owner, misses = (owner + 1) % threads, misses + 1
            continue
        phase = native.words_at(shared[at.PLAN] + 8 * shared[at.POSITION])
        rows, grain, tasks, threads = phase[1], phase[2], phase[3], phase[4]
        task, grains, i = tasks * (owner + 1) // threads - left, (rows + grain - 1) // grain, 0
        while i < at.REGISTERS and thread:
            registers[i] = native.words_at(shared[at.FIRST_THREAD + at.WORKSPACE] + 8 * at.PUBLISHED)[i]
            i += 1
        begin, end = grains * task // tasks * grain, grains * (task + 1) // tasks * grain
        registers[at.THREAD], registers[at.BEGIN] = thread, begin
        _advance(shared[at.PLAN], shared[at.POSITION] + 6, workspace, begin, end if end < rows else rows)
        native.atomic_add(pool + 8 * at.UNFINISHED, -1)
    return 0


@_compiled
def _run(pool: int, plan: int) -> int:
    shared, code = native.words_at(pool), native.words_at(plan)
    workspace = shared[at.FIRST_THREAD + at.WORKSPACE]
    position = _advance(plan, 0, workspace, 0, 1)
    while code[position] == at.PHASE:
        tasks, threads = code[position + 3], code[position + 4]
        shared[at.PLAN], shared[at.POSITION], shared[at.UNFINISHED] = plan, position, tasks
        i, thread, registers = 0, 0, native.words_at(workspace)
        while i < at.REGISTERS:  # writing only what has changed leaves the rest in the workers' caches
            if registers[at.PUBLISHED + i] != registers[i] and i != at.BEGIN:
                registers[at.PUBLISHED + i] = registers[i]
            i += 1
        while thread < threads:
            block = pool + 8 * (at.FIRST_THREAD + thread * at.THREAD_WORDS)
            native.atomic_swap(block + 8 * at.LEFT, tasks * (thread + 1) // threads - tasks * thread // threads)
            if native.atomic_load(block + 8 * at.ASLEEP) and native.atomic_swap(block + 8 * at.ASLEEP, 0):
                native.call(shared[at.RELEASE], native.words_at(block)[at.LOCK], 0, 0, 0)
            thread += 1
        _work(pool, 0)
        spins = 0
        while native.atomic_load(pool + 8 * at.UNFINISHED):
            spins += 1 + native.pause()
            if spins > _SPINS:  # the other thread may be waiting for this very core
                native.call(shared[at.ACQUIRE], shared[at.FIRST_THREAD + at.LOCK], _NAP_MICROSECONDS, 0, 0)
        position = _advance(plan, code[position + 5], workspace, 0, 1)
    return 0


@_compiled
def _serve(pool: int, thread: int) -> int:
    block, spins = pool + 8 * (at.FIRST_THREAD + thread * at.THREAD_WORDS), 0
    while spins >= 0:
        if native.atomic_load(block + 8 * at.LEFT) > 0:
            spins = _work(pool, thread)
        elif spins < _SPINS:
            spins += 1 + native.pause()
        else:
            spins = native.atomic_swap(block + 8 * at.ASLEEP, 1)
            # If work came meanwhile, take the flag back; if the caller was quicker, take its wake-up.
            if native.atomic_load(block + 8 * at.LEFT) <= 0 or not native.atomic_swap(block + 8 * at.ASLEEP, 0):
                native.call(native.words_at(pool)[at.ACQUIRE], native.words_at(block)[at.LOCK], -1, 0, 0)
    return 0


def _enter(pool: int, plan: int, thread: int) -> None:
    mode = native.get_float_mode()
    native.set_float_mode(native.STEP_MODE)
    if thread:
        _serve(pool, thread)
    else:
        native.words_at(native.words_at(pool)[at.FIRST_THREAD + at.WORKSPACE])[at.CALLER_MODE] = mode
        _run(pool, plan)
    native.set_float_mode(mode)


def module() -> str:
    """IR that exports `enter(pool, plan, thread)`. Thread 0 runs the plan; any other serves for ever."""
    entry = numba.cfunc(numba.void(numba.int64, numba.int64, numba.int64), error_model="numpy", _nrt=False)(_enter)
    text = re.sub(rf'@"?{re.escape(entry.native_name)}"?', "@$.enter", entry.inspect_llvm())
    return text.replace("define linkonce_odr", "define internal")
