"""The kernels of one Program, as one translation unit."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Protocol

from graphc.graph.sizes import Dim
from graphc.program.arguments import Address
from graphc.program.program import ColumnKernel, RowKernel
from graphc_kernels.cuda.target import RESERVED_SHARED_BYTES, THREADS
from graphc_kernels.cuda.writer import STATUS, LaunchArgument, Setting, Writer

# A compiler puts this first, then a header such as hardware.cuh, then a module's text.
PREAMBLE = f"""typedef unsigned char u8;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
constexpr int THREADS = {THREADS};
"""
DECLARE_SCRATCH = f"char* const scratch = shared_memory() + {RESERVED_SHARED_BYTES};"


@functools.cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.cuh").read_text()


class Work(Protocol):
    """A Program kernel as `units`, of which a block can do any range. It takes `grain` of them to keep it busy.

    Each row of the kernel is an equal run of units.
    """

    @property
    def kernel(self) -> RowKernel | ColumnKernel: ...

    units: Dim
    grain: int
    scratch_bytes: int

    def write(self, w: Writer) -> None:
        """Code for all threads of a block, which does the units from `first` to `last`.

        No block gets more than `share` units, and `scratch` points to shared memory.
        """


@dataclass(frozen=True, eq=False)
class Routine:
    """The kernel `name` takes `arguments` as one struct."""

    name: str
    arguments: list[LaunchArgument]
    shared_bytes: int


class Module:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # kernels that differ only in their arguments share their code
        self.headers = ["common"]

    def define(self, w: Writer, shared_bytes: int, blocks_per_processor: int) -> Routine:
        name = self.names.setdefault(w.definition(blocks_per_processor), f"kernel{len(self.names)}")
        return Routine(name, list(w.arguments), RESERVED_SHARED_BYTES + shared_bytes)

    def side_by_side(self, works: Sequence[Work], commits: bool) -> Routine:
        """One kernel for independent works. Each has the blocks up to its "end", with a "share" of units for each."""
        w = Writer()
        if commits:
            status = w.argument(Address(STATUS))
            w.line(f"if ({status}[FAILURE] || {status}[STALLED]) return;")
        w.line(DECLARE_SCRATCH)
        start = "0"
        for part, work in enumerate(works):
            end = w.argument(Setting("end", part))
            with w.scope(f"{'else ' * bool(part)}if (block() < {end})"):
                w.line(f"const i64 share = {w.argument(Setting('share', part))}, first = (block() - {start}) * share;")
                w.line(f"const i64 last = least(first + share, {w.size(work.units)});")
                work.write(w)
            start = end
        return self.define(w, max(work.scratch_bytes for work in works), 2)

    def text(self) -> str:
        kernels = [definition.replace("$", name) for definition, name in self.names.items()]
        return "\n".join([*map(header, dict.fromkeys(self.headers)), *kernels]) + "\n"
