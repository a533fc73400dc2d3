"""Everything about a Program that does not depend on the named sizes: its launches, their text and lifetimes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphc.primitives.elementwise import Failure
from graphc.program import arena
from graphc.program.arguments import Address
from graphc.program.memory import Buffer
from graphc.program.program import ColumnKernel, HostCall, Item, Loop, Product, Program, RowKernel
from graphc_backends import cache
from graphc_backends.cupy import gemm
from graphc_backends.cupy.gemm import LibraryProduct
from graphc_backends.cupy.grouping import Grouping
from graphc_kernels.cuda import persistent, tuning
from graphc_kernels.cuda.columns import column_work
from graphc_kernels.cuda.module import Module, Routine, Work, header
from graphc_kernels.cuda.persistent import Persistent
from graphc_kernels.cuda.rows import row_work, split_long_rows
from graphc_kernels.cuda.target import Target


@dataclass(eq=False)
class Group:
    """Works that share a launch."""

    works: list[Work]
    routine: Routine


@dataclass(eq=False)
class Repeat:
    """A loop as launches for each step, and as one persistent kernel unless there is an `obstacle`."""

    loop: Loop
    body: list[Node]
    kernel: Persistent | None = None
    routine: Routine | None = None
    obstacle: str = ""


Node: TypeAlias = Group | LibraryProduct | HostCall | Repeat


class Code:
    def __init__(self, program: Program, target: Target, precision: str) -> None:
        self.program, self.target, self.precision = program, target, precision
        self.module = Module()
        self.routines: list[Routine] = []
        self.repeats: list[Repeat] = []
        self.compute, self.commit = (
            self._nodes(split_long_rows(program.compute)),
            self._nodes(program.commit, commits=True),
        )
        self.text = self.module.text()
        self.digest = cache.key_of(header("hardware"), self.text)
        arguments = (argument for routine in self.routines for argument in routine.arguments)
        self.failures = list(dict.fromkeys(argument for argument in arguments if isinstance(argument, Failure)))
        stages = [list(dict.fromkeys(buffers_of(node))) for node in [*self.compute, *self.commit]]
        self.lifetimes = arena.Lifetimes([[each for each in stage if each.role == "temporary"] for stage in stages])
        self.buffers = list(dict.fromkeys(buffer for stage in stages for buffer in stage))

    def _nodes(self, items: Sequence[Item], commits: bool = False) -> list[Node]:
        grouping = Grouping[Node]()
        for item in items:
            self._add(item, grouping)
        return [self._group(each, commits) if isinstance(each, list) else each for each in grouping.result()]

    def _add(self, item: Item | LibraryProduct, grouping: Grouping[Node]) -> None:
        match item:
            case Product():
                for part in gemm.lowered(item):
                    self._add(part, grouping)
            case LibraryProduct():
                grouping.add_other(item, item.product)
            case Loop():
                grouping.add_other(self._repeat(item), item)
            case HostCall():
                grouping.add_other(item, item)
            case RowKernel() if any(sweep.stores for sweep in item.sweeps):
                grouping.add_work(row_work(item))
            case ColumnKernel() if 0 not in item.target.shape:
                chunks = column_work(item, self.target.processors * tuning.THREADS_PER_PROCESSOR)
                grouping.add_work(chunks)
                grouping.add_work(row_work(chunks.total))

    def _group(self, works: list[Work], commits: bool) -> Group:
        self.routines.append(self.module.side_by_side(works, commits))
        return Group(works, self.routines[-1])

    def _repeat(self, loop: Loop) -> Repeat:
        repeat = Repeat(loop, self._nodes(loop.body))
        designed = persistent.design(loop, self.target, self.precision)
        if isinstance(designed, str):
            repeat.obstacle = designed
        else:
            repeat.kernel, repeat.routine = designed, designed.define(self.module)
            self.routines.append(repeat.routine)
        self.repeats.append(repeat)
        return repeat


def _pointed_to(routine: Routine | None) -> list[Buffer]:
    return [argument.buffer for argument in routine.arguments if isinstance(argument, Address)] if routine else []


def buffers_of(node: Node) -> Iterator[Buffer]:
    if isinstance(node, Group):
        yield from _pointed_to(node.routine)
    elif isinstance(node, Repeat):
        yield from _pointed_to(node.routine)
        yield from [node.loop.running.buffer.root] if node.loop.running else []
        yield from (buffer for inner in node.body for buffer in buffers_of(inner))
    else:
        item = node.product if isinstance(node, LibraryProduct) else node
        yield from (access.view.buffer.root for access in item.accesses())
