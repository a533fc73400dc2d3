"""The compile cache on disk. Whatever is wrong with it, the worst result is a miss."""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = 32


def key_of(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:40]


def directory() -> Path:
    return Path(os.environ.get("GRAPHC_CACHE_DIR") or platformdirs.user_cache_dir("graphc"))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, which `build` makes if there is no sound one."""
    path = directory() / f"{key}.bin"
    content = _read(path, key)
    if content is None:
        content = build()
        _write(path, _checksum(key, content) + content)
    return content


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _read(path: Path, key: str) -> bytes | None:
    """Entries are machine code, so one that somebody else could have written is not used."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            private = status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            stored = file.read() if private and stat.S_ISREG(status.st_mode) else b""
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    return content if stored[:_CHECKSUM_BYTES] == _checksum(key, content) else None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
