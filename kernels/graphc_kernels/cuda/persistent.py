"""A whole loop as one kernel. A team of blocks has a range of the batch, and its members share out the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphc.graph import sizes
from graphc.graph.dtypes import INT32
from graphc.program.arguments import Address
from graphc.program.memory import Buffer
from graphc.program.program import Loop
from graphc_kernels.cuda import staging
from graphc_kernels.cuda.elements import Element
from graphc_kernels.cuda.module import DECLARE_SCRATCH, Module, Routine
from graphc_kernels.cuda.scalars import TYPES
from graphc_kernels.cuda.stages import (
    ByColumns,
    ByRows,
    ByWeights,
    Stage,
    exchanges,
    has_whole_rows,
    plain_sweeps,
    staged_products,
    stages_of,
)
from graphc_kernels.cuda.staging import Staging
from graphc_kernels.cuda.target import RESERVED_SHARED_BYTES, Target, blocks_of
from graphc_kernels.cuda.writer import STATUS, Setting, Writer

STEPS, TEAM_ROWS = Setting("steps"), Setting("rows of a team")
_COUNTER_PITCH = 32  # each team's counter has a cache line
_MOST_OPS = 1200
_LEAST_PERIOD = 16


@dataclass(eq=False)
class Persistent:
    """`counters` must be zero at each launch, if the teams have several `members`."""

    loop: Loop
    members: int
    stages: list[Stage]
    stagings: dict[Stage, Staging]
    exchanges: set[Stage]
    counters: Buffer

    @property
    def scratch_bytes(self) -> int:
        needs = [stage.work.scratch_bytes for stage in self.stages if isinstance(stage, ByRows)]
        return blocks_of(max([0, *needs, *(each.scratch_bytes for each in self.stagings.values())]), 16) * 16

    @property
    def shared_bytes(self) -> int:
        return self.scratch_bytes + sum(each.stored_bytes for each in self.stagings.values())

    def define(self, module: Module) -> Routine:
        w = Writer({self.loop.step: "step", self.loop.parity: "parity"})
        _KernelWriter(self, w).write()
        module.headers += ["staged"] * bool(self.stagings)
        return module.define(w, self.shared_bytes, 1)


def design(loop: Loop, target: Target, precision: str) -> Persistent | str:
    """The kernel with the smallest teams that can hold the weights, or why there is none."""
    if len(loop.loops()) > 1 or loop.calls_host:
        return "it holds another loop" if len(loop.loops()) > 1 else "it calls Python"
    if sum(sweep.size for kernel in loop.body for sweep in kernel.sweeps) > _MOST_OPS:
        return "its body is too long for one kernel"
    if loop.running and (loop.is_branch or loop.batch is not None):
        return "the host tests its condition"
    sizes_of_teams = sorted({min(1 << bits, target.processors) for bits in range(target.processors.bit_length() + 1)})
    alone = stages_of(loop, None)
    together = min((stages_of(loop, p) for p in _periods(loop)), key=lambda s: len(exchanges(loop, s)))
    for members in sizes_of_teams if target.cooperative and not loop.running else [1]:
        stages = alone if members == 1 else together
        stagings = _stagings(stages, members, target, precision)
        if stagings is not None:
            counters = Buffer("temporary", INT32, target.processors // members * _COUNTER_PITCH)
            meetings = exchanges(loop, stages) if members > 1 else set()
            kernel = Persistent(loop, members, stages, stagings, meetings, counters)
            if RESERVED_SHARED_BYTES + kernel.shared_bytes <= target.shared_bytes:
                return kernel
    return "its weights do not fit on chip"


def _periods(loop: Loop) -> list[int | None]:
    widths = [sweep.width for kernel in loop.body for sweep in plain_sweeps(loop, kernel)]
    widths += [product.b.shape[1] for product in staged_products(loop)]
    return [*sorted({each for each in widths if isinstance(each, int) and each >= _LEAST_PERIOD}, reverse=True), None]


def _owned(columns: sizes.Dim, period: int, members: int) -> int:
    return sizes.typical(columns) // period * blocks_of(period, members)


def _stagings(stages: Sequence[Stage], members: int, target: Target, precision: str) -> dict[Stage, Staging] | None:
    found: dict[Stage, Staging] = {}
    for stage in stages:
        if isinstance(stage, ByWeights):
            weights = stage.product.b
            unit = staging.unit_for(weights.buffer.dtype, precision, target)
            depth, columns = sizes.typical(weights.shape[0]), _owned(weights.shape[1], stage.period, members)
            if (arranged := staging.arrange(unit, depth, columns)) is None:
                return None
            found[stage] = arranged
    return dict(zip(found, staging.with_registers(list(found.values()))))


class _KernelWriter:
    def __init__(self, kernel: Persistent, w: Writer) -> None:
        self.kernel, self.w, self.loop, self.members = kernel, w, kernel.loop, kernel.members
        self.batch = self.loop.batch or 1
        self.weights = {stage: f"weights{i}" for i, stage in enumerate(kernel.stagings)}

    def write(self) -> None:
        w, members = self.w, self.members
        w.line(DECLARE_SCRATCH)
        w.line(f"const int member = block() % {members};")
        w.line(f"const i64 team_rows = {w.word(TEAM_ROWS)}, begin = block() / {members} * team_rows;")
        w.line(f"const i64 end = least(begin + team_rows, {w.size(self.batch)});")
        if self.kernel.exchanges:
            counter = f"(u32*){w.word(Address(self.kernel.counters))} + block() / {members} * {_COUNTER_PITCH}"
            w.line(f"Team team = {{{counter}, 0, {w.word(Address(STATUS))}}};")
        self._load_weights()
        w.line("#pragma unroll 1")
        with w.scope(f"for (i64 done = 0; done < {w.word(STEPS)}; done++)"):
            step = f"{w.size(self.loop.length - 1)} - done" if self.loop.reverse else "done"
            w.line(f"const i64 step = {step}, parity = step & 1;")
            if running := self.loop.running:
                w.line("block_barrier();")
                w.line(f"if (!{w.element(running, [])}) return;")
            for stage in self.kernel.stages:
                meets = stage in self.kernel.exchanges
                w.line(f"if (!team.exchange({members})) return;" if meets else "block_barrier();")
                with w.scope():
                    self._stage(stage)

    def _column(self, period: int, index: str) -> str:
        if self.members == 1:
            return f"const int j = {index};"
        return f"const int j = owned_column<{period}, {blocks_of(period, self.members)}>(member, {index});"

    def _load_weights(self) -> None:
        w, offset = self.w, self.kernel.scratch_bytes
        for stage, layout in self.kernel.stagings.items():
            assert isinstance(stage, ByWeights)
            name, weights = self.weights[stage], stage.product.b
            element = w.element(weights, ["k", "j"], aligned=True)
            read = f"{self._column(stage.period, 'i')} return j < 0 ? 0 : {element};"
            w.line(f"{layout.type} {name};")
            w.line(f"{name}.load(scratch + {offset}, [&](int k, int i) {{ {read} }});")
            offset += layout.stored_bytes

    def _per_row(self, count: sizes.Dim) -> str:
        """How many of a stage's rows or units belong to each row of the batch."""
        each, rest = sizes.split_multiples(count, self.batch)
        return self.w.size(each if rest == 0 else count // self.batch)

    def _stage(self, stage: Stage) -> None:
        if isinstance(stage, ByWeights):
            self._product(stage)
        elif isinstance(stage, ByColumns):
            self._columns(stage)
        else:
            self._rows(stage)

    def _product(self, stage: ByWeights) -> None:
        w, product = self.w, stage.product
        each, type = self._per_row(product.out.shape[0]), TYPES[product.out.buffer.dtype]
        w.line(f"auto left = [&](i64 row, int k) {{ return {w.element(product.a, ['row', 'k'])}; }};")
        store = f"{self._column(stage.period, 'i')} if (j >= 0) {w.element(product.out, ['row', 'j'])} = sum;"
        w.line(f"auto out = [&](i64 row, int i, {type} sum) {{ {store} }};")
        w.line(f"{self.weights[stage]}.multiply(scratch, begin * {each}, end * {each}, left, out);")

    def _columns(self, stage: ByColumns) -> None:
        w, rows = self.w, stage.sweep.stores[0].view.shape[:-1]
        each, owned = self._per_row(sizes.product(rows)), _owned(stage.sweep.width, stage.period, self.members)
        with w.scope(f"for (u64 unit = thread(); unit < (end - begin) * {each} * {owned}; unit += THREADS)"):
            w.line(self._column(stage.period, f"unit % {owned}"))
            w.line("if (j < 0) continue;")
            position = w.unravel(f"(begin * {each} + unit / {owned})", rows, "i")
            Element(w, stage.sweep, [*position, "j"]).store_all()

    def _rows(self, stage: ByRows) -> None:
        w, members, each = self.w, self.members, self._per_row(stage.work.units)
        if has_whole_rows(self.loop, stage):
            w.line(f"const i64 share = (team_rows + {members - 1}) / {members} * {each};")
        else:
            w.line(f"const i64 share = (team_rows * {each} + {members - 1}) / {members};")
        w.line(f"const i64 first = begin * {each} + member * share, last = least(first + share, end * {each});")
        stage.work.write(w)
