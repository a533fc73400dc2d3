"""Small models and single ops that are unlike the main suite: narrow rows, odd axes, scalar loops, rare functions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.layers import Layers, Tensor
from benchmarks.models import Batch, Forward, Model, Shapes
from benchmarks.weights import Draw

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Indices:
    below: int
    shape: tuple[int, ...]


@dataclass
class Corner(Model):
    """`function(nn, *params, *inputs)`. With params it gives a loss to train on, and without them a result."""

    function: Function
    params: tuple[tuple[int, ...], ...]
    given: dict[str, tuple[int, ...] | Indices]
    batches = 4

    def __post_init__(self) -> None:
        self.trains = bool(self.params)

    def inputs(self) -> Shapes:
        shapes = {name: each.shape if isinstance(each, Indices) else each for name, each in self.given.items()}
        return {name: (f"n{first}", *rest) for name, (first, *rest) in shapes.items()}

    def batch(self, rng: np.random.Generator, index: int) -> Batch:
        return tuple(
            rng.integers(each.below, size=each.shape, dtype=np.int32)
            if isinstance(each, Indices)
            else rng.standard_normal(each, np.float32)
            for each in self.given.values()
        )

    def weights(self, draw: Draw) -> Any:
        return [draw.uniform(shape[-2] ** -0.5 if len(shape) > 1 else 0.5, *shape) for shape in self.params]

    def forward(self, nn: Layers, w: Any) -> Forward:
        return partial(self.function, nn, *map(nn.param, w))

    def products(self, w: Any) -> float:
        return 0  # they are seldom what takes the time


CORNERS: dict[str, Model] = {}


def corner(*params: tuple[int, ...], **given: tuple[int, ...] | Indices) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CORNERS[function.__name__.replace("_", "-")] = Corner(function, params, given)
        return function

    return register


@corner((64,), x=(20_000, 64), y=(20_000,))
def regression(nn: Layers, w: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ((nn.sigmoid(x @ w) - y) ** 2).mean()


@corner((12, 24), (24,), (24, 24), (24, 3), x=(8192, 12), labels=Indices(3, (8192,)))
def tabular(nn: Layers, w1: Tensor, b: Tensor, w2: Tensor, w3: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    return nn.cross_entropy(nn.relu(nn.relu(x @ w1 + b) @ w2) @ w3, labels)


@corner((2, 96), (96, 96), (96, 3), x=(4096, 2), y=(4096, 3))
def siren(nn: Layers, w1: Tensor, w2: Tensor, w3: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ((nn.xp.sin(nn.xp.sin(30 * (x @ w1)) @ w2) @ w3 - y) ** 2).mean()


@corner((10, 3), (10, 3), x=(20_000, 3))
def mixture(nn: Layers, means: Tensor, log_scales: Tensor, x: Tensor) -> Tensor:
    z = (x[:, None] - means) * nn.xp.exp(-log_scales)
    return -nn.logsumexp(-(0.5 * z * z + log_scales).sum(-1), -1).mean()


@corner((20_000, 64), (20_000, 64), words=Indices(20_000, (2048,)), contexts=Indices(20_000, (2048, 6)))
def skip_gram(nn: Layers, inner: Tensor, outer: Tensor, words: Tensor, contexts: Tensor) -> Tensor:
    scores = (inner[words][:, None] * outer[contexts]).sum(-1)
    return nn.logsumexp(scores, -1).mean() - scores[:, 0].mean()


@corner((48, 48), (48, 48), x=(5000, 48), neighbours=Indices(5000, (5000, 8)))
def graph_network(nn: Layers, w1: Tensor, w2: Tensor, x: Tensor, neighbours: Tensor) -> Tensor:
    for w in (w1, w2):
        x = x + nn.relu((x @ w)[neighbours].mean(1))
    return (x * x).mean()


@corner((64, 64), (64, 64), (64, 64), x=(4, 512, 64))
def long_attention(nn: Layers, wq: Tensor, wk: Tensor, wv: Tensor, x: Tensor) -> Tensor:
    q, k, v = (nn.xp.swapaxes((x @ w).reshape((-1, 512, 2, 32)), 1, 2) for w in (wq, wk, wv))
    return (nn.causal_attention(q, k, v) ** 2).mean()


@corner((49, 49), (72, 72), x=(32, 49, 72))
def mixer(nn: Layers, across: Tensor, along: Tensor, x: Tensor) -> Tensor:
    x = x + nn.gelu(x.mT @ across).mT
    return ((x + nn.gelu(x @ along)) ** 2).mean()


@corner((7, 96), (96,), x=(16, 406, 96))
def depthwise(nn: Layers, taps: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    x = x * scale
    return (nn.relu(sum(x[:, i : i + 400] * taps[i] for i in range(7))) ** 2).mean()


@corner((3,), returns=(5000,))
def garch(nn: Layers, w: Tensor, returns: Tensor) -> Tensor:
    base, shock, keep = nn.sigmoid(w[0]), nn.sigmoid(w[1]), nn.sigmoid(w[2])
    variances = nn.scan(lambda v, r: (base + shock * r * r + keep * v, v), nn.zeros() + 1, returns)[1]
    return (nn.xp.log(variances) + returns**2 / variances).mean()


@corner((4, 4), (4, 2), seen=(1000, 2))
def linear_filter(nn: Layers, move: Tensor, observe: Tensor, seen: Tensor) -> Tensor:
    def update(state: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        state = 0.5 * state @ move
        error = y - state @ observe
        return state + 0.1 * observe @ error, error

    return (nn.scan(update, nn.zeros(4), seen)[1] ** 2).mean()


@corner((2, 32), (32, 2), path=(100, 16, 2))
def neural_ode(nn: Layers, w1: Tensor, w2: Tensor, path: Tensor) -> Tensor:
    def slope(y: Tensor) -> Tensor:
        return nn.xp.tanh(y @ w1) @ w2

    def midpoint(y: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        return y + 0.1 * slope(y + 0.05 * slope(y)), y - seen

    return (nn.scan(midpoint, path[0], path)[1] ** 2).mean()


@corner((17, 17), (40, 17), x=(60, 32, 40))
def crf(nn: Layers, moves: Tensor, w: Tensor, x: Tensor) -> Tensor:
    def forward(alpha: Tensor, emitted: Tensor) -> tuple[Tensor, Tensor]:
        return (nn.logsumexp(alpha[:, :, None] + moves, 1) + emitted,) * 2

    return nn.logsumexp(nn.scan(forward, nn.zeros(x.shape[1], 17), x @ w)[0], -1).mean()


@corner((96, 96), (96,), (96, 96), memory=(30, 16, 96), x=(30, 16, 96))
def additive_attention(nn: Layers, w: Tensor, v: Tensor, u: Tensor, memory: Tensor, x: Tensor) -> Tensor:
    keys = memory @ u

    def attend(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        weights = nn.softmax(nn.xp.tanh(keys + h @ w) @ v, 0)
        return (nn.xp.tanh(x + (weights[..., None] * memory).sum(0)),) * 2

    return (nn.scan(attend, x[0], x)[1] ** 2).mean()


@corner((64, 16), (64, 64), (64, 32), x=(128, 8, 64))
def selective_scan(nn: Layers, log_decay: Tensor, w_step: Tensor, w_bc: Tensor, x: Tensor) -> Tensor:
    def advance(state: Tensor, now: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        x, step, b, c = now
        state = nn.xp.exp(-step[..., None] * nn.xp.exp(log_decay)) * state + (step * x)[..., None] * b[:, None]
        return state, (state * c[:, None]).sum(-1)

    sequences = (x, nn.sigmoid(x @ w_step), *nn.split(x @ w_bc, 2))
    return (nn.scan(advance, nn.zeros(8, 64, 16), sequences)[1] ** 2).mean()


@corner((32, 96), x=(64, 16, 32))
def fast_weights(nn: Layers, w: Tensor, x: Tensor) -> Tensor:
    def delta_rule(memory: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = nn.split(now[:, None], 3)
        k = nn.softmax(k)
        memory = memory + k.mT @ (v - k @ memory)
        return memory, q @ memory

    return (nn.scan(delta_rule, nn.zeros(16, 32, 32), x @ w)[1] ** 2).mean()


@corner(x=(200_000,))
def running_sum(nn: Layers, x: Tensor) -> Tensor:
    return (x * x).cumsum(0)


@corner(x=(1000, 500))
def running_sums(nn: Layers, x: Tensor) -> Tensor:
    return x.cumsum(1)


@corner(x=(1000, 500))
def column_softmax(nn: Layers, x: Tensor) -> Tensor:
    return nn.softmax(x, 0)


@corner(x=(200_000, 5))
def narrow_softmax(nn: Layers, x: Tensor) -> Tensor:
    return nn.softmax(x)


@corner(x=(200_000, 6))
def narrow_sums(nn: Layers, x: Tensor) -> Tensor:
    return x.sum(1)


@corner(x=(300_000, 3))
def standardise(nn: Layers, x: Tensor) -> Tensor:
    centred = x - x.mean(0)
    return centred / nn.xp.sqrt((centred * centred).mean(0))


@corner(x=(2_000_000,))
def vector_range(nn: Layers, x: Tensor) -> Tensor:
    return x.max() - x.min()


@corner(x=(500_000,))
def waves(nn: Layers, x: Tensor) -> Tensor:
    return nn.xp.sin(x) * nn.xp.cos(3 * x) + nn.xp.atan2(x, 1 + x * x)


@corner(x=(500_000,), y=(500_000,))
def powers(nn: Layers, x: Tensor, y: Tensor) -> Tensor:
    return nn.sigmoid(x) ** 2.2 + (1 + x * x) ** nn.xp.tanh(y)


@corner(x=(1000, 1000))
def transpose(nn: Layers, x: Tensor) -> Tensor:
    return x + x.T


@corner(a=(20_000, 4, 4), b=(20_000, 4, 4))
def small_products(nn: Layers, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@corner(a=(4000, 300), b=(300, 2))
def thin_product(nn: Layers, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@corner(x=(1, 600), w=(600, 1500), v=(600, 1500))
def one_row(nn: Layers, x: Tensor, w: Tensor, v: Tensor) -> Tensor:
    return nn.relu(x @ w) @ v.T


@corner(x=(64, 5000))
def top_k(nn: Layers, x: Tensor) -> Tensor:
    return nn.top_k(x, 40)[0]


@corner(x=(2000, 8), centres=(100, 8))
def nearest(nn: Layers, x: Tensor, centres: Tensor) -> Tensor:
    return ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
