"""What measured steps and counted bytes predict for more machines than there are to run on."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.parallel.variants import SYNC, VARIANTS
from graphc.parallel import compression
from graphc.parallel.options import Exchange

RANKS = (4, 8, 16, 32, 64)
COLLECTIVES = 4  # the meeting, the scalars, and two passes for the gradient; each takes log2(ranks) hops


class Network(NamedTuple):
    name: str
    bytes_per_second: float
    latency: float


NETWORKS = (
    Network("1 Gbit/s", 1e9 / 8, 100e-6),
    Network("10 Gbit/s", 1e10 / 8, 25e-6),
    Network("100 Gbit/s", 1e11 / 8, 2e-6),
)


def rows(alone: float, seconds: Mapping[str, float], gradient: np.ndarray) -> list[dict[str, str]]:
    """Throughput over one process's, when each rank has a machine, a link and a batch of its own.

    `alone` is one process's step. `seconds` are those of two ranks with that batch each, to which the wire is added.
    """
    table = []
    for network in NETWORKS:
        for name, options in VARIANTS.items():
            steps = [seconds[name] + _wire(Exchange(**options), gradient, ranks, network) for ranks in RANKS]
            table.append(_row(network, name, [ranks * alone / step for ranks, step in zip(RANKS, steps)]))
        transfer = gradient.nbytes / network.bytes_per_second  # a worker waits for one each way
        turn = seconds[SYNC] + 2 * transfer + 4 * network.latency
        table.append(_row(network, "async, at most", [alone * min((n - 1) / turn, 0.5 / transfer) for n in RANKS]))
    return table


def _wire(exchange: Exchange, gradient: np.ndarray, ranks: int, network: Network) -> float:
    sent = compression.codec(gradient, exchange.compress, exchange.density, ranks).traffic(ranks)
    return (sent / network.bytes_per_second + COLLECTIVES * math.log2(ranks) * network.latency) / exchange.every


def _row(network: Network, name: str, speedups: list[float]) -> dict[str, str]:
    return {"link": network.name, "mode": name} | {f"{n} ranks": f"{x:.1f}x" for n, x in zip(RANKS, speedups)}
