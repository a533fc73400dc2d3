"""What the functions of both modes share: the two compiled halves, and the buffers between them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphc import ops
from graphc.graph import tree
from graphc.graph.dtypes import FLOAT32, FLOAT64, Array
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.parallel import compression, cuda_devices
from graphc.parallel.buffers import Flat, Snapshot
from graphc.parallel.options import Exchange
from graphc.parallel.split import Split
from graphc.parallel.splitter import Splitter
from graphc.parallel.step import DeclaredStep
from graphc.parallel.world import world
from graphc.runtime.function import Function
from graphc.validation import require_nonnegative

FirstHalf = Callable[[Sequence[Any], Mapping[str, Any]], list[list[Array]]]

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Request:
    """The arguments of `compile`, checked."""

    inputs: Sequence[Tensor | Size]
    structure: Any
    splitter: Splitter | None
    exchange: Exchange
    compile_first: Callable[..., Function]
    compile_second: Callable[..., Function]


class ShardResult(NamedTuple):
    """What the first half made of one rank's data."""

    weight: float
    gradients: list[Array]
    means: list[Array]
    carried: list[Array]
    rows: list[Array]


class ParallelFunction(ABC):
    """A training step that all ranks call together.

    variables: as a `gx.Function`'s, under the same names.
    own: those of them that follow this rank's data, such as a carry, and so differ from rank to rank.
    halves: the functions that this rank has compiled: up to the gradients, and from them on. A server has no first.
    bytes_sent, bytes_received: by this rank, in all steps so far.
    """

    def __init__(self, request: Request, step: DeclaredStep, gradients: Sequence[Tensor]) -> None:
        self._request, self._exchange, self._world = request, request.exchange, world()
        self._name = f"parallel function {next(_numbers)}"
        self.variables = step.variables
        self.own: dict[str, Variable] = {}
        self.bytes_sent = self.bytes_received = 0
        self.halves: list[Function] = []
        self._calls, self._begun = 0, False
        self._gradients = Flat(gradients, zeros=cuda_devices.zeros if self._exchange.cuda_aware else np.zeros)

    def __call__(self, /, *arguments: Any, **by_name: Any) -> Any:
        self._begin()
        results = self._step(arguments, by_name)
        self._calls += 1
        return tree.refill(self._request.structure, results)

    @abstractmethod
    def _step(self, arguments: Sequence[Any], by_name: Mapping[str, Any]) -> list[Array]: ...

    @abstractmethod
    def steps(self, total: int, start: int = 0) -> Iterator[int]:
        """`range(start, total)` for a loop that makes one call a turn. Async workers go on until the server is done."""

    @abstractmethod
    def synchronize(self) -> None:
        """Average what ranks have learned alone since the last exchange, in the sync mode with `every` above 1."""

    def broadcast(self) -> None:
        """Give every rank the values of rank 0, except for `own`. Compiling and the first call both do this."""
        self._world.barrier(f"a broadcast of {self._name}")
        snapshot = Snapshot([each for name, each in self.variables.items() if name not in self.own])
        snapshot.take()
        for buffer in snapshot.buffers:
            self._world.comm.Bcast(buffer)
        snapshot.restore()

    def explain(self, code: bool = False, *, brief: bool = False) -> str:
        """Print what `gx.Function.explain` does for each of `halves`, and return the text."""
        from graphc.program.explain import Explanation

        return Explanation("\n".join(half.explain(code, brief=brief) for half in self.halves))

    def connect(self) -> None:
        """Set up communication, and broadcast. `compile` calls it once, when all ranks have compiled."""
        self.broadcast()

    def _begin(self) -> None:
        if not self._begun:  # a checkpoint may have been loaded since compiling, on rank 0 alone
            self.broadcast()
            self._begun = True

    def _compile_first(self, results: Any, extra: Sequence[Tensor] = ()) -> FirstHalf:
        """`results` has lists of tensors, the gradients first. The inputs `extra` follow the step's own."""
        request, on_device = self._request, self._exchange.cuda_aware
        # A call returns device arrays if any of its inputs is one, so an unused input keeps the results there.
        device_input = {"on the device": cuda_devices.zeros(1, FLOAT32)} if on_device else {}
        function = request.compile_first(
            [*request.inputs, *extra, *(ops.input(name, (1,)) for name in device_input)], results
        )
        self.halves.append(function)

        def run(arguments: Sequence[Any], by_name: Mapping[str, Any]) -> list[list[Array]]:
            found = function(*arguments, **by_name, **device_input)
            return [
                part if on_device and i == 0 else [*map(cuda_devices.to_host, part)] for i, part in enumerate(found)
            ]

        return run

    def _compile_second(self, *arguments: Any) -> Function:
        self.halves.append(self._request.compile_second(*arguments))
        return self.halves[-1]

    def _codecs(self, flat: Flat, ranks: int) -> list[compression.Exact]:
        exchange = self._exchange
        return [compression.codec(buffer, exchange.compress, exchange.density, ranks) for buffer in flat.buffers]


class PerShard(ParallelFunction):
    """Each rank computes the step on its shard as if that were the whole batch, and the results are averaged."""

    def __init__(self, request: Request, split: Split) -> None:
        super().__init__(request, split.step, split.gradients)
        self._split, self._means = split, Flat(split.means, FLOAT64)
        self.own = {name: each for name, each in self.variables.items() if each in split.own}

    def _compile_shard(self) -> Callable[[Sequence[Any], Mapping[str, Any]], ShardResult]:
        first, splitter = self._compile_first(self._split.first_half(self._world.rank)), self._request.splitter

        def run(arguments: Sequence[Any], by_name: Mapping[str, Any]) -> ShardResult:
            if splitter is not None:
                arguments, by_name = splitter(arguments, by_name)[0], {}
            gradients, [weight], *rest = first(arguments, by_name)
            require_nonnegative(weight=float(weight))
            return ShardResult(float(weight), gradients, *rest)

        return run

    def _compile_update(self, targets: Iterable[Variable]) -> Function:
        return self._compile_second(*self._split.second_half(targets))
