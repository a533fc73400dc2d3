"""Read-write locks on variables, so that calls overlap unless one updates what another uses.

All of a call's variables are claimed at once, as one entry in a queue. So there is no order of locks to get wrong,
and a lone call costs the same however many it has. A claim waits for those that conflict with it, first come first
served. There is no mutex, which Ctrl-C or a fork could leave locked: as in Dekker's algorithm, a claim declares
itself running and then looks for others, so of two that conflict at least one sees the other, and backs off.

A call that is paused in a `host_call` has written nothing yet, so it lets others read what it is going to update.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from queue import Empty, SimpleQueue
from threading import get_ident
from time import monotonic
from typing import Any, TypeVar

from graphc.errors import GraphcError

T = TypeVar("T")

_RECHECK_SECONDS = 0.002  # the end of a claim wakes those that wait for it, but any other change takes this long
_STALLED_SECONDS = 10.0  # a host_call that waits this long for a thread is taken to be waiting for the one it blocks
_RUNNING, _PAUSED, _RESUMING, _QUEUED = range(4)
_WAITING = (_RESUMING, _QUEUED)


class Access:
    """The variables that something reads, and those that it writes."""

    def __init__(self, reads: Iterable[Hashable] = (), writes: Iterable[Hashable] = ()) -> None:
        self.writes = frozenset(writes)
        self.uses = self.writes.union(reads)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` while holding the variables. Ctrl-C could skip the exit of a context manager."""
        if not self.uses:
            return function(*arguments)
        claim = _Claim()
        claim.access, claim.thread = self, get_ident()
        try:
            _claims[claim] = None
            if len(_claims) > 1:
                _wait(claim, _QUEUED)
            return function(*arguments)
        finally:
            del _claims[claim]
            if _claims:
                _wake(claim)

    def changes(self, other: Access) -> bool:
        """Whether this writes something that `other` uses."""
        return bool(self.writes) if other is _EVERYTHING else not self.writes.isdisjoint(other.uses)

    def conflicts(self, other: Access) -> bool:
        return self.changes(other) or other.changes(self)


class _Claim:
    """One use of an Access. The defaults are here, and not in an `__init__`, to keep a short call short."""

    access: Access
    thread: int
    state = _RUNNING
    arrived = -math.inf  # the time, noted only if there were other claims
    paused_at = math.inf
    blocker: _Claim | None = None
    wakeups: SimpleQueue[None]


_claims: dict[_Claim, None] = {}  # in order of arrival
_EVERYTHING = Access()  # reads every variable


def paused(function: Callable[..., T], *arguments: Any) -> T:
    """Run a user's function in the middle of this thread's call. Meanwhile its variables may be read, not written."""
    own = [claim for claim in list(_claims) if claim.thread == get_ident() and claim.state == _RUNNING]
    try:
        for claim in own:
            claim.paused_at, claim.state = monotonic(), _PAUSED
        return function(*arguments)
    finally:
        for claim in own:
            _wait(claim, _RESUMING)


def _wait(claim: _Claim, state: int) -> None:
    """Return once `claim` is running. Until then it is in `state`."""
    claim.arrived = monotonic() if state == _QUEUED else claim.arrived
    while True:
        claim.state = _RUNNING
        blocker = next(iter(_holders(claim)), None) or (_ahead(claim) if state == _QUEUED else None)
        if blocker is None:
            return
        claim.state, claim.wakeups, claim.blocker = state, SimpleQueue(), blocker
        _require_progress(claim)
        if blocker in _claims:
            with contextlib.suppress(Empty):
                claim.wakeups.get(timeout=_RECHECK_SECONDS)


def _wake(ended: _Claim) -> None:
    for claim in list(_claims):
        if claim.blocker is ended:
            claim.wakeups.put(None)


def _holders(claim: _Claim) -> list[_Claim]:
    """The claims that hold a variable in a way that keeps `claim` from running."""
    return [other for other in list(_claims) if other is not claim and _excludes(other, claim)]


def _excludes(holder: _Claim, claim: _Claim) -> bool:
    if (state := holder.state) == _QUEUED:
        return False
    overwrites = claim.access.changes(holder.access)
    if holder.thread == claim.thread:  # a running call commits its own updates through a claim of their own
        return overwrites and (state != _RUNNING or not claim.access.writes <= holder.access.writes)
    if claim.paused_at < math.inf:  # it is resuming, and has never let go of what it reads
        return overwrites
    # A brief pause lets nobody in: a call would have to wait for a reader at each `debug.print`.
    admits_readers = state != _RUNNING and monotonic() - holder.paused_at > _RECHECK_SECONDS
    return overwrites or (not admits_readers and holder.access.changes(claim.access))


def _ahead(claim: _Claim) -> _Claim | None:
    """The last waiting claim that came before `claim`, and that it must not overtake."""
    queue = list(_claims)
    earlier = queue[: queue.index(claim)]
    if any(other.thread == claim.thread for other in earlier):  # the others may be waiting for that one
        return None
    for other in reversed(earlier):
        if other.state in _WAITING and other.access.conflicts(claim.access) and not _is_held_up(other):
            return other
    return None


def _is_held_up(claim: _Claim) -> bool:
    """Whether `claim` waits for a host_call, which may in turn be waiting for a later claim. That may then overtake.

    A call that has itself overtaken `claim` gets as long again as `claim` had waited. So nobody waits for ever.
    """
    now, since = monotonic(), claim.paused_at if claim.state == _RESUMING else claim.arrived
    stopped = (other for other in _holders(claim) if other.state in (_PAUSED, _RESUMING))
    return any(now - other.arrived > other.arrived - since for other in stopped)


def _require_progress(claim: _Claim) -> None:
    """Raise if `claim` waits, through any number of other threads, for its own thread."""
    waiting = {other.thread: other for other in list(_claims) if other.state in _WAITING}
    pending = [claim]
    for waiter in pending:
        for holder in _holders(waiter):
            following = waiting.get(holder.thread)
            if holder is following and not (holder.paused_at < math.inf and waiter.access.changes(holder.access)):
                continue  # it only seems to be running, while it looks for others again
            if holder.thread == claim.thread or _is_stalled(holder):
                shared = waiter.access.writes & holder.access.uses or holder.access.writes & waiter.access.uses
                raise GraphcError(
                    f"this would deadlock: it needs {next(iter(shared), 'every variable')!r}, which is held by a call "
                    "that is waiting for this to end. A host_call or a signal handler may read the variables of the "
                    "call that it runs in, but neither it nor a thread that it waits for can change them"
                )
            if following is not None and following not in pending:
                pending.append(following)


def _is_stalled(claim: _Claim) -> bool:
    """Whether a host_call has long been in `Thread.join`, `Future.result` or the like. For whom, Python cannot say."""
    if claim.state != _PAUSED or monotonic() - claim.paused_at < _STALLED_SECONDS:
        return False
    frame = sys._current_frames().get(claim.thread)
    return frame is not None and frame.f_globals is vars(threading)


def _before_fork() -> None:
    """Wait for the updates that are under way, so that a child never sees half a step."""
    claim = _Claim()
    claim.access, claim.thread = _EVERYTHING, get_ident()
    _claims[claim] = None
    _wait(claim, _QUEUED)


def _after_fork(in_child: bool) -> None:
    for claim in list(_claims):
        if claim.access is _EVERYTHING if claim.thread == get_ident() else in_child:
            del _claims[claim]


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)
