"""The training step of one rank among several. Each reads its own streams of the batch."""

import math
import time
from collections.abc import Generator, Mapping
from dataclasses import asdict
from typing import Any

import graphc as gx
from graphc.charlm.corpus import Corpus
from graphc.charlm.model import Model, Reading
from graphc.charlm.settings import Engine
from graphc.charlm.step import TrainingStep
from graphc.errors import GraphcError
from graphc.parallel import agreement
from graphc.parallel.options import Exchange
from graphc.parallel.world import world

_PATIENCE_SECONDS = 3.0


class RankStep(TrainingStep):
    """`state` has the carry of the whole batch, so that a checkpoint resumes with any number of ranks."""

    function: gx.parallel.ParallelFunction

    def __init__(self, model: Model, corpus: Corpus, engine: Engine, exchange: Exchange, schedule: object) -> None:
        self._exchange, self._world = exchange, world()
        agreement.require([f"the text {corpus.digest[:12]}", repr(model.settings), repr(schedule)])
        workers = exchange.place(self._world.rank, self._world.size)[1]
        if corpus.batch < workers:
            raise GraphcError(f"a batch of {corpus.batch} cannot be divided among {workers} ranks: raise --batch")
        self._rows = gx.parallel.share(corpus.batch, exchange.mode)
        super().__init__(model, corpus, engine, self._rows)
        self._whole = dict(zip(self._reading.updates, Reading(model, corpus.batch).updates))
        self.state = {name: self._whole.get(each, each) for name, each in self.state.items()}
        self._signalled = math.inf

    def _compile(self, engine: Engine, outputs: Any, updates: Mapping[Any, Any]) -> gx.parallel.ParallelFunction:
        weight, options = self._rows.stop - self._rows.start, asdict(engine) | asdict(self._exchange)
        return gx.parallel.compile(self._reading.inputs, outputs, updates, split=False, weight=weight, **options)

    def _part(self, carry: gx.Variable) -> tuple[slice, ...]:
        """Where this rank's carry lies in the whole."""
        return tuple(slice(None) if a == b else self._rows for a, b in zip(carry.shape, self._whole[carry].shape))

    def begin(self, done: int) -> int:
        self._world.barrier("the start of training")
        done, values = self._world.comm.bcast((done, [whole.value for whole in self._whole.values()]))
        for carry, value in zip(self._whole, values):
            carry.value = value[self._part(carry)]
        return int(done)

    def turns(self, done: int, total: int) -> Generator[int, None, None]:
        yield from self.function.steps(total, done)

    def should_stop(self, number: int, signalled: bool) -> bool:
        if self._exchange.mode == "sync":
            return number % self._exchange.every == 0 and bool(
                self._world.barrier("the end of a step", signalled).any()
            )
        if signalled:
            self._signalled = min(self._signalled, time.monotonic())
        # A launcher signals all ranks. Then the server saves and dismisses the workers, which need only wait.
        return signalled if self._world.rank == 0 else time.monotonic() > self._signalled + _PATIENCE_SECONDS

    def settle(self) -> dict[str, Any]:
        function = self.function
        if self._exchange.mode == "async":  # workers are each at another step, so their carries are not kept
            return {"bytes_sent": function.bytes_sent + function.bytes_received}
        function.synchronize()
        self._world.barrier("a checkpoint")
        parts = self._world.comm.gather([(self._part(carry), carry.value) for carry in self._whole])
        for whole, pieces in zip(self._whole.values(), zip(*parts or ())):
            value = whole.value.copy()
            for place, piece in pieces:
                value[place] = piece
            whole.value = value
        return {"bytes_sent": function.bytes_sent * self._world.size}
