"""`python -m benchmarks.capabilities`: work that should cost only what it touches, beside a peer or its own ideal."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import graphc as gx

Call = Callable[[], Any]
_ROUNDS, _BURST_SECONDS = 7, 0.1
_RNG = np.random.default_rng(0)


class Pair(NamedTuple):
    work: str
    ours: Call
    beside: str
    other: Call


def _normal(*shape: int) -> Any:
    return _RNG.standard_normal(shape, np.float32)


def _called(outputs: Any, feed: dict[Any, Any], updates: Any = None) -> Call:
    return functools.partial(gx.compile(list(feed), outputs, updates), *feed.values())


def state_writes() -> Iterator[Pair]:
    import jax

    i, row = gx.input("i", (), "int32"), gx.input("row", (256,))
    feed = {i: np.array(7, np.int32), row: _normal(256)}
    for method in ("set", "add", "max"):
        state, held = gx.state(np.zeros((262_144, 256), np.float32)), [jax.numpy.zeros((262_144, 256))]
        jitted = jax.jit(lambda x, i, row, method=method: getattr(x.at[i], method)(row), donate_argnums=0)

        def peer(jitted: Any = jitted, held: Any = held) -> None:
            held[0] = jitted(held[0], *feed.values()).block_until_ready()

        ours = _called([], feed, {state: getattr(state.at[i], method)(row)})
        yield Pair(f"`.at[i].{method}` on one row of a 256 MB state", ours, "JAX, donated", peer)


def _buffered(xp: Any, scan: Any, xs: Any) -> Any:
    """Each step reads an earlier row of a buffer and writes its own."""

    def step(buffer: Any, now: Any) -> Any:
        t, x = now
        return buffer.at[t].set(xp.tanh(x + buffer[t // 2])), None

    return scan(step, xp.zeros(xs.shape), (xp.arange(xs.shape[0]), xs))[0].sum()


def buffers() -> Iterator[Pair]:
    import jax

    xs = gx.input("xs", ("time", 8, 64))
    loss = _buffered(gx, gx.scan, xs)
    jitted = jax.jit(jax.value_and_grad(functools.partial(_buffered, jax.numpy, jax.lax.scan)))
    for steps in (1000, 4000):
        data = _normal(steps, 8, 64)
        peer = functools.partial(lambda data: jax.block_until_ready(jitted(data)), jax.numpy.asarray(data))
        ours = _called([loss, gx.grad(loss, xs)], {xs: data})
        yield Pair(f"a buffer in a scan of {steps:,} steps, with its gradient", ours, "JAX", peer)


def embeddings() -> Iterator[Pair]:
    import torch

    tokens, weights = _RNG.integers(0, 1_000_000, 700), _normal(1_000_000, 64)
    rules = [
        ("SGD", gx.optim.SGD(0.1, clip_norm=1.0), torch.optim.SGD),
        ("AdaGrad", gx.optim.AdaGrad(0.1, clip_norm=1.0), torch.optim.Adagrad),
        ("lazy Adam", gx.optim.Adam(0.1, lazy=True, clip_norm=1.0), torch.optim.SparseAdam),
    ]
    for name, ours, theirs in rules:
        table, rows = gx.param(weights), gx.input("rows", ("n",), "int64")
        embedding = torch.nn.Embedding.from_pretrained(torch.tensor(weights), freeze=False, sparse=True)

        def peer(embedding: Any = embedding, optimizer: Any = theirs(embedding.parameters(), 0.1)) -> None:  # noqa: B008
            optimizer.zero_grad()
            embedding(torch.from_numpy(tokens)).square().mean().backward()
            optimizer.step()

        loss = gx.mean(table[rows] ** 2)
        step = _called(loss, {rows: tokens}, ours.minimize(loss))
        yield Pair(
            f"700 rows of a 1,000,000 x 64 embedding, {name} with clipping", step, "PyTorch sparse, no clipping", peer
        )


def branches() -> Iterator[Pair]:
    small, large = (
        gx.param(_normal(256, 256) / 16),
        [gx.param(_normal(*shape) / 32) for shape in [(256, 4096), (4096, 256)]],
    )
    xs, flags = gx.input("xs", ("time", 32, 256)), gx.input("flags", ("time",), "bool")

    def light(h: gx.Tensor) -> gx.Tensor:
        return gx.tanh(h @ small)

    def heavy(h: gx.Tensor) -> gx.Tensor:
        return gx.tanh(gx.relu(h @ large[0]) @ large[1])

    def trained(step: Any, params: Any, taken: bool) -> Call:
        loss = gx.scan(lambda h, now: (step(h + now[0], now[1]), None), gx.zeros((32, 256)), (xs, flags))[0].sum()
        norms = [gx.sum(g * g) for g in gx.grad(loss, params)]
        return _called(norms, {xs: _normal(50, 32, 256), flags: np.full(50, taken)})

    for name, taken, alone, params in (("light", False, light, [small]), ("heavy", True, heavy, large)):
        ours = trained(lambda h, flag: gx.cond(flag, heavy, light, h), [small, *large], taken)
        other = trained(lambda h, _, alone=alone: alone(h), params, taken)
        yield Pair(f"`cond` in a scan with its gradient, {name} side taken", ours, "that side alone", other)


def while_loops() -> Iterator[Pair]:
    weights, count = gx.param(_normal(256, 256) / 16), gx.input("count", (), "int32")

    def looped(max_steps: int, with_gradient: bool) -> Call:
        def body(carry: Any) -> Any:
            return carry[0] + 1, gx.tanh(carry[1] + gx.random.normal((32, 256)) @ weights)

        loss = gx.while_loop(lambda carry: carry[0] < count, body, (0, gx.zeros((32, 256))), max_steps)[1].sum()
        return _called(gx.grad(loss, weights) if with_gradient else loss, {count: np.array(3, np.int32)})

    for with_gradient in (False, True):
        work = f"3 steps of a `while_loop` with `max_steps=100_000`{', with its gradient' * with_gradient}"
        yield Pair(work, looped(100_000, with_gradient), "`max_steps=3`", looped(3, with_gradient))


def _burst(call: Call) -> float:
    """The median time of a call. The pause lets the other side's threads go to sleep."""
    time.sleep(_BURST_SECONDS / 2)
    times, end = list[float](), time.perf_counter() + _BURST_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    print("| work | ms | beside | ms | its time over ours |\n|---|---|---|---|---|")
    for group in (state_writes, buffers, embeddings, branches, while_loops):
        for pair in group():
            rounds = [(_burst(pair.ours), _burst(pair.other)) for _ in range(_ROUNDS + 1)][1:]
            ours, other = (statistics.median(times) * 1e3 for times in zip(*rounds))
            ratio = statistics.median(b / a for a, b in rounds)
            print(f"| {pair.work} | {ours:.3g} | {pair.beside} | {other:.3g} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
