"""What a training script calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphc.errors import GraphcError, ShapeError
from graphc.graph import tree
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_tensor
from graphc.parallel import agreement, averaging, machine
from graphc.parallel.asynchronous import SERVER, Server, Worker
from graphc.parallel.batch import Batch
from graphc.parallel.exact import WholeBatch
from graphc.parallel.exact_split import ExactSplit
from graphc.parallel.function import ParallelFunction, PerShard, Request
from graphc.parallel.options import Exchange
from graphc.parallel.rounds import Rounds
from graphc.parallel.shard import Shard
from graphc.parallel.split import Split
from graphc.parallel.splitter import Splitter, part
from graphc.parallel.step import DeclaredStep
from graphc.parallel.synchronous import AllReduce, LocalSteps
from graphc.parallel.world import world
from graphc.runtime.function import compile as compile_alone
from graphc.validation import require_count, require_flag

# What makes a function from the checked arguments, and the description that the ranks must agree on.
Plan = tuple[Callable[[Request], ParallelFunction], list[str]]


def rank() -> int:
    """This process's number, from 0. Rank 0 holds the model to save, in every mode."""
    return world().rank


def size() -> int:
    """The number of ranks. It is 1 in a script that no launcher started."""
    return world().size


def share(count: int, mode: str = "sync") -> slice:
    """This rank's part of `count` items, for scripts that divide the data themselves."""
    require_count(0, count=count)
    return part(count, *Exchange(mode).place(rank(), size()))


def threads() -> int:
    """This rank's share of its machine's cores, for `gx.compile`. All ranks must make the first call together."""
    return machine.placement().threads


def compile(
    inputs: Sequence[Tensor | Size],
    outputs: Any,
    updates: Mapping[Any, Any] | None = None,
    backend: str = "numba",
    threads: int | None = None,
    precision: str = "float32",
    optimize: bool = True,
    *,
    batch: str = "batch",
    split: bool = True,
    per_shard: bool = False,
    weight: Any = None,
    mode: str = Exchange.mode,
    compress: str | None = Exchange.compress,
    density: float = Exchange.density,
    every: int = Exchange.every,
    staleness: int | None = Exchange.staleness,
    cuda_aware: bool = Exchange.cuda_aware,
) -> ParallelFunction:
    """As `gx.compile`, for a training step whose batch the ranks divide among them.

    In the sync mode with `every=1` the result is one process's. A graph for which it cannot be is refused.

    batch: the name of the size to divide.
    split: whether every rank is fed the whole batch and takes its part. If not, feed each its own shard.
    per_shard: let each rank take its shard for the whole batch, and average the results, as the other modes do.
    weight: how much a shard counts in such an average. By default, as many terms as its loss is the mean of.
    mode: "sync" combines the gradients of all ranks. "async" makes rank 0 a parameter server.
    compress: send "bfloat16", or "top-k", which is the largest `density` of the entries with error feedback.
    every: exchange only at every n-th call.
    staleness: the most updates between a worker's fetch and its push. By default 4 for each worker.
    cuda_aware: keep the gradients on the GPU, for an MPI that can read them there.
    threads: by default this rank's share of its machine's cores.
    """
    ranks, placement = world(), machine.placement()
    with ranks.together("the reading of a graph"):
        exchange = Exchange(mode, compress, density, every, staleness, cuda_aware)
        if cuda_aware and backend != "cupy":
            raise GraphcError(f"`cuda_aware` needs the backend 'cupy', but got {backend!r}")
        place = exchange.place(ranks.rank, ranks.size)
        threads = placement.threads if threads is None else threads
        _check(inputs, updates, threads, split, per_shard)
        structure = tree.map_leaves(as_tensor, outputs)
        step = DeclaredStep(tree.leaves(structure), updates or {})
        rows = Batch(batch, inputs, step.nodes)  # this also finds a missing input, for which a server never looks
        weight = _checked_weight(rows, split, weight)
        splitter = Splitter(inputs, rows, *place) if split else None
        plain = (exchange.mode, exchange.every, per_shard) == ("sync", 1, False)
        if plain and not averaging.is_built_in(rows, split, weight):
            make, lines = _exact(step, rows, split)
        else:
            counted = averaging.default_weight(step, rows) if weight is None else weight
            halves = Split(step, counted, averaging.accumulated_counts(step))
            if plain:
                averaging.require_harmless(halves, rows, weight)
            make, lines = _averaged(halves, splitter, exchange)
    agreement.require([repr(exchange), f"split={split}", f"per_shard={per_shard}", f"the backend {backend}", *lines])
    fewest = int(ranks.barrier("the choice of threads", threads).min())  # other counts round the update differently
    with ranks.together("the compiling of a function"):
        machine.claim(backend, threads)
        compiler = functools.partial(compile_alone, backend=backend, precision=precision, optimize=optimize)
        first, second = (functools.partial(compiler, threads=count) for count in (threads, fewest))
        function = make(Request(inputs, structure, splitter, exchange, first, second))
    function.connect()
    return function


def _check(inputs: Any, updates: Any, threads: Any, split: Any, per_shard: Any) -> None:
    if not isinstance(inputs, list | tuple) or not isinstance(updates, Mapping | None):
        raise GraphcError("`inputs` must be a list, and `updates` a dict from variable to next value")
    require_count(threads=threads)
    require_flag(split=split, per_shard=per_shard)


def _checked_weight(batch: Batch, split: bool, weight: Any) -> Tensor | None:
    if not batch.is_fed and (split or weight is None):
        known = ", ".join(map(repr, batch.fed_names)) or "none"
        raise GraphcError(
            f"no input has a size named {batch.name!r} (they have {known}): name the one to divide with `batch=`, "
            "or feed each rank its own shard with `split=False` and say how much it counts with `weight=`"
        )
    tensor = None if weight is None else as_tensor(weight)
    if tensor is not None and tensor.ndim:
        raise ShapeError(f"`weight` must be a scalar, such as mask.sum(), but has the shape {tensor.shape}")
    return tensor


def _exact(step: DeclaredStep, batch: Batch, split: bool) -> Plan:
    rounds = Rounds()
    shard = Shard(batch, split, rank(), size(), rounds.all_reduce)
    halves = ExactSplit(step, batch, shard)
    lines = agreement.describe(step, (), halves.second_half()[2].values())
    return functools.partial(WholeBatch, split=halves, rounds=rounds), lines


def _averaged(split: Split, splitter: Splitter | None, exchange: Exchange) -> Plan:
    for x in split.rows:
        if splitter is not None and splitter.axis(x) is None:
            raise GraphcError(
                f"the ranks' values of the output {x!r} cannot be combined: where shards are averaged, "
                "an output must be a floating scalar or have the batch's axis"
            )
    lines = agreement.describe(split.step, split.own, split.second_half(split.shared)[2].values())
    return functools.partial(_kind(exchange), split=split), lines


def _kind(exchange: Exchange) -> Callable[..., PerShard]:
    if exchange.mode == "async":
        return Server if rank() == SERVER else Worker
    return AllReduce if exchange.every == 1 else LocalSteps
