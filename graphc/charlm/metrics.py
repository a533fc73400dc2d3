"""metrics.jsonl: a JSON object for each step."""

import json
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphc.errors import GraphcError

CURVES = ("train_loss", "val_loss", "grad_norm")


def to_json(row: Mapping[str, Any]) -> str:
    """JSON has no NaN or inf, so they become null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()})


class Log:
    """The open, buffered file. Its lock keeps a second training process out of the directory."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._file = path, path.open("ab")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise GraphcError(f"another process is training in {path.parent}") from None

    def rewind(self, step: int) -> None:
        """Forget the steps after a checkpoint, which are about to be made again, and any damaged lines."""
        content = self._path.read_bytes()
        lines = content.splitlines()
        kept = b"".join(line + b"\n" for line in lines if (row := _parsed(line)) and row["step"] <= step)
        if content.startswith(kept):
            self._file.truncate(len(kept))
        else:
            warnings.warn(f"{self._path} is damaged: the run resumes, and the unreadable lines are gone", stacklevel=2)
            self.rewrite(kept)

    def rewrite(self, content: bytes) -> None:
        self._file.truncate(0)
        self._file.write(content)
        self.flush()

    def add(self, row: Mapping[str, Any]) -> None:
        self._file.write(to_json(row).encode() + b"\n")

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _parsed(line: bytes) -> dict[str, Any] | None:
    """The line's row, unless it is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    sound = isinstance(row, dict) and isinstance(row.get("step"), int)
    return row if sound and all(isinstance(row.get(key), int | float | None) for key in CURVES) else None


def read(path: Path) -> Iterator[dict[str, Any]]:
    """The rows that can be read. A warning tells of the rest."""
    damaged = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if row := _parsed(line):
                yield row
            elif line.endswith(b"\n") and line.strip():  # the last line of a live or killed run may be unfinished
                damaged.append(number)
    if damaged:
        warnings.warn(
            f"{path} is damaged: skipped {len(damaged):,} of its lines, the first of which is line {damaged[0]}. "
            "The checkpoints do not depend on it",
            stacklevel=2,
        )
