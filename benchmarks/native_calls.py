"""`python -m benchmarks.native_calls`: what a `gx.host_call` adds to each step of a scan, from Python and natively."""

import functools
import time
import timeit
from collections.abc import Callable
from typing import Annotated, Any

import numba
import numpy as np
import typer

import graphc as gx
from graphc.cli.bench import table
from graphc.cli.bench.command import Rounds


def scalar(carry: Any, x: Any) -> Any:
    return 0.5 * carry[()] + x[()]


def vector(carry: Any, x: Any) -> Any:
    return carry + x


def two_results(carry: Any, x: Any) -> Any:
    return carry + x, x.argmax()


# A name, the function, the shape of the carry, and what follows the carry among its results.
CASES: list[tuple[str, Callable[..., Any], tuple[int, ...], tuple[gx.Tensor, ...]]] = [
    ("a scalar", scalar, (), ()),
    ("a new vector of 16", vector, (16,), ()),
    ("that and an index", two_results, (16,), (gx.zeros((), "int32"),)),
]


def scanning(function: Callable[..., Any], shape: tuple[int, ...], others: tuple[gx.Tensor, ...]) -> gx.Function:
    def step(carry: gx.Tensor, x: gx.Tensor) -> Any:
        results = gx.host_call(function, carry, x, like=(carry, *others) if others else carry)
        return results if others else (results, None)

    xs = gx.input("xs", ("time", *shape))
    return gx.compile([xs], gx.scan(step, gx.zeros(shape), xs), backend="numba", threads=1)


def main(rounds: Rounds = 5, steps: Annotated[int, typer.Option(min=1, help="Of the scan.")] = 20_000) -> None:
    """Time a scan whose step is one host call, of a Python function and of the same under `numba.njit`."""
    rows = []
    for name, function, shape, others in CASES:
        data, jitted = np.ones((steps, *shape), "float32"), numba.njit(function)
        jitted(np.array(data[0]), np.array(data[0]))  # Numba's own compile time is not counted
        row = {"result": name}
        for label, each in (("Python", function), ("njit", jitted)):
            start = time.perf_counter()
            scan = scanning(each, shape, others)
            scan(data[:1])
            row[f"{label}, s to compile"] = table.seconds(time.perf_counter() - start)
            best = min(timeit.repeat(functools.partial(scan, data), number=1, repeat=rounds))
            row[f"{label}, µs a step"] = table.number(1e6 * best / steps)
        rows.append(row)
    print(table.markdown(rows))


if __name__ == "__main__":
    typer.run(main)
