"""Ranks that move in step: they average their gradients, or every few steps what they have learned."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.graph.dtypes import Array
from graphc.parallel import cuda_devices
from graphc.parallel.buffers import Flat, Snapshot
from graphc.parallel.compression import Exact
from graphc.parallel.function import ParallelFunction, PerShard, Request, ShardResult
from graphc.parallel.split import Split


class InStep(ParallelFunction):
    """What the functions of the sync mode share."""

    @property
    def _place(self) -> str:
        return f"a step of {self._name}"

    def steps(self, total: int, start: int = 0) -> Iterator[int]:
        yield from range(start, total)
        self.synchronize()

    def synchronize(self) -> None:
        """Nothing to do for ranks that exchange at every call."""

    def _add_up(self, codecs: Sequence[Exact]) -> None:
        if self._exchange.cuda_aware:
            cuda_devices.wait()
        with np.errstate(all="ignore"):  # the update reports what is not finite
            for codec in codecs:
                codec.add_up(self._world.comm)
                self._count(codec.traffic(self._world.size))

    def _count(self, traffic: int) -> None:
        """Add a collective's bytes to both counters, since a rank receives as much as it sends."""
        self.bytes_sent = self.bytes_received = self.bytes_sent + traffic

    def _gathered(self, rows: Sequence[Array], axes: Sequence[Any]) -> Sequence[Array]:
        """All ranks' rows, if all were fed the whole batch."""
        if not rows or self._request.splitter is None:
            return rows
        self._world.barrier(f"the outputs of {self._name}")
        self._count((self._world.size - 1) * sum(array.nbytes for array in rows))
        return [*map(np.concatenate, zip(*self._world.comm.allgather(rows)), axes)]


class _Averaging(InStep, PerShard):
    def __init__(self, request: Request, split: Split) -> None:
        super().__init__(request, split)
        self._first, self._second = self._compile_shard(), self._compile_update(split.updates)
        self._axes = [request.splitter.axis(x) for x in split.rows] if request.splitter else []

    def _share(self, place: str, weight: float) -> float:
        weights = self._world.barrier(place, weight)
        total = float(weights.sum())
        return weight / total if total else 1 / len(weights)

    def _outputs(self, shard: ShardResult, others: Sequence[Array]) -> list[Array]:
        sources = iter(others), iter(self._gathered(shard.rows, self._axes))
        return [next(sources[is_row]) for is_row in self._split.is_row]


class AllReduce(_Averaging):
    """Every rank applies the same mean gradient, so the params never differ."""

    def __init__(self, request: Request, split: Split) -> None:
        super().__init__(request, split)
        self._channels = [*self._codecs(self._gradients, self._world.size), *map(Exact, self._means.buffers)]
        self._is_count = [x in split.counts for x in split.means]

    def _step(self, arguments: Sequence[Any], by_name: Mapping[str, Any]) -> list[Array]:
        try:
            shard = self._first(arguments, by_name)
        except Exception as error:
            self._world.barrier(self._place, failure=error)
        share = self._share(self._place, shard.weight)
        self._gradients.fill(shard.gradients, share)
        self._means.fill_each(shard.means, (1 if is_count else share for is_count in self._is_count))
        self._add_up(self._channels)
        others = self._second(*self._gradients.views, *self._means.views, *shard.carried)
        return self._outputs(shard, [*map(cuda_devices.to_host, others)])


class LocalSteps(_Averaging):
    """Each rank trains alone for `every` steps. Then params and statistics all move by the mean of their changes."""

    def __init__(self, request: Request, split: Split) -> None:
        super().__init__(request, split)
        statistics = self._split.statistics
        params = [each for each in self._split.updates if each.trainable and each not in statistics]
        self._agreed = Snapshot(params), Snapshot([each for each in statistics if each.dtype.kind == "f"])
        self._changes = [Flat(snapshot.variables) for snapshot in self._agreed]
        self._channels = [*self._codecs(self._changes[0], self._world.size), *map(Exact, self._changes[1].buffers)]
        self._alone, self._weight = 0, 0.0  # steps and their total weight since the last exchange

    def _step(self, arguments: Sequence[Any], by_name: Mapping[str, Any]) -> list[Array]:
        shard = self._first(arguments, by_name)
        if not self._alone:
            for snapshot in self._agreed:
                snapshot.take()
        self._gradients.fill(shard.gradients, bool(shard.weight))
        others = self._second(*self._gradients.views, *shard.means, *shard.carried)
        self._alone, self._weight = self._alone + 1, self._weight + shard.weight
        if self._alone == self._exchange.every:
            self.synchronize()
        return self._outputs(shard, others)

    def synchronize(self) -> None:
        if not self._alone:
            return
        share = self._share(f"an exchange of {self._name}", self._weight)
        for agreed, changes in zip(self._agreed, self._changes):
            changes.fill((each.value - before for each, before in zip(agreed.variables, agreed.views)), share)
        self._add_up(self._channels)
        for agreed, changes in zip(self._agreed, self._changes):
            for values, change in zip(agreed.buffers, changes.buffers):
                values += change
            agreed.restore()
        self._alone, self._weight = 0, 0.0

    def broadcast(self) -> None:
        super().broadcast()
        self._alone, self._weight = 0, 0.0
