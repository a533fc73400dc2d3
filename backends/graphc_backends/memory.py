"""Refusing a problem that is too large before anything is allocated."""

import functools
import os
from pathlib import Path

from graphc.errors import GraphcError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def _machine_limit() -> int:
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(text) for text in texts if text.isdigit())])


def too_large(size: int, reason: str) -> GraphcError:
    return GraphcError(
        f"this call needs {size / 2**30:,.1f} GiB of memory, but {reason}: use a smaller batch, length or model"
    )


def require_memory(size: int) -> None:
    if size > _machine_limit():
        raise too_large(size, f"the machine allows {_machine_limit() / 2**30:,.1f} GiB")
