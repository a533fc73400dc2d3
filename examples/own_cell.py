"""A cell of one's own, the minimal gated unit, learns to add the two flagged numbers in a sequence of 50."""

from typing import Any

import graphc as gx
from graphc import nn


class MinimalGatedUnit(nn.Layer):
    def __init__(self, inputs: int, hidden: int) -> None:
        self.hidden = hidden
        self.gate, self.candidate = nn.Linear(hidden + inputs, hidden), nn.Linear(hidden + inputs, hidden)

    def initial(self, batch: Any) -> gx.Tensor:
        return gx.zeros((batch, self.hidden))

    def __call__(self, h: gx.Tensor, x: gx.Tensor) -> tuple[gx.Tensor, gx.Tensor]:
        f = gx.sigmoid(self.gate(gx.concat([h, x], axis=-1)))
        h = (1 - f) * h + f * gx.tanh(self.candidate(gx.concat([f * h, x], axis=-1)))
        return h, h


def main() -> None:
    from common import adding_problem, parser  # here, so that `graphc charlm train --cell` needs only this file

    options = parser(__doc__, steps=2000).parse_args()
    cell, head = MinimalGatedUnit(2, 32), nn.Linear(32, 1)

    def objective(xs: gx.Tensor, sums: gx.Tensor) -> gx.Tensor:
        h, _ = gx.scan(cell, cell.initial(xs.shape[1]), xs)
        return gx.losses.squared(head(h)[:, 0], sums)

    train, test = adding_problem(20_000, 50, seed=0), adding_problem(1000, 50, seed=1)
    optimizer = gx.optim.Adam(gx.optim.cosine_decay(1e-2, options.steps), clip_norm=1.0)
    history = gx.fit(
        objective, train, optimizer, steps=options.steps, batch_axis=(1, 0), validation=test, backend=options.backend
    )
    error, baseline = history.validation["loss"][-1], ((test[1] - train[1].mean()) ** 2).mean()
    print(f"held-out squared error {error:.4f} (baseline, the mean: {baseline:.4f})")


if __name__ == "__main__":
    main()
