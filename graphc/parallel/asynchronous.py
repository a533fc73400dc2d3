"""A parameter server on rank 0, and workers that fetch and push at their own pace.

A worker sends FETCH. The server answers GO and the params, or STOP. The worker then sends PUSH and its gradient.
Each of these short messages tells the other side that the long ones can now be taken without waiting.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.errors import GraphcError
from graphc.graph.dtypes import Array
from graphc.parallel.buffers import Flat, Snapshot
from graphc.parallel.compression import Exact
from graphc.parallel.function import PerShard, Request, ShardResult
from graphc.parallel.split import Split

SERVER = 0
FETCH, ANSWER, PUSH, DATA = range(4)
STOP, GO = 0.0, 1.0
STALENESS_A_WORKER = 4


class _Peer(PerShard):
    def __init__(self, request: Request, split: Split) -> None:
        super().__init__(request, split)
        if split.rows:
            raise GraphcError(
                f"the server sees no data, so the async mode cannot output {split.rows[0]!r}: only floating scalars"
            )
        self._params = Snapshot(split.fetched())
        self._channels = [*self._codecs(self._gradients, 1), *map(Exact, self._means.buffers)]

    def connect(self) -> None:
        super().connect()
        self._comm = self._world.comm.Dup()

    def synchronize(self) -> None:
        """Nothing to do: the server's params are the model, and workers fetch them."""

    def _receive_number(self, rank: int, tag: int) -> float:
        value = np.empty(1)
        self._receive([value], rank, tag)
        return float(value[0])

    def _send(self, buffers: Sequence[Array], rank: int, tag: int = DATA) -> None:
        for buffer in buffers:
            self._comm.Send(buffer, rank, tag)
            self.bytes_sent += buffer.nbytes

    def _receive(self, buffers: Sequence[Array], rank: int, tag: int = DATA) -> None:
        for buffer in buffers:
            self._comm.Recv(buffer, rank, tag)
            self.bytes_received += buffer.nbytes


class Server(_Peer):
    """A call ignores its arguments. It applies as many gradients as there are workers, whoever sends them."""

    def __init__(self, request: Request, split: Split) -> None:
        super().__init__(request, split)
        self._second = self._compile_update(self._split.shared)
        self._workers = range(1, self._world.size)
        limit = self._exchange.staleness
        self._leases = Leases(STALENESS_A_WORKER * len(self._workers) if limit is None else limit)
        self._turns = deque(self._workers)  # the workers without params, longest waiting first
        self._owed = Counter[int]()  # by rank: how many more pushes the server's calls have stood for than it has made
        self._looping = False
        self.pushes = Counter[int]()  # the gradients that have come from each rank
        self.stalest = 0  # the most updates that have come between a fetch and the use of its gradient

    def _step(self, arguments: Sequence[Any], by_name: Mapping[str, Any]) -> list[Array]:
        if self._calls % self._exchange.every == 0:
            self._owed.update(self._workers)
            weights, outputs = zip(*(self._apply_next() for _ in self._workers))
            self._latest = [_mean(values, weights) for values in zip(*outputs)]
        return [array.copy() for array in self._latest]

    def _apply_next(self) -> tuple[float, list[Array]]:
        worker = self._world.wait(self._next_to_push)
        self.stalest = max(self.stalest, self._leases.age(worker))
        weight = self._take_push(worker)
        self.pushes[worker] += 1
        self._owed[worker] -= 1
        for codec in self._channels:
            codec.decode()
        if not weight:  # the shard was empty, so there is no gradient to apply
            return weight, Flat(self._split.outputs).views
        return weight, self._second(*self._gradients.views, *self._means.views)

    def _next_to_push(self) -> int | None:
        for worker in list(self._turns):
            if self._leases.can_lend() and self._comm.Iprobe(worker, FETCH):
                self._answer(worker, GO)
        ready = next((worker for worker in self._leases.due() if self._comm.Iprobe(worker, PUSH)), None)
        self._require(worker for worker in self._workers if self._looping or self._owed[worker] > 0)
        return ready

    def _answer(self, worker: int, verdict: float) -> None:
        self._receive_number(worker, FETCH)
        self._send([np.array([verdict])], worker, ANSWER)
        if verdict == GO:
            self._params.take()
            self._send(self._params.buffers, worker)
            self._turns.remove(worker)
            self._leases.lend(worker)

    def _take_push(self, worker: int) -> float:
        weight = self._receive_number(worker, PUSH)
        self._receive([codec.message for codec in self._channels], worker)
        self._leases.settle(worker)
        self._turns.append(worker)
        return weight

    def _require(self, workers: Iterable[int]) -> None:
        for worker in workers:
            if self._world.has_departed(worker):
                self._world.fail(f"rank {worker} stopped while the server was still training")

    def steps(self, total: int, start: int = 0) -> Iterator[int]:
        self._begin()
        self._looping = True
        try:
            yield from range(start, total)
        finally:
            if not self._world.broken:
                self._stop_workers()

    def _stop_workers(self) -> None:
        """Answer each worker's next fetch with STOP. Gradients that are still under way are dropped."""
        working = set(self._workers)

        def all_stopped() -> bool:
            for worker in list(working):
                if self._comm.Iprobe(worker, PUSH):
                    self._take_push(worker)
                elif self._comm.Iprobe(worker, FETCH):
                    self._answer(worker, STOP)
                    working.remove(worker)
            self._require(working)
            return not working

        self._world.wait(all_stopped)
        self._calls, self._looping = 0, False
        self._owed.clear()


def _mean(values: Sequence[Array], weights: Sequence[float]) -> Array:
    if values[-1].dtype.kind != "f" or not any(weights):
        return values[-1]
    with np.errstate(all="ignore"):
        return np.asarray(np.average(values, 0, weights), values[-1].dtype)


class Worker(_Peer):
    """A call fetches the params and pushes a gradient. Its outputs are those of this rank's shard."""

    def __init__(self, request: Request, split: Split) -> None:
        super().__init__(request, split)
        self._first, self._second = self._compile_shard(), self._compile_update(self._split.own)
        self._holding = False  # whether the server is waiting for a push
        self._weight = 0.0  # the shards' total weight since the last push

    def _step(self, arguments: Sequence[Any], by_name: Mapping[str, Any]) -> list[Array]:
        due = self._calls % self._exchange.every == 0
        if due and not self._fetch():
            raise GraphcError("the server has left its `steps` loop, so every worker must be in one too")
        shard = self._first(arguments, by_name)
        outputs: list[Array] = self._second(*shard.gradients, *shard.means, *shard.carried)
        self._gather(shard)
        if due:
            self._push(shard)
        return outputs

    def _gather(self, shard: ShardResult) -> None:
        """Keep the weighted mean of the gradients since the last push."""
        self._weight += shard.weight
        share = shard.weight / self._weight if shard.weight else 0.0
        if share == 1 or not self._weight:
            self._gradients.fill(shard.gradients, share)
        elif share:
            with np.errstate(all="ignore"):
                for mean, gradient in zip(self._gradients.views, shard.gradients):
                    mean += share * (gradient - mean)

    def _await(self, ready: Callable[[], bool]) -> None:
        def ready_or_abandoned() -> bool:
            gone = self._world.has_departed(SERVER)
            if not (done := ready()) and gone:
                self._world.fail(f"the server, rank 0, stopped while rank {self._world.rank} was still training")
            return done

        self._world.wait(ready_or_abandoned)

    def _fetch(self) -> bool:
        if not self._holding:
            self._send([np.zeros(1)], SERVER, FETCH)
            self._await(lambda: self._comm.Iprobe(SERVER, ANSWER))
            self._holding = self._receive_number(SERVER, ANSWER) == GO
            if self._holding:
                self._receive(self._params.buffers, SERVER)
                self._params.restore()
        return self._holding

    def _push(self, shard: ShardResult) -> None:
        self._means.fill(shard.means, 1)
        with np.errstate(all="ignore"):
            for codec in self._channels:
                codec.encode()
        weight = np.array([self._weight])
        self._await(self._comm.Issend(weight, SERVER, PUSH).Test)
        self.bytes_sent += weight.nbytes
        self._send([codec.message for codec in self._channels], SERVER)
        self._holding, self._weight = False, 0.0

    def steps(self, total: int, start: int = 0) -> Iterator[int]:
        self._begin()
        try:
            for number in itertools.count(start):
                if self._calls % self._exchange.every == 0 and not self._fetch():
                    break
                yield number
        except GeneratorExit:  # an exception or a `break` in the loop
            self._world.depart()
            raise
        self._calls = 0


class Leases:
    """Bounds staleness: how many updates may come between a worker's fetch and its push.

    The server keeps the bound by waiting, so it drops no gradient. It lends params or applies a gradient only if all
    the workers that hold params can still be served in time, oldest first.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._version = 0
        self._held: dict[int, int] = {}  # the version that each worker fetched, oldest first

    def can_lend(self) -> bool:
        return len(self._held) <= self._limit

    def lend(self, worker: int) -> None:
        self._held[worker] = self._version

    def due(self) -> list[int]:
        """The workers whose gradient may be applied next."""
        for ahead, fetched in enumerate(self._held.values()):
            if self._version + ahead == fetched + self._limit:  # it would go stale if a later one came first
                return list(self._held)[: ahead + 1]
        return list(self._held)

    def age(self, worker: int) -> int:
        return self._version - self._held[worker]

    def settle(self, worker: int) -> None:
        del self._held[worker]
        self._version += 1
