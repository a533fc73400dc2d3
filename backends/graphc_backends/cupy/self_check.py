"""Trying a persistent kernel against the same loop run launch by launch, before anything is trained with it."""

import contextlib
import warnings
from collections.abc import Iterable

import numpy as np

from graphc.graph.dtypes import FLOAT32, Array
from graphc.program.explain import lines_of
from graphc.program.memory import Buffer
from graphc_backends import cache
from graphc_backends.cupy import tiers
from graphc_backends.cupy.code import Repeat
from graphc_backends.cupy.device import Device
from graphc_backends.cupy.plan import Action, Counters, Pause, Plan
from graphc_kernels.cuda.writer import STATUS

_STEPS = 4  # enough to use each place of a carry twice; over many, a sound kernel's rounding can grow without bound
_RUNS = 2  # a race need not show every time
_TOLERANCES = {"float32": 2e-4, "tf32": 1e-2, "bfloat16": 5e-2}  # of the largest value in a buffer
_FLOAT64_TOLERANCE = 1e-10

Snapshot = dict[Buffer, Array]


class _NotProved(Exception):
    """Keeps a verdict out of the cache."""


class SelfCheck:
    """A kernel that passes is remembered in the compile cache, for this device and this sharing of rows."""

    def __init__(self, device: Device, plan: Plan, passed: set[str]) -> None:
        self.device, self.plan, self.passed = device, plan, passed
        self.tried: set[Repeat] = set()

    def _key(self, repeat: Repeat) -> str:
        assert repeat.kernel and repeat.routine
        code, value = self.plan.code, self.plan.value
        rows, steps = tiers.block_groups(repeat.kernel, code.target, value)[1], min(_STEPS, value(repeat.loop.length))
        return cache.key_of("self check", self.device.fingerprint, code.digest, repeat.routine.name, rows, steps)

    def are_due(self) -> bool:
        """Whether any persistent kernel is not known to be sound."""
        repeats = filter(self.plan.is_persistent, self.plan.code.repeats)
        return not all(self._remember(self._key(repeat), False) for repeat in repeats)

    def _remember(self, key: str, sound: bool) -> bool:
        def verdict() -> bytes:
            if not sound:
                raise _NotProved
            return b"sound"

        if key not in self.passed:
            with contextlib.suppress(_NotProved):
                cache.cached(key, verdict)
                self.passed.add(key)
        return key in self.passed

    def vet(self, repeat: Repeat, counters: Counters) -> None:
        """Try the loop on what memory holds now, and leave that as it was."""
        key = self._key(repeat)
        if repeat in self.tried or self._remember(key, False):
            return
        self.tried.add(repeat)
        roots = (access.view.buffer.root for access in repeat.loop.accesses() if access.writes)
        before = {buffer: self._read(buffer) for buffer in {STATUS, *roots} if buffer.role != "local"}
        expected = self._outcome(self.plan.unrolled(repeat, counters, _STEPS), before)
        runs = (self._outcome(self.plan.persistent(repeat, counters, _STEPS), before) for _ in range(_RUNS))
        if not all(self._matches(before, expected, found) for found in runs):
            self._reject(repeat)
        elif not expected.pop(STATUS).any() and any(_is_telling(before[each], expected[each]) for each in expected):
            self._remember(key, True)

    def _matches(self, before: Snapshot, expected: Snapshot, found: Snapshot) -> bool:
        (failed, *_), (also_failed, *_, stalled) = expected[STATUS], found.pop(STATUS)
        narrow = any(buffer.dtype == FLOAT32 for buffer in found)  # float64 totals of float32 terms are no better
        tolerance = _TOLERANCES[self.plan.code.precision] if narrow else _FLOAT64_TOLERANCE
        agree = all(_agree(before[each], expected[each], found[each], tolerance) for each in found)
        return agree and bool(failed) == bool(also_failed) and not stalled

    def _read(self, buffer: Buffer) -> Array:
        array = np.empty(self.plan.value(buffer.size), buffer.dtype)
        self.device.download(array, self.plan.addresses[buffer])
        return array

    def _outcome(self, actions: Iterable[Action], before: Snapshot) -> Snapshot:
        """Each buffer after the actions, which are then undone."""
        for action in actions:
            assert not isinstance(action, Pause)
            self.device.run(action)
        after = {buffer: self._read(buffer) for buffer in before}
        for buffer, old in before.items():
            self.device.upload(self.plan.addresses[buffer], old)
        return after

    def _reject(self, repeat: Repeat) -> None:
        repeat.obstacle = "its persistent kernel gave other results on this GPU"
        warnings.warn(
            f"the persistent kernel for the loop at {lines_of(repeat.loop)} gave other results than plain launches "
            f"on this GPU ({self.device.name}), so the loop runs as plain launches, which is slower",
            RuntimeWarning,
            stacklevel=2,
        )


def _written(before: Array, after: Array) -> Array:
    """Where a buffer has changed. The rest of it holds leftovers."""
    bits = f"u{before.itemsize}"
    changed: Array = before.view(bits) != after.view(bits)
    return changed


def _agree(before: Array, expected: Array, found: Array, tolerance: float) -> bool:
    written = _written(before, expected) | _written(before, found)
    expected, found = expected[written], found[written]
    if expected.dtype.kind != "f":
        return np.array_equal(expected, found)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    with np.errstate(all="ignore"):
        return np.allclose(found, expected, 0, tolerance * scale, equal_nan=True)


def _is_telling(before: Array, after: Array) -> bool:
    """A kernel that agrees only on zeros and NaN has not been tried."""
    return bool(np.any(_written(before, after) & np.isfinite(after) & (after != 0)))
