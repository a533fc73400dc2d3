"""The executor: it owns the arena, keeps variables on the device, and replays one graph for each call."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.errors import GraphcError
from graphc.graph import sizes
from graphc.graph.dtypes import Array
from graphc.graph.variable import lock
from graphc.program.memory import Buffer, View
from graphc.program.program import Loop
from graphc.runtime import memory
from graphc.runtime.backend import Compilation
from graphc_backends.cupy import arrays, discovery, tiers
from graphc_backends.cupy.code import Code, Repeat
from graphc_backends.cupy.device import Device, Memory
from graphc_backends.cupy.device_variables import device_variable
from graphc_backends.cupy.plan import Action, Pause, Plan
from graphc_backends.cupy.self_check import SelfCheck
from graphc_kernels.cuda.target import blocks_of
from graphc_kernels.cuda.writer import STATUS

_ALIGNMENT = 256
_LONGEST_GRAPH = 50_000  # launches; beyond it a graph would take more memory than the data, so they are made afresh
_NO_MEMORY = Memory(0, 0, None)
_NO_ARRAY: Array = np.empty(0, np.uint8)


class Executor:
    precisions = ("float32", "tf32", "bfloat16")
    convert = staticmethod(arrays.convert)

    def __init__(self, step: Compilation) -> None:
        self.device = device = discovery.device()
        self.code = Code(step.program, device.target, step.precision)
        self.kernels = device.load(self.code.text, {each.name: each.shared_bytes for each in self.code.routines})
        for repeat in self.code.repeats:
            self._require_residence(repeat)
        with lock:  # another thread may be capturing, and would record these copies
            variables = step.program.variables
            self.device_variables = [(variable, device_variable(device, variable)) for variable in variables]
            self.updated = [(variable, device_variable(device, variable)) for variable in step.updates]
            self.fixed = {buffer: device_variable(device, variable).memory for variable, buffer in variables.items()}
            self.fixed |= {buffer: self._constant(buffer) for buffer in self.code.buffers if buffer.role == "constant"}
        self.arena, self.staging = _NO_MEMORY, _NO_ARRAY
        self.calls: weakref.WeakSet[Call] = weakref.WeakSet()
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

    def reserve(self, size: int, staged: int) -> None:
        """One arena serves all bindings, so memory stays at what the largest needs."""
        if size > self.arena.size or staged > self.staging.size:
            for call in self.calls:
                call.forget()
        if size > self.arena.size:
            self.arena = _NO_MEMORY  # first, so that both need not fit
            self.arena = self.device.allocate(size)
        if staged > self.staging.size:
            memory.require_memory(staged)
            self.staging = self.device.staging(staged)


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
        self.forget()
        executor.reserve(self.size, self.staged)
        executor.calls.add(self)

    def forget(self) -> None:
        """Drop all that holds an address in the arena or the staging area."""
        self.plan: Plan | None = None
        self.graphs: list[Callable[[], None]] = []
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []
        self.status = self.going = self.coming = _NO_ARRAY

    def _place(self) -> Plan:
        executor = self.executor
        executor.reserve(self.size, self.staged)
        addresses = {buffer: executor.arena.address + offset for buffer, offset in self.offsets.items()}
        addresses |= {buffer: block.address for buffer, block in executor.fixed.items()}
        self.inputs, self.outputs = ([*map(self._mirror, x)] for x in (self.program.inputs, self.program.outputs))
        self.status = self._mirror(View.whole(STATUS, (STATUS.size,)))
        start = self.offsets[STATUS]
        self.going, self.coming = executor.staging[: start + self.status.nbytes], executor.staging[start : self.staged]
        self.plan = Plan(executor.code, executor.kernels, self.value, addresses, functools.partial(_holds, self.device))
        return self.plan

    def _mirror(self, view: View) -> Array:
        shape = tuple(map(self.value, view.shape))
        return np.ndarray(shape, view.buffer.dtype, self.executor.staging, self.offsets[view.buffer])

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        executor, plan = self.executor, self.plan or self._place()
        executor.too_wide = plan.too_wide
        try:
            on_host = self._send(plan, values)
            if not self.graphs:
                self._first_run(plan)
            else:
                self._replay()
            return self._receive(plan, on_host)
        except BaseException:
            self.device.wait()  # the next call will write to the staging area
            raise

    def _send(self, plan: Plan, values: Sequence[Any]) -> bool:
        """Bring the device up to date. True if all the inputs came from the host."""
        for variable, copy in self.executor.device_variables:
            if copy.version != variable.version:
                copy.refresh(variable)
        self.status[...] = 0
        if not any(map(arrays.is_on_gpu, values)):
            for mirror, value in zip(self.inputs, values):
                mirror[...] = value
            self.device.upload(self.executor.arena.address, self.going)
            return True
        self.device.upload(plan.addresses[STATUS], self.status)
        for view, mirror, value in zip(self.program.inputs, self.inputs, values):
            if arrays.is_on_gpu(value):
                self.device.copy_in(plan.addresses[view.buffer], value)
            else:
                mirror[...] = value
                self.device.upload(plan.addresses[view.buffer], mirror)
        return False

    def _first_run(self, plan: Plan) -> None:
        code, trials = self.executor.code, SelfCheck(self.device, plan, self.executor.passed)
        if trials.are_due():
            self._perform(plan, plan.actions(code.compute, {}, trials.vet))
            self._replay(self._capture(plan, plan.actions(code.commit, {})))
        elif plan.needs_host or plan.count(code.compute) > _LONGEST_GRAPH:
            commit = self._capture(plan, plan.actions(code.commit, {}))
            self.graphs = [lambda: self._perform(plan, plan.actions(code.compute, {})), *commit]
            self._replay()
        else:
            self.graphs = self._capture(plan, plan.actions([*code.compute, *code.commit], {}))
            self._replay()

    def _capture(self, plan: Plan, actions: Iterable[Action]) -> list[Callable[[], None]]:
        """One graph, or one for each stretch between calls to Python. The commit is never cut."""
        graphs: list[Callable[[], None]] = []
        for pauses, stretch in itertools.groupby(actions, lambda action: isinstance(action, Pause)):
            part: list[Any] = list(stretch)
            graphs.append(functools.partial(self._perform, plan, part) if pauses else self.device.capture(part))
        return graphs

    def _replay(self, graphs: Sequence[Callable[[], None]] | None = None) -> None:
        *before, last = (self.graphs if graphs is None else graphs) or [lambda: None]
        for graph in before:
            graph()
        for variable, copy in self.executor.updated:
            copy.take_over(variable)
        last()

    def _perform(self, plan: Plan, actions: Iterable[Action]) -> None:
        for action in actions:
            if isinstance(action, Pause):
                self._call_python(plan, action)
            else:
                self.device.run(action)

    def _call_python(self, plan: Plan, pause: Pause) -> None:
        self.device.download(self.status, plan.addresses[STATUS])
        self._raise_failure()
        call, places = pause
        inputs = [np.empty(shape, view.buffer.dtype) for view, (_, shape) in zip(call.inputs, places)]
        for array, (address, _) in zip(inputs, places):
            self.device.download(array, address)
        addresses, shapes = zip(*places[len(inputs) :])
        for address, view, result in zip(addresses, call.outputs, call.function(shapes, *inputs)):
            self.device.upload(address, np.array(result, view.buffer.dtype, order="C"))

    def _receive(self, plan: Plan, on_host: bool) -> list[Any]:
        if on_host:
            self.device.download(self.coming, plan.addresses[STATUS])
            results = [mirror.copy() for mirror in self.outputs]
        else:
            places = zip(self.program.outputs, self.outputs)
            results = [self.device.copy_out(plan.addresses[y.buffer], like.shape, like.dtype) for y, like in places]
            self.device.download(self.status, plan.addresses[STATUS])
        self._raise_failure()
        return results

    def _raise_failure(self) -> None:
        failure, value, limit, stalled = self.status.tolist()
        if stalled:
            raise GraphcError(
                "the blocks of a persistent kernel waited for each other in vain, so this step was not applied: "
                "check that no other program is holding part of the GPU"
            )
        if failure:
            raise self.executor.code.failures[failure - 1].exception(value, limit)
