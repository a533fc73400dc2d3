"""Finding a cell by its name, or as `file.py:Name`."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import graphc as gx
from graphc.errors import GraphcError

BUILT_IN = {"lstm": gx.nn.LSTMCell, "gru": gx.nn.GRUCell, "rnn": gx.nn.RNNCell, "lnlstm": gx.nn.LayerNormLSTMCell}


def split(cell: str) -> tuple[Path | None, str]:
    """The absolute path of a user's file, if there is one, and the name."""
    file, _, name = cell.rpartition(":")
    return Path(os.path.realpath(file)) if file else None, name


def absolute(cell: str) -> str:
    path, name = split(cell)
    return cell if path is None else f"{path}:{name}"


def stamp(cell: str) -> str | None:
    """Identifies a user's file as it is now, by facts that a copy or an archive cannot bring along."""
    path, _ = split(cell)
    if path is None or not path.is_file():
        return None
    status = path.stat()
    return f"{status.st_ino}:{status.st_ctime_ns}"


def find(cell: str) -> Any:
    path, name = split(cell)
    if path is None:
        if cell not in BUILT_IN:
            raise GraphcError(f"--cell must be one of {', '.join(BUILT_IN)} or file.py:Name, but got {cell}")
        return BUILT_IN[cell]
    spec = importlib.util.spec_from_file_location("graphc_user_cell", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise GraphcError(f"--cell names {path}, but there is no such .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, the files beside it can be imported
    try:
        with blamed(cell):
            spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
    if not hasattr(module, name):
        raise GraphcError(f"{path} defines no {name!r}")
    return getattr(module, name)


@contextmanager
def blamed(cell: str) -> Iterator[None]:
    """A fault in a user's cell becomes one error that gives its line."""
    path, name = split(cell)
    try:
        yield
    except Exception as error:
        if path is None:
            raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise GraphcError(f"the cell {name} failed ({place}): {type(error).__name__}: {error}") from error
