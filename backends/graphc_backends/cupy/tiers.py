"""Whether a loop runs as its persistent kernel at given sizes, and the text that explains the choice."""

from collections.abc import Callable

from graphc.graph.sizes import Dim
from graphc.program.program import kernels
from graphc_backends.cupy.code import Repeat
from graphc_kernels.cuda import tuning
from graphc_kernels.cuda.persistent import Persistent
from graphc_kernels.cuda.stages import ByWeights
from graphc_kernels.cuda.target import Target, blocks_of


def block_groups(kernel: Persistent, target: Target, value: Callable[[Dim], int]) -> tuple[int, int]:
    """How many block groups there are, and the most rows that one has."""
    batch = value(kernel.loop.batch or 1)
    rows = max(1, blocks_of(batch, target.processors // kernel.group_size))
    return blocks_of(batch, rows), rows


def pays(repeat: Repeat, kernel: Persistent, target: Target, value: Callable[[Dim], int]) -> bool:
    """Whether the persistent kernel is faster. It saves launches, but with few rows most processors idle."""
    body = list(kernels(repeat.loop.body))
    staged = {stage.product for stage in kernel.stages if isinstance(stage, ByWeights)}
    plain = sum(value(each.elementwise_ops()) for each in body) / tuning.OPS_PER_CYCLE
    products = {each: value(each.flops()) for each in repeat.loop.products()}
    spread_out = (plain + sum(products.values()) / tuning.FLOPS_PER_CYCLE) / target.processors
    launched = len(repeat.body) * tuning.LAUNCH_CYCLES + spread_out
    rates = {each: tuning.FLOPS_PER_CYCLE if each in staged else tuning.UNSTAGED_FLOPS_PER_CYCLE for each in products}
    work = plain + sum(count / rates[each] for each, count in products.items())
    blocks = block_groups(kernel, target, value)[0] * kernel.group_size
    return blocks > 0 and len(kernel.barriers) * tuning.BARRIER_CYCLES + work / blocks <= launched


def note(repeat: Repeat, too_wide: bool) -> str:
    kernel = repeat.kernel
    if kernel is None or repeat.obstacle or too_wide:
        reason = repeat.obstacle or "at the sizes of the last call, a step has work for more blocks than it has rows"
        return f"tier 1, launches for each step: {reason}"
    weights = sum(
        each.depth * each.columns * each.unit.word_bytes // each.unit.per_word for each in kernel.stagings.values()
    )
    held = f"{weights / 1024:,.0f} KiB of weights on chip" if weights else "no weights"
    if any(each.unit.lanes > 1 for each in kernel.stagings.values()):
        held += ", for the tensor cores"
    if kernel.group_size == 1:
        rows = "one block does the whole step" if kernel.loop.batch is None else "each block has rows of its own"
        return f"tier 2, one persistent kernel: {rows}, with {held}"
    count = len(kernel.barriers)
    return (
        f"tier 3, one persistent kernel: the weights are too large for one block, so {kernel.group_size} blocks share "
        f"rows, with {count} barrier{'s' * (count != 1)} a step, and each keeps {held}"
    )
