"""What a thread is in the middle of while it makes nodes: whose line, and inside which loops."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from graphc.graph.tensor import Tensor

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_APPLICATIONS = (_PACKAGE + "charlm", _PACKAGE + "cli")  # they use graphc as any user does


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class _Context(threading.local):
    def __init__(self) -> None:
        self.derived_from: Source | None = None  # set while the compiler, not the user, makes nodes
        self.open_scopes: list[Tensor] = []  # an argument of each body being traced, outermost first
        self.steps: list[Tensor] = []  # the step index of each scan being traced, which random draws depend on
        self.maps = 0  # how many of those scans are a `vmap`


current = _Context()


def user_line() -> Source:
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def _is_library(file: str) -> bool:
    """Whether a file is not the user's. Nor is functools, whose `cached_property` runs between two of our frames."""
    return (file.startswith(_PACKAGE) and not file.startswith(_APPLICATIONS)) or file == functools.__file__


@contextmanager
def deriving(source: Source) -> Iterator[None]:
    """Nodes made inside keep `source` as their line."""
    before, current.derived_from = current.derived_from, source
    try:
        yield
    finally:
        current.derived_from = before


@contextmanager
def tracing(argument: Tensor) -> Iterator[None]:
    """Tensors that depend on the scope of `argument` may be used inside, and only there."""
    current.open_scopes.append(argument)
    try:
        yield
    finally:
        current.open_scopes.pop()


@contextmanager
def at_step(index: Tensor) -> Iterator[None]:
    current.steps.append(index)
    try:
        yield
    finally:
        current.steps.pop()


@contextmanager
def mapping() -> Iterator[None]:
    """Inside, a condition may differ from lane to lane."""
    current.maps += 1
    try:
        yield
    finally:
        current.maps -= 1
