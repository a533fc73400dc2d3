"""Plots how far back in time the gradient reaches in an RNN and an LSTM, trained with and without clipping.

The task is to add the two flagged numbers in a sequence of 50.
"""

from pathlib import Path
from typing import Any

import numpy as np
from common import adding_problem, parser
from matplotlib.figure import Figure

import graphc as gx
from graphc import nn

TIME, HIDDEN, BATCH = 50, 32, 32


def trained(kind: type[nn.Cell], clip_norm: float | None, steps: int, backend: str) -> dict[str, Any]:
    gx.seed(0)
    cell, head = kind(2, HIDDEN), nn.Linear(HIDDEN, 1)
    xs, sums = gx.input("xs", (TIME, "batch", 2)), gx.input("sums", ("batch",))
    _, hs = nn.unroll(cell, xs)
    loss = gx.losses.squared(head(hs[-1])[:, 0], sums)
    optimizer = gx.optim.SGD(0.3, momentum=0.9, clip_norm=clip_norm)
    updates = optimizer.minimize(loss)
    step = gx.compile([xs, sums], optimizer.grad_norm, updates, backend=backend)
    reach = gx.flip(gx.norm(gx.grad(loss, xs), axis=(1, 2)))  # by distance from the last step
    measure, test = gx.compile([xs, sums], (loss, reach), backend=backend), adding_problem(1000, TIME, seed=0)
    before, norms = measure(*test)[1], []
    for seed in range(1, steps + 1):
        norms.append(step(*adding_problem(BATCH, TIME, seed)))
        if norms[-1] > 100:
            print(f"{kind.__name__}: the gradient exploded, so training stopped at step {len(norms)}")
            break
    error, after = measure(*test)
    return {"error": error, "baseline": np.mean(test[1] ** 2), "before": before, "after": after, "norms": norms}


def main() -> None:
    arguments = parser(__doc__, steps=3000)
    arguments.add_argument("-o", "--output", type=Path, default=Path("gradient_flow.png"))
    options = arguments.parse_args()
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, kind in (("RNN", nn.RNNCell), ("LSTM", nn.LSTMCell)):
        for clip_norm in (None, 0.25):
            result = trained(kind, clip_norm, options.steps, options.backend)
            label = f"{name}, {'clipped' if clip_norm else 'not clipped'}"
            (line,) = left.semilogy(result["after"], label=label)
            right.semilogy(result["norms"], color=line.get_color(), linewidth=0.5, alpha=0.7)
            print(f"{label}: held-out squared error {result['error']:.4g} (baseline, 0: {result['baseline']:.4f})")
        left.semilogy(result["before"], ":", color=line.get_color(), label=f"{name}, before training")
    left.set(xlabel="steps back in time", ylabel="norm of the loss's gradient by that step's input")
    right.set(xlabel="training step", ylabel="norm of the params' gradient, before clipping")
    left.set_ylim(1e-20, 1e4)
    left.legend(loc="upper right", ncols=2)
    figure.savefig(options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
