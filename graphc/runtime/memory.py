"""Refusing a problem that is too large before anything is allocated."""

import functools
import os

from graphc.errors import GraphcError
from graphc.runtime import cgroups


@functools.cache
def _machine_limit() -> float:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, cgroups.memory_limit())


def too_large(size: int, reason: str) -> GraphcError:
    return GraphcError(
        f"this call needs {size / 2**30:,.1f} GiB of memory, but {reason}: use a smaller batch, length or model"
    )


def require_memory(size: int) -> None:
    if size > _machine_limit():
        raise too_large(size, f"the machine allows {_machine_limit() / 2**30:,.1f} GiB")
