"""metrics.jsonl: a JSON object for each step."""

import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphc.errors import GraphcError


def to_json(row: Mapping[str, Any]) -> str:
    """JSON has no NaN or inf, so they become null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()})


class Log:
    """The open, buffered file. Its lock keeps a second training process out of the directory."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise GraphcError(f"another process is training in {path.parent}") from None

    def rewind(self, size: int) -> None:
        """Forget the steps after a checkpoint, which are about to be made again."""
        self._file.truncate(min(size, self.flush()))

    def add(self, row: Mapping[str, Any]) -> None:
        self._file.write(to_json(row).encode() + b"\n")

    def flush(self) -> int:
        """Returns the file's size."""
        self._file.flush()
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()


def read(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                yield row
            elif line.endswith(b"\n") and line.strip():  # the last line of a live or killed run may be unfinished
                raise GraphcError(f"line {number} of {path} is not a JSON object")
