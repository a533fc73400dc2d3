"""Saving and loading variables, as safetensors files."""

import glob
import json
import os
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from graphc.errors import GraphcError, ShapeError
from graphc.graph import dtypes
from graphc.graph.dtypes import Array
from graphc.graph.variable import Variable, assign_together, lock

FORMAT = "1"
_FORMAT_KEY = "graphc.format"
_JSON_KEY = "graphc.json"  # safetensors holds only strings, so all other metadata goes here
_ABANDONED_SECONDS = 3600

PathLike = str | os.PathLike[str]


def save(path: PathLike, variables: Mapping[str, Variable], metadata: Mapping[str, Any] | None = None) -> None:
    """Write the variables, and metadata that JSON can hold. `path` is replaced whole or not at all."""
    _require_variables(variables)
    header = _encoded(metadata or {})
    with lock:
        data = safetensors.numpy.save({name: each.current() for name, each in variables.items()}, header)
    write_atomically(path, data)


def load(path: PathLike, variables: Mapping[str, Variable], strict: bool = True) -> dict[str, Any]:
    """Set the variables from a file, and return its metadata. Nothing changes unless everything fits.

    `strict=False` passes over the names that only one side has.
    """
    _require_variables(variables)
    with _opened(path) as file:
        metadata = _decoded(file.metadata() or {}, path)
        names = _shared_names(variables, file.keys(), strict, path)
        arrays = {name: _fitted(file.get_tensor(name), variables[name], f"{name!r} in {path}") for name in names}
    assign_together({variables[name]: array for name, array in arrays.items()})
    return metadata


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
    plain = {k: v for k, v in metadata.items() if isinstance(v, str) and k not in (_FORMAT_KEY, _JSON_KEY)}
    try:
        rest = json.dumps({key: value for key, value in metadata.items() if key not in plain}, default=_listed)
    except (TypeError, ValueError) as error:
        raise GraphcError(f"metadata must be something that JSON can hold: {error}") from None
    return plain | {_FORMAT_KEY: FORMAT, _JSON_KEY: rest}


def _listed(value: Any) -> Any:
    """NumPy's scalars and arrays, such as a loss that a step returned."""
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
        with open(path, "rb"), safetensors.safe_open(path, framework="numpy") as file:  # `open` names the cause
            yield file
    except GraphcError:
        raise
    except OSError as error:
        raise GraphcError(f"cannot load {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise GraphcError(f"{path} is damaged, or is not a safetensors file that NumPy can read: {error}") from None


def _shared_names(wanted: Collection[str], stored: Collection[str], strict: bool, path: PathLike) -> list[str]:
    missing, extra = sorted({*wanted} - {*stored}), sorted({*stored} - {*wanted})
    shared = sorted({*wanted} & {*stored})
    if (strict and (missing or extra)) or (wanted and not shared):
        problems = [
            f"{what} {_some(names)}" for what, names in (("it lacks", missing), ("it also has", extra)) if names
        ]
        hint = " (strict=False loads the names that match)" if shared else ""
        raise GraphcError(f"{path} does not match these variables: {'; '.join(problems)}{hint}")
    return shared


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _fitted(array: Array, variable: Variable, what: str) -> Array:
    if array.shape != variable.shape:
        raise ShapeError(f"{what} has the shape {array.shape}, but the variable has {variable.shape}")
    return dtypes.convert(array, variable.dtype, f"the variable for {what}")
