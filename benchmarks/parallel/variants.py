"""The ways of training that are timed."""

from typing import Any

from benchmarks.models import CharLM
from benchmarks.workloads import WORKLOADS
from graphc.errors import GraphcError

ALONE, SYNC, DDP = "one process", "sync", "PyTorch DDP (gloo)"
EVERY = 4
VARIANTS: dict[str, dict[str, Any]] = {
    SYNC: {},
    "sync, bfloat16": {"compress": "bfloat16"},
    "sync, top-k": {"compress": "top-k"},
    f"sync, every {EVERY}": {"every": EVERY},
}


def model_of(workload: str) -> CharLM:
    choices = {name: model for name, model in WORKLOADS.items() if type(model) is CharLM and model.rows % 2 == 0}
    if workload not in choices:
        raise GraphcError(f"the workload must be one of {', '.join(choices)}, but got {workload!r}")
    return choices[workload]
