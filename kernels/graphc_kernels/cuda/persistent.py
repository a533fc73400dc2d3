"""A whole loop as one kernel. Each block group has a range of the batch, and its blocks share out the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphc.graph import sizes
from graphc.graph.dtypes import INT32
from graphc.program.arguments import Address
from graphc.program.memory import Buffer
from graphc.program.program import Loop
from graphc_kernels.cuda import on_chip, tuning
from graphc_kernels.cuda.elements import Element
from graphc_kernels.cuda.module import DECLARE_SCRATCH, Module, Routine
from graphc_kernels.cuda.on_chip import Staging
from graphc_kernels.cuda.scalars import TYPES
from graphc_kernels.cuda.stages import (
    ByColumns,
    ByRows,
    ByWeights,
    Stage,
    barriers,
    has_whole_rows,
    plain_sweeps,
    staged_products,
    stages_of,
)
from graphc_kernels.cuda.target import RESERVED_SHARED_BYTES, Target, blocks_of
from graphc_kernels.cuda.writer import STATUS, Setting, Writer

STEPS, GROUP_ROWS = Setting("steps"), Setting("rows of a block group")
_COUNTER_PITCH = 32  # each block group's counter has a cache line


@dataclass(eq=False)
class Persistent:
    """`counters` must be zero at each launch, if a block group has more than one block."""

    loop: Loop
    group_size: int
    stages: list[Stage]
    stagings: dict[Stage, Staging]
    barriers: set[Stage]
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
    """The kernel with the smallest block groups that can hold the weights, or why there is none."""
    if len(loop.loops()) > 1 or loop.calls_host:
        return "it holds another loop" if len(loop.loops()) > 1 else "it calls Python"
    if sum(sweep.size for kernel in loop.body for sweep in kernel.sweeps) > tuning.PERSISTENT_OPS:
        return "its body is too long for one kernel"
    if loop.running and (loop.is_branch or loop.batch is not None):
        return "the host tests its condition"
    group_sizes = sorted({min(1 << bits, target.processors) for bits in range(target.processors.bit_length() + 1)})
    alone = stages_of(loop, None)
    together = min((stages_of(loop, p) for p in _periods(loop)), key=lambda s: len(barriers(loop, s)))
    for group_size in group_sizes if target.cooperative and not loop.running else [1]:
        stages = alone if group_size == 1 else together
        stagings = _stagings(stages, group_size, target, precision)
        if stagings is not None:
            counters = Buffer("temporary", INT32, target.processors // group_size * _COUNTER_PITCH)
            waits = barriers(loop, stages) if group_size > 1 else set()
            kernel = Persistent(loop, group_size, stages, stagings, waits, counters)
            if RESERVED_SHARED_BYTES + kernel.shared_bytes <= target.shared_bytes:
                return kernel
    return "its weights do not fit on chip"


def _periods(loop: Loop) -> list[int | None]:
    widths = [sweep.width for kernel in loop.body for sweep in plain_sweeps(loop, kernel)]
    widths += [product.b.shape[1] for product in staged_products(loop)]
    periods = {each for each in widths if isinstance(each, int) and each >= tuning.LEAST_PERIOD}
    return [*sorted(periods, reverse=True), None]


def _owned(columns: sizes.Dim, period: int, group_size: int) -> int:
    return sizes.typical(columns) // period * blocks_of(period, group_size)


def _stagings(stages: Sequence[Stage], group_size: int, target: Target, precision: str) -> dict[Stage, Staging] | None:
    found: dict[Stage, Staging] = {}
    for stage in stages:
        if isinstance(stage, ByWeights):
            weights = stage.product.b
            unit = on_chip.unit_for(weights.buffer.dtype, precision, target)
            depth, columns = sizes.typical(weights.shape[0]), _owned(weights.shape[1], stage.period, group_size)
            if (arranged := on_chip.arrange(unit, depth, columns)) is None:
                return None
            found[stage] = arranged
    return dict(zip(found, on_chip.with_registers(list(found.values()))))


class _KernelWriter:
    def __init__(self, kernel: Persistent, w: Writer) -> None:
        self.kernel, self.w, self.loop, self.group_size = kernel, w, kernel.loop, kernel.group_size
        self.batch = self.loop.batch or 1
        self.weights = {stage: f"weights{i}" for i, stage in enumerate(kernel.stagings)}

    def write(self) -> None:
        w, group_size = self.w, self.group_size
        w.line(DECLARE_SCRATCH)
        w.line(f"const int rank = block() % {group_size};")
        w.line(f"const i64 group_rows = {w.argument(GROUP_ROWS)}, begin = block() / {group_size} * group_rows;")
        w.line(f"const i64 end = least(begin + group_rows, {w.size(self.batch)});")
        if self.kernel.barriers:
            counter = f"(u32*){w.argument(Address(self.kernel.counters))} + block() / {group_size} * {_COUNTER_PITCH}"
            w.line(f"BlockGroup block_group = {{{counter}, 0, {w.argument(Address(STATUS))}}};")
        self._load_weights()
        w.line("#pragma unroll 1")
        with w.scope(f"for (i64 done = 0; done < {w.argument(STEPS)}; done++)"):
            step = f"{w.size(self.loop.length - 1)} - done" if self.loop.reverse else "done"
            w.line(f"const i64 step = {step}, parity = step & 1;")
            if running := self.loop.running:
                w.line("block_barrier();")
                w.line(f"if (!{w.element(running, [])}) return;")
            for stage in self.kernel.stages:
                waits = stage in self.kernel.barriers
                w.line(f"if (!block_group.barrier({group_size})) return;" if waits else "block_barrier();")
                with w.scope():
                    self._stage(stage)

    def _column(self, period: int, index: str) -> str:
        if self.group_size == 1:
            return f"const int j = {index};"
        return f"const int j = owned_column<{period}, {blocks_of(period, self.group_size)}>(rank, {index});"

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
        each, owned = self._per_row(sizes.product(rows)), _owned(stage.sweep.width, stage.period, self.group_size)
        with w.scope(f"for (u64 unit = thread(); unit < (end - begin) * {each} * {owned}; unit += THREADS)"):
            w.line(self._column(stage.period, f"unit % {owned}"))
            w.line("if (j < 0) continue;")
            position = w.unravel(f"(begin * {each} + unit / {owned})", rows, "i")
            Element(w, stage.sweep, [*position, "j"]).store_all()

    def _rows(self, stage: ByRows) -> None:
        w, group_size, each = self.w, self.group_size, self._per_row(stage.work.units)
        if has_whole_rows(self.loop, stage):
            w.line(f"const i64 share = (group_rows + {group_size - 1}) / {group_size} * {each};")
        else:
            w.line(f"const i64 share = (group_rows * {each} + {group_size - 1}) / {group_size};")
        w.line(f"const i64 first = begin * {each} + rank * share, last = least(first + share, end * {each});")
        stage.work.write(w)
