"""The scheduler, which Numba compiles: it runs a whole plan in one native call, on a pool of threads.

The caller runs the plan, and hands out each parallel phase as tasks. A thread takes its own tasks first,
for the sake of its cache, and then other threads'. Nobody waits for a thread that has taken none, so a busy
machine only slows a step down by what it takes away. Tasks' bounds depend on the plan alone, so a caller that
finds the pool busy does all the tasks itself, and gets the same bits.

Each thread counts down the estimated cycles of its work. When they run out it polls: it stops if the call has
failed, and the main thread lets Python handle signals. A short call never gets that far.

This module is imported only when the cache lacks its object code.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from graphc_backends.numba import intrinsics as native
from graphc_backends.numba import opcodes as op

_SPINS = 20_000  # a few hundred microseconds, which outlasts the Python between two steps
_NAP_MICROSECONDS = 50
_POLL_CYCLES = 1_000_000  # a reading of the clock costs a hundred
_STEP_CYCLES = 1_000  # counted for each step of a loop, so that one with no work to speak of polls too
_SIGNAL_NANOSECONDS = 100_000_000  # taking the GIL from a busy thread costs 5 ms, so not much more often
_BLOCK = 8 * op.THREAD_WORDS
_STOPPED = -1  # in place of a position: the call has failed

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


@_inlined
def _status(workspace: int) -> int:
    status: int = native.atomic_load(native.words_at(workspace)[op.CALLER] + 8 * op.STATUS)
    return status


@_compiled
def _run_python(workspace: int, function: int) -> int:
    """Call a Python object, or for 0 the handlers of pending signals. An exception fails the call.

    A ctypes callback would not do: it swallows the KeyboardInterrupt that is raised as its function starts.
    """
    own = native.words_at(workspace)
    c = native.words_at(own[op.POOL])
    native.set_float_mode(own[op.CALLER_MODE])
    gil = native.call(c[op.TAKE_GIL], 0, 0, 0, 0)
    if function:
        native.call(c[op.DECREF], native.call(c[op.CALL_OBJECT], function, own[op.CALL_WORDS_ARRAY], 0, 0), 0, 0, 0)
    else:
        native.call(c[op.CHECK_SIGNALS], 0, 0, 0, 0)
    if native.call(c[op.ERROR_OCCURRED], 0, 0, 0, 0):
        exception = workspace + 8 * op.EXCEPTION
        native.call(c[op.FETCH_ERROR], exception, exception + 8, exception + 16, 0)
        native.publish(workspace + 8 * op.STATUS, op.RAISED)
    native.call(c[op.DROP_GIL], gil, 0, 0, 0)
    native.set_float_mode(native.STEP_MODE)
    return 0


@_compiled
def _poll(workspace: int) -> int:
    """Run signal handlers if they are due, and give the call's status."""
    own = native.words_at(workspace)
    if own[op.DEADLINE] != op.NEVER and not _status(workspace):
        pool = native.words_at(own[op.POOL])
        native.call(pool[op.GET_TIME], pool[op.CLOCK_ID], workspace + 8 * op.SECONDS, 0, 0)
        now, deadline = own[op.SECONDS] * 1_000_000_000 + own[op.NANOSECONDS], own[op.DEADLINE]
        if now >= deadline:
            own[op.DEADLINE] = now + _SIGNAL_NANOSECONDS
            if deadline and native.call(pool[op.THREAD_ID], 0, 0, 0, 0) == pool[op.MAIN_THREAD]:
                _run_python(workspace, 0)
    return _status(workspace)


@_inlined
def _load_arguments(instruction: int, workspace: int) -> int:
    """Write an instruction's arguments, patched, to the workspace, and give its length."""
    fields, own = native.words_at(instruction), native.words_at(workspace)
    i, count, patches = 0, fields[op.ARGUMENT_COUNT], fields[op.PATCH_COUNT]
    while i < count:
        own[op.CALL_WORDS + i] = fields[op.CALL_LENGTH + i]
        i += 1
    length: int = op.CALL_LENGTH + count
    while patches:
        patch = native.words_at(instruction + 8 * length)
        own[op.CALL_WORDS + patch[op.PATCHED]] += own[patch[op.REGISTER]] * patch[op.FACTOR]
        length, patches = length + op.PATCH_LENGTH, patches - 1
    return length


@_compiled
def _call_in_slices(instruction: int, workspace: int, first: int, last: int) -> int:
    """Any call but a plain one, on a range of units. Gives the status."""
    fields = native.words_at(instruction)
    kind, function, timer = fields[0], fields[op.FUNCTION], fields[op.TIMER]
    started, status = native.clock() if timer else 0, _status(workspace)
    while first < last and not status:
        stop = last if last - first <= fields[op.SLICE] else first + fields[op.SLICE]
        if kind == op.CALL_BACK:
            native.set_float_mode(native.words_at(workspace)[op.CALLER_MODE])
        if kind == op.CALL_PYTHON:
            _run_python(workspace, function)
        else:
            native.call(function, workspace + 8 * op.CALL_WORDS, first, stop, workspace + 8 * op.SCRATCH)
        if kind == op.CALL_BACK:
            native.set_float_mode(native.STEP_MODE)
        first, status = stop, _poll(workspace) if stop < last else _status(workspace)
    if timer:
        native.atomic_add(timer, native.clock() - started)
    return status


@_compiled
def _advance(plan: int, position: int, workspace: int, begin: int, end: int) -> int:
    """Run instructions on a range of rows, up to a STOP or a PHASE, and give its position."""
    own = native.words_at(workspace)
    budget = own[op.BUDGET]
    while True:
        if budget < 0:
            budget = _POLL_CYCLES
            if _poll(workspace):
                return _STOPPED
        instruction = plan + 8 * position
        fields = native.words_at(instruction)
        kind = fields[0]
        if kind >= op.CALL:
            position += _load_arguments(instruction, workspace)
            first, last, budget = begin * fields[op.UNITS], end * fields[op.UNITS], budget - fields[op.CYCLES]
            if kind == op.CALL:
                native.call(fields[op.FUNCTION], workspace + 8 * op.CALL_WORDS, first, last, workspace + 8 * op.SCRATCH)
            elif kind == op.LEAVE:
                position = position if native.words_at(own[op.CALL_WORDS])[0] & 0xFF else fields[op.FUNCTION]
            elif _call_in_slices(instruction, workspace, first, last):
                return _STOPPED
        elif kind == op.LOOP or (kind == op.REPEAT and own[fields[op.COUNTER]] != fields[op.LAST_STEP]):
            counter = fields[op.COUNTER]
            step = fields[op.FIRST_STEP] if kind == op.LOOP else own[counter] + fields[op.INCREMENT]
            own[counter], own[counter + 1], budget = step, step & 1, budget - _STEP_CYCLES
            position = position + op.LOOP_LENGTH if kind == op.LOOP else fields[op.BODY]
        elif kind == op.REPEAT:
            position += op.REPEAT_LENGTH
        elif kind == op.GATE and not _status(workspace):
            own[op.DEADLINE], position = op.NEVER, position + 1
        else:
            own[op.BUDGET] = budget
            return position


@_compiled
def _run_task(plan: int, position: int, workspace: int, thread: int, task: int) -> int:
    phase, own = native.words_at(plan + 8 * position), native.words_at(workspace)
    rows, grain, tasks = phase[op.ROWS], phase[op.GRAIN], phase[op.TASKS]
    grains = (rows + grain - 1) // grain
    begin, end = grains * task // tasks * grain, grains * (task + 1) // tasks * grain
    own[op.THREAD], own[op.BEGIN] = thread, begin
    if _status(workspace):
        return _STOPPED
    return _advance(plan, position + op.PHASE_LENGTH, workspace, begin, end if end < rows else rows)


@_compiled
def _work(pool: int, thread: int, workspace: int) -> int:
    """Do tasks until there are none to take. A phase is only read once a task of it is held.

    A slow thread may find that the next phase has begun. That has private buffers only for its own threads.
    """
    blocks, published = pool + 8 * op.FIRST_THREAD, native.words_at(pool + 8 * op.PUBLISHED)
    counter = blocks + thread * _BLOCK + 8 * op.DONE
    owner, misses = thread, 0
    while True:
        block = blocks + owner * _BLOCK
        offer = native.atomic_load(block + 8 * op.OFFER)
        threads, left = offer // op.OFFER_BASE, offer % op.OFFER_BASE
        if thread >= threads or misses >= threads:
            return 0
        if not left:
            owner, misses = (owner + 1) % threads, misses + 1
        elif native.replace(block + 8 * op.OFFER, offer, offer - 1):
            plan, position, i = native.words_at(block)[op.PLAN], native.words_at(block)[op.POSITION], 0
            while i < op.REGISTERS and thread:
                native.words_at(workspace)[i] = published[i]
                i += 1
            task = native.words_at(plan + 8 * position)[op.TASKS] * (owner + 1) // threads - left
            _run_task(plan, position, workspace, thread, task)
            native.publish(counter, native.words_at(counter)[0] + 1)


@_inlined
def _done(blocks: int, threads: int) -> int:
    total = 0
    while threads:
        threads -= 1
        total += native.atomic_load(blocks + threads * _BLOCK + 8 * op.DONE)
    return total


@_inlined
def _offer(pool: int, plan: int, position: int, workspace: int) -> int:
    """Hand out the tasks of a phase. No store waits for another, so all their cache lines travel at once."""
    blocks, phase = pool + 8 * op.FIRST_THREAD, native.words_at(plan + 8 * position)
    registers, published = native.words_at(workspace), native.words_at(pool + 8 * op.PUBLISHED)
    tasks, threads = phase[op.TASKS], phase[op.THREADS]
    i, thread = 0, threads
    while i < op.REGISTERS:  # writing only what has changed leaves the rest in the workers' caches
        if published[i] != registers[i] and i != op.BEGIN:
            published[i] = registers[i]
        i += 1
    while thread:
        thread -= 1
        block, share = blocks + thread * _BLOCK, tasks * (thread + 1) // threads - tasks * thread // threads
        native.words_at(block)[op.PLAN], native.words_at(block)[op.POSITION] = plan, position
        native.publish(block + 8 * op.OFFER, threads * op.OFFER_BASE + share)
    native.fence()
    while thread < threads:
        block = blocks + thread * _BLOCK
        if native.atomic_load(block + 8 * op.ASLEEP) and native.atomic_swap(block + 8 * op.ASLEEP, 0):
            native.call(native.words_at(pool)[op.RELEASE], native.words_at(block)[op.LOCK], 0, 0, 0)
        thread += 1
    return 0


@_inlined
def _run_phase(pool: int, plan: int, position: int, workspace: int) -> int:
    """With the workers, or alone if another call has them."""
    blocks, phase = pool + 8 * op.FIRST_THREAD, native.words_at(plan + 8 * position)
    if not native.replace(pool + 8 * op.BUSY, 0, 1):
        task = 0
        while task < phase[op.TASKS]:
            _run_task(plan, position, workspace, 0, task)
            task += 1
        return 0
    goal, spins = _done(blocks, phase[op.THREADS]) + phase[op.TASKS], 0
    _offer(pool, plan, position, workspace)
    _work(pool, 0, workspace)
    while _done(blocks, phase[op.THREADS]) != goal:
        spins += 1 + native.pause()
        if spins > _SPINS:  # the other thread may be waiting for this very core
            native.call(native.words_at(pool)[op.ACQUIRE], native.words_at(blocks)[op.LOCK], _NAP_MICROSECONDS, 0, 0)
            _poll(workspace)
    native.publish(pool + 8 * op.BUSY, 0)
    return 0


@_inlined
def _run(pool: int, plan: int, workspace: int, mode: int) -> int:
    """After a failure, a phase may have left its results unwritten, so nothing may go on to read them."""
    own, position = native.words_at(workspace), 0
    own[op.CALLER_MODE], own[op.STATUS] = mode, 0
    own[op.BUDGET], own[op.DEADLINE] = _POLL_CYCLES, 0
    while not _status(workspace):
        position = _advance(plan, position, workspace, 0, 1)
        if position == _STOPPED or native.words_at(plan)[position] != op.PHASE:
            break
        _run_phase(pool, plan, position, workspace)
        position = native.words_at(plan)[position + op.PHASE_END]
    return _status(workspace)


@_inlined
def _serve(pool: int, thread: int, workspace: int) -> int:
    block, spins = pool + 8 * op.FIRST_THREAD + thread * _BLOCK, 0
    native.words_at(workspace)[op.BUDGET], native.words_at(workspace)[op.DEADLINE] = 0, op.NEVER
    while spins >= 0:
        if native.atomic_load(block + 8 * op.OFFER) % op.OFFER_BASE:
            spins = _work(pool, thread, workspace)
        elif spins < _SPINS:
            spins += 1 + native.pause()
        else:
            spins = native.atomic_swap(block + 8 * op.ASLEEP, 1)
            # If work came meanwhile, take the flag back; if the caller was quicker, take its wake-up.
            idle = not native.atomic_load(block + 8 * op.OFFER) % op.OFFER_BASE
            if idle or not native.atomic_swap(block + 8 * op.ASLEEP, 0):
                native.call(native.words_at(pool)[op.ACQUIRE], native.words_at(block)[op.LOCK], -1, 0, 0)
    return 0


def _enter(workspace: int) -> int:
    own, mode = native.words_at(workspace), native.get_float_mode()
    native.set_float_mode(native.STEP_MODE)
    if own[op.ENTRY_PLAN]:
        status = _run(own[op.POOL], own[op.ENTRY_PLAN], workspace, mode)
    else:
        status = _serve(own[op.POOL], own[op.THREAD], workspace)
    native.set_float_mode(mode)
    return status


def module() -> str:
    """IR that exports `enter(workspace)`, which runs a plan and gives its status, or else serves for ever.

    The rest comes in the workspace, since ctypes takes longer to pass an argument than Python takes to store a word.
    """
    entry = numba.cfunc(numba.int64(numba.int64), error_model="numpy", _nrt=False)(_enter)
    text = re.sub(rf'@"?{re.escape(entry.native_name)}"?', "@$.enter", entry.inspect_llvm())
    return text.replace("define linkonce_odr", "define internal")
