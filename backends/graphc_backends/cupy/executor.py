"""The executor: it gives each call a context, keeps variables on the device, and replays one graph for each call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from graphc.errors import GraphcError
from graphc.graph import sizes
from graphc.graph.dtypes import Array
from graphc.program.memory import Buffer, View
from graphc.program.program import Loop
from graphc.runtime import memory
from graphc.runtime.backend import Compilation
from graphc_backends.contexts import Contexts
from graphc_backends.cupy import arrays, discovery, tiers
from graphc_backends.cupy.code import Code, Node, Repeat
from graphc_backends.cupy.device import Device, Memory
from graphc_backends.cupy.device_variables import device_variable
from graphc_backends.cupy.plan import Action, Pause, Plan
from graphc_backends.cupy.self_check import SelfCheck
from graphc_kernels.cuda import tuning
from graphc_kernels.cuda.target import blocks_of
from graphc_kernels.cuda.writer import STATUS

_ALIGNMENT = 256


class Executor:
    precisions = ("float32", "tf32", "bfloat16")
    convert = staticmethod(arrays.convert)

    def __init__(self, step: Compilation) -> None:
        self.device = device = discovery.device()
        self.code = Code(step.program, device.target, step.precision)
        self.kernels = device.load(self.code.text, {each.name: each.shared_bytes for each in self.code.routines})
        for repeat in self.code.repeats:
            self._require_residence(repeat)
        with device.lock:
            variables = step.program.variables
            self.device_variables = [(variable, device_variable(device, variable)) for variable in variables]
            self.updated = [(variable, device_variable(device, variable)) for variable in step.updates]
            self.fixed = {buffer: device_variable(device, variable).memory for variable, buffer in variables.items()}
            self.fixed |= {buffer: self._constant(buffer) for buffer in self.code.buffers if buffer.role == "constant"}
        self.contexts = Contexts(functools.partial(Context, device))
        self.passed: set[str] = set()
        self.too_wide: set[Repeat] = set()

    @staticmethod
    def device_name() -> str:
        return discovery.device().name

    def _require_residence(self, repeat: Repeat) -> None:
        """Blocks that wait for each other must all be running, and a plan has one for each processor."""
        routine = repeat.routine
        if routine is not None:
            room = self.device.resident_blocks(self.kernels[routine.name], routine.shared_bytes)
            if room < self.device.target.processors:
                repeat.obstacle = "this GPU cannot hold its persistent kernel"

    def _constant(self, buffer: Buffer) -> Memory:
        assert buffer.tensor is not None
        array = np.ascontiguousarray(buffer.tensor.attrs["data"].array)
        block = self.device.allocate(array.nbytes)
        self.device.upload(block.address, array)
        return block

    def bind(self, bound: Mapping[str, int]) -> Call:
        return Call(self, bound)

    def notes(self) -> dict[Loop, str]:
        return {repeat.loop: tiers.note(repeat, repeat in self.too_wide) for repeat in self.code.repeats}

    def source(self) -> str:
        return self.code.text


class Context:
    """What belongs to one running call: an arena, a staging area, and each binding's graphs for those addresses."""

    needed_at = 0

    def __init__(self, device: Device, size: int) -> None:
        self.size, self.arena = size, device.allocate(size)
        self.staging: Array = np.empty(0, np.uint8)
        self.placements: WeakKeyDictionary[Call, Placement] = WeakKeyDictionary()


def _holds(device: Device, address: int) -> bool:
    flag = np.empty(1, bool)
    device.download(flag, address)
    return bool(flag[0])


class Call:
    """Calls for one binding of the named sizes.

    The arena starts with the inputs, the status words and the outputs, and the staging area mirrors that part.
    So one copy brings in the inputs and clears the status, and one brings back the status and the outputs.
    """

    def __init__(self, executor: Executor, bound: Mapping[str, int]) -> None:
        self.executor, self.device, self.program = executor, executor.device, executor.code.program
        self.value = functools.cache(lambda dim: sizes.evaluate(dim, bound))
        self.offsets: dict[Buffer, int] = {}
        self.staged = 0
        for buffer in [*(x.buffer for x in self.program.inputs), STATUS, *(y.buffer for y in self.program.outputs)]:
            self.offsets[buffer] = self.staged
            self.staged += blocks_of(self.value(buffer.size) * buffer.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
        temporaries, size = executor.code.lifetimes.place(self.value)
        self.offsets |= {buffer: self.staged + offset for buffer, offset in temporaries.items()}
        self.size = self.staged + size

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        contexts = self.executor.contexts
        with self.device.lock:  # freeing memory would spoil another thread's capture
            context = contexts.take(self.size)
        try:
            return (context.placements.get(self) or self._place(context)).run(self.executor, values)
        except BaseException:
            self.device.wait()  # the next call will write to the staging area
            raise
        finally:
            contexts.free.append(context)

    def _place(self, context: Context) -> Placement:
        if self.staged > context.staging.size:
            memory.require_memory(self.staged)
            with self.device.lock:
                context.placements.clear()
                context.staging = self.device.staging(self.staged)
        return context.placements.setdefault(self, Placement(self, context))


class Placement:
    """One binding in one context. It refers to neither, so that dropping either frees its memory at once."""

    def __init__(self, call: Call, context: Context) -> None:
        def mirror(view: View) -> Array:
            shape = tuple(map(call.value, view.shape))
            return np.ndarray(shape, view.buffer.dtype, context.staging, call.offsets[view.buffer])

        executor, self.device, self.program = call.executor, call.device, call.program
        self.arena_address = context.arena.address
        addresses = {buffer: self.arena_address + offset for buffer, offset in call.offsets.items()}
        addresses |= {buffer: block.address for buffer, block in executor.fixed.items()}
        self.inputs, self.outputs = ([*map(mirror, views)] for views in (self.program.inputs, self.program.outputs))
        self.status = mirror(View.whole(STATUS, (STATUS.size,)))
        start = call.offsets[STATUS]
        self.going, self.coming = context.staging[: start + self.status.nbytes], context.staging[start : call.staged]
        self.plan = Plan(executor.code, executor.kernels, call.value, addresses, functools.partial(_holds, self.device))
        self.graphs: list[Callable[[], None]] = []

    def run(self, executor: Executor, values: Sequence[Any]) -> list[Any]:
        executor.too_wide = self.plan.too_wide
        for variable, copy in executor.device_variables:
            if copy.version != variable.version:
                copy.refresh(variable)
        on_host = self._send(values)
        *before, last = self.graphs or self._first_run(executor.passed) or [lambda: None]
        for graph in before:
            graph()
        for variable, copy in executor.updated:
            copy.take_over(variable)
        last()
        return self._receive(on_host)

    def _send(self, values: Sequence[Any]) -> bool:
        """Bring the inputs to the device, and clear its status. True if they all came from the host."""
        addresses = self.plan.addresses
        self.status[...] = 0
        if not any(map(arrays.is_on_gpu, values)):
            for mirror, value in zip(self.inputs, values):
                mirror[...] = value
            self.device.upload(self.arena_address, self.going)
            return True
        self.device.upload(addresses[STATUS], self.status)
        for view, mirror, value in zip(self.program.inputs, self.inputs, values):
            if arrays.is_on_gpu(value):
                self.device.copy_in(addresses[view.buffer], value)
            else:
                mirror[...] = value
                self.device.upload(addresses[view.buffer], mirror)
        return False

    def _first_run(self, passed: set[str]) -> list[Callable[[], None]]:
        """The graphs that this call has yet to run. Unless it made self-checks, they serve later calls too."""
        device, plan, code = self.device, self.plan, self.plan.code
        self_check = SelfCheck(device, plan, passed)
        if self_check.are_due():
            _perform(device, plan, plan.actions(code.compute, {}, self_check.vet))
            return self._capture(code.commit)
        if plan.needs_host or plan.count(code.compute) > tuning.LONGEST_GRAPH:
            self.graphs = [lambda: _perform(device, plan, plan.actions(code.compute, {})), *self._capture(code.commit)]
        else:
            self.graphs = self._capture([*code.compute, *code.commit])
        return self.graphs

    def _capture(self, nodes: Sequence[Node]) -> list[Callable[[], None]]:
        """One graph, or one for each stretch between calls to Python. The commit is never cut."""
        device, plan = self.device, self.plan
        graphs: list[Callable[[], None]] = []
        for pauses, stretch in itertools.groupby(plan.actions(nodes, {}), lambda action: isinstance(action, Pause)):
            part: list[Any] = list(stretch)
            graphs.append(functools.partial(_perform, device, plan, part) if pauses else device.capture(part))
        return graphs

    def _receive(self, on_host: bool) -> list[Any]:
        addresses = self.plan.addresses
        if on_host:
            self.device.download(self.coming, addresses[STATUS])
            results = [mirror.copy() for mirror in self.outputs]
        else:
            places = zip(self.program.outputs, self.outputs)
            results = [self.device.copy_out(addresses[y.buffer], like.shape, like.dtype) for y, like in places]
            self.device.download(self.status, addresses[STATUS])
        _raise_failure(self.plan.code, self.status)
        return results


def _perform(device: Device, plan: Plan, actions: Iterable[Action]) -> None:
    """One launch at a time, so that Ctrl-C or a failed check can stop a long loop."""
    for count, action in enumerate(actions, 1):
        if isinstance(action, Pause) or not count % tuning.LAUNCHES_PER_CHECK:
            status = np.empty(int(STATUS.size), STATUS.dtype)
            device.download(status, plan.addresses[STATUS])
            _raise_failure(plan.code, status)
        if isinstance(action, Pause):
            _call_python(device, action)
        else:
            device.run(action)


def _call_python(device: Device, pause: Pause) -> None:
    call, places = pause
    inputs = [np.empty(shape, view.buffer.dtype) for view, (_, shape) in zip(call.inputs, places)]
    for array, (address, _) in zip(inputs, places):
        device.download(array, address)
    addresses, shapes = zip(*places[len(inputs) :])
    for address, view, result in zip(addresses, call.outputs, call.function(shapes, *inputs)):
        device.upload(address, np.array(result, view.buffer.dtype, order="C"))


def _raise_failure(code: Code, status: Array) -> None:
    failure, value, limit, stalled = status.tolist()
    if stalled:
        raise GraphcError(
            "the blocks of a persistent kernel waited for each other in vain, so this step was not applied: "
            "check that no other program is holding part of the GPU"
        )
    if failure:
        raise code.failures[failure - 1].exception(value, limit)
