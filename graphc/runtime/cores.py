"""How many cores this process may use."""

import os

from graphc.runtime import cgroups


def count() -> int:
    """The number of cores that both the CPU affinity and the cgroups' quotas allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cgroups.cpu_limit())))
