"""What a training script calls."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import graphc as gx
from graphc.errors import GraphcError, ShapeError
from graphc.graph import sizes, tree
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.ops.operands import as_tensor
from graphc.parallel import agreement, machine, shards
from graphc.parallel.asynchronous import SERVER, Server, Worker
from graphc.parallel.cut import Cut
from graphc.parallel.function import ParallelFunction, Request
from graphc.parallel.options import Exchange
from graphc.parallel.synchronous import AllReduce, LocalSteps
from graphc.parallel.world import world
from graphc.runtime.signature import Signature
from graphc.settings import require_count, require_flag


def rank() -> int:
    """This process's number, from 0. Rank 0 holds the model to save, in every mode."""
    return world().rank


def size() -> int:
    """The number of ranks. It is 1 in a script that no launcher started."""
    return world().size


def share(count: int, mode: str = "sync") -> slice:
    """This rank's part of `count` items, for scripts that divide the data themselves."""
    require_count(0, count=count)
    return shards.part(count, *Exchange(mode).place(rank(), size()))


def threads() -> int:
    """This rank's share of its machine's cores, for `gx.compile`. All ranks must make the first call together."""
    return machine.seat().threads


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
    weight: Any = None,
    mode: str = Exchange.mode,
    compress: str | None = Exchange.compress,
    density: float = Exchange.density,
    every: int = Exchange.every,
    staleness: int | None = Exchange.staleness,
    cuda_aware: bool = Exchange.cuda_aware,
) -> ParallelFunction:
    """As `gx.compile`, for a training step whose loss is a mean over a batch that the ranks divide among them.

    batch: the name of the size to divide.
    split: whether every rank is fed the whole batch and takes its part. If not, feed each its own shard.
    weight: how many terms a rank's loss is the mean of, such as `mask.sum()`. By default the size `batch`.
    mode: "sync" averages the gradients of all ranks. "async" makes rank 0 a parameter server.
    compress: send "bfloat16", or "top-k", which is the largest `density` of the entries with error feedback.
    every: exchange only at every n-th call.
    staleness: the most updates between a worker's fetch and its push. By default 4 for each worker.
    cuda_aware: keep the gradients on the GPU, for an MPI that can read them there.
    threads: by default this rank's share of its machine's cores.
    """
    ranks, seat = world(), machine.seat()
    with ranks.together("the reading of a graph"):
        exchange = Exchange(mode, compress, density, every, staleness, cuda_aware)
        if cuda_aware and backend != "cupy":
            raise GraphcError(f"`cuda_aware` needs the backend 'cupy', but got {backend!r}")
        place = exchange.place(ranks.rank, ranks.size)
        threads = seat.threads if threads is None else threads
        _check(inputs, updates, threads, split)
        structure = tree.map_leaves(as_tensor, outputs)
        cut = Cut(tree.leaves(structure), updates or {})
        Signature(inputs, cut.nodes)  # the server compiles nothing that would find a missing input
        weight = _weight(inputs, batch, split, weight)
        splitter = _splitter(inputs, cut, batch, place) if split else None
    agreement.require([repr(exchange), f"split={split}", f"the backend {backend}", *agreement.describe(cut)])
    fewest = int(ranks.meet("the choice of threads", threads).min())  # other counts round the update differently
    with ranks.together("the compiling of a function"):
        machine.claim(backend, threads)
        compiler = functools.partial(gx.compile, backend=backend, precision=precision, optimize=optimize)
        first, second = (functools.partial(compiler, threads=count) for count in (threads, fewest))
        function = _kind(exchange)(Request(inputs, structure, cut, weight, splitter, exchange, first, second))
    function.connect()
    return function


def _check(inputs: Any, updates: Any, threads: Any, split: Any) -> None:
    if not isinstance(inputs, list | tuple) or not isinstance(updates, Mapping | None):
        raise GraphcError("`inputs` must be a list, and `updates` a dict from variable to next value")
    require_count(threads=threads)
    require_flag(split=split)


def _weight(inputs: Sequence[Tensor | Size], batch: str, split: bool, weight: Any) -> Tensor:
    dims = [dim for item in inputs for dim in (item.shape if isinstance(item, Tensor) else [item])]
    if sizes.named(batch) not in dims and (split or weight is None):
        known = ", ".join(map(repr, sorted(sizes.names(*dims)))) or "none"
        raise GraphcError(
            f"no input has a size named {batch!r} (they have {known}): name the one to divide with `batch=`, "
            "or feed each rank its own shard with `split=False` and say how much it counts with `weight=`"
        )
    tensor = as_tensor(sizes.named(batch) if weight is None else weight)
    if tensor.ndim:
        raise ShapeError(f"`weight` must be a scalar, such as mask.sum(), but has the shape {tensor.shape}")
    return tensor


def _splitter(inputs: Sequence[Tensor | Size], cut: Cut, batch: str, place: tuple[int, int]) -> shards.Splitter:
    splitter = shards.Splitter(inputs, batch, *place)
    for item in inputs:
        if isinstance(item, Tensor):
            splitter.axis(item)
    for x in cut.rows:
        if splitter.axis(x) is None:
            raise GraphcError(
                f"the ranks' values of the output {x!r} cannot be combined: "
                f"an output must be a floating scalar, which is averaged, or have an axis of size {batch!r}"
            )
    return splitter


def _kind(exchange: Exchange) -> type[ParallelFunction]:
    if exchange.mode == "async":
        return Server if rank() == SERVER else Worker
    return AllReduce if exchange.every == 1 else LocalSteps
