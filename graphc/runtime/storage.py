"""Saving and loading variables, as safetensors files."""

import glob
import importlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from graphc.errors import GraphcError, ShapeError
from graphc.graph import dtypes
from graphc.graph.dtypes import Array
from graphc.graph.locks import Access
from graphc.graph.naming import Name, Role
from graphc.graph.variable import Variable, assign_together
from graphc.runtime import matching

FORMAT = "1"
_FORMAT_KEY = "graphc.format"
_JSON_KEY = "graphc.json"  # safetensors holds only strings, so all other metadata goes here
_NOTES_KEY = "graphc.notes"  # for each variable: its base name, its role and its own note
_ABANDONED_SECONDS = 3600

PathLike = str | os.PathLike[str]


def save(path: PathLike, variables: Mapping[str, Variable], metadata: Mapping[str, Any] | None = None) -> None:
    """Write the variables, and metadata that JSON can hold. `path` is replaced whole or not at all."""
    write(path, variables, metadata or {}, {})


def write(
    path: PathLike, variables: Mapping[str, Variable], metadata: Mapping[str, Any], extra: Mapping[str, Array]
) -> None:
    """As `save`, with `extra` arrays that are no variable's."""
    _require_variables(variables)
    header = _encoded(metadata)

    def encode() -> bytes:
        header[_NOTES_KEY] = json.dumps({name: _note(name, each) for name, each in variables.items()})
        arrays = {str(name): each.current() for name, each in variables.items()}
        return safetensors.numpy.save({**arrays, **extra}, header)

    write_atomically(path, Access(reads=variables.values()).run(encode))


def _note(name: str, variable: Variable) -> dict[str, Any]:
    note = {"own": variable.note()} | ({"base": name.base, "role": name.role()} if isinstance(name, Name) else {})
    return {key: value for key, value in note.items() if value is not None}


def load(path: PathLike, variables: Mapping[str, Variable], strict: bool = True) -> dict[str, Any]:
    """Set the variables from a file, and return its metadata. Nothing changes unless everything fits.

    `strict=False` passes over the names that only one side has.
    """
    _require_variables(variables)
    contents = read(path, with_arrays=strict or bool(variables))
    assign_together(contents.values_for(variables, strict))
    return contents.metadata


@dataclass(frozen=True)
class Contents:
    """What a file holds. `notes` is None in a file of another program, or of graphc 0.1.0."""

    path: PathLike
    arrays: dict[str, Array]
    metadata: dict[str, Any]
    notes: dict[str, dict[str, Any]] | None

    def split(self, prefix: str) -> tuple["Contents", "Contents"]:
        """The arrays whose names start with `prefix`, without it; and the others."""
        inside = {name.removeprefix(prefix): x for name, x in self.arrays.items() if name.startswith(prefix)}
        outside = {name: x for name, x in self.arrays.items() if not name.startswith(prefix)}
        return replace(self, arrays=inside), replace(self, arrays=outside)

    def values_for(self, variables: Mapping[str, Variable], strict: bool) -> dict[Variable, Array]:
        """What each variable is to be set to."""
        arrays, notes = dict(self.arrays), self.notes or {}
        if self.notes is None:
            for migrate in filter(None, {each.migration() for each in variables.values()}):
                migrate(arrays, variables)
        sources = matching.sources(variables, [_entry(name, arrays, notes) for name in arrays], strict, self.path)
        missing, extra = sorted({*variables} - {*sources}), sorted({*arrays} - {*sources.values()})
        if (strict and (missing or extra)) or (variables and not sources):
            raise _mismatch(self.path, missing, extra, bool(sources))
        fitted = {n: _fitted(arrays[at], variables[n], f"{at!r} in {self.path}") for n, at in sorted(sources.items())}
        own = {name: notes.get(source, {}).get("own") for name, source in sources.items()}
        return {variables[name]: variables[name].restored(array, own[name]) for name, array in fitted.items()}


def _entry(name: str, arrays: Mapping[str, Array], notes: Mapping[str, Mapping[str, Any]]) -> matching.Entry:
    note, unnumbered = notes.get(name, {}), re.sub(r"_\d+$", "", name)
    base = note.get("base", unnumbered if unnumbered in arrays else name)
    return matching.Entry(name, base, arrays[name].shape, Role(*note["role"]) if "role" in note else None)


def read(path: PathLike, with_arrays: bool = True) -> Contents:
    with _opened(path) as file:
        header = file.metadata() or {}
        notes = json.loads(header.pop(_NOTES_KEY, "null"))
        metadata = _decoded(header, path)
        names = file.keys() if with_arrays else []
        return Contents(path, {name: _array(file, name) for name in names}, metadata, notes)


def _array(file: Any, name: str) -> Array:
    if file.get_slice(name).get_dtype() != "BF16":
        return np.asarray(file.get_tensor(name))
    importlib.import_module("ml_dtypes")  # registers bfloat16 with NumPy
    return np.asarray(file.get_tensor(name), np.float32)


def write_atomically(path: PathLike, data: bytes) -> None:
    """A full disk, a kill or a power cut leaves either the old file or the new one."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name[:40]}.{os.urandom(4).hex()}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb") as file:
            if target.is_file():
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise GraphcError(f"cannot save {path}: {error.strerror}. Any earlier file there is unchanged") from None
    finally:
        with suppress(OSError):
            partial.unlink()
    _remove_abandoned(target)


def _remove_abandoned(target: Path) -> None:
    """What killed saves of `target` left. A recent file may belong to a save that is still going on."""
    with suppress(OSError):
        for partial in target.parent.glob(f".{glob.escape(target.name[:40])}.{'[0-9a-f]' * 8}.partial"):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def _require_variables(variables: Any) -> None:
    if not isinstance(variables, Mapping):
        raise GraphcError(f"expected a dict from name to variable, such as `.variables`, but got {variables!r:.60}")
    for name, each in variables.items():
        if not isinstance(name, str) or not isinstance(each, Variable) or name == "__metadata__":
            raise GraphcError(f"expected a dict from name to variable, but it holds {name!r}: {each!r:.60}")


def _encoded(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise GraphcError(f"metadata must be a dict whose keys are strings, but got {metadata!r:.60}")
    reserved = (_FORMAT_KEY, _JSON_KEY, _NOTES_KEY)
    plain = {key: value for key, value in metadata.items() if isinstance(value, str) and key not in reserved}
    try:
        rest = json.dumps({key: value for key, value in metadata.items() if key not in plain}, default=_listed)
    except (TypeError, ValueError) as error:
        raise GraphcError(f"metadata must be something that JSON can hold: {error}") from None
    return plain | {_FORMAT_KEY: FORMAT, _JSON_KEY: rest}


def _listed(value: Any) -> Any:
    """The JSON form of a NumPy scalar or array, such as a loss that a step returned."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r:.60} is not")
    return value.tolist()


def _decoded(header: dict[str, str], path: PathLike) -> dict[str, Any]:
    version = header.pop(_FORMAT_KEY, FORMAT)  # other programs' files have none
    if version != FORMAT:
        raise GraphcError(f"{path} has format version {version}, but this graphc reads version {FORMAT}: upgrade it")
    rest = json.loads(header.pop(_JSON_KEY, "{}"))
    return {**header, **rest}


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    try:
        with open(path, "rb"), safetensors.safe_open(path, framework="numpy") as file:  # `open` has clearer errors
            yield file
    except GraphcError:
        raise
    except OSError as error:
        raise GraphcError(f"cannot load {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise GraphcError(f"{path} is damaged, or is not a safetensors file that NumPy can read: {error}") from None


def _mismatch(path: PathLike, missing: list[str], extra: list[str], partly: bool) -> GraphcError:
    problems = [f"{what} {_some(names)}" for what, names in (("it lacks", missing), ("it also has", extra)) if names]
    hint = " (strict=False loads the names that match)" if partly else ""
    return GraphcError(f"{path} does not match these variables: {'; '.join(problems)}{hint}")


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _fitted(array: Array, variable: Variable, what: str) -> Array:
    if array.shape != variable.shape:
        raise ShapeError(f"{what} has the shape {array.shape}, but the variable has {variable.shape}")
    return dtypes.convert(array, variable.dtype, f"the variable for {what}")
