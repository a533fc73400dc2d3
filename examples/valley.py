"""Plots each optimizer's path down a narrow valley, 100 times as curved across as along."""

from pathlib import Path
from typing import Any

import numpy as np
from common import parser
from matplotlib.figure import Figure

import graphc as gx

START = (-4.0, 1.0)
OPTIMIZERS = {
    "SGD": gx.optim.SGD(0.019),
    "Nesterov": gx.optim.SGD(0.005, momentum=0.9, nesterov=True),
    "Momentum": gx.optim.Momentum(0.1),
    "AdaGrad": gx.optim.AdaGrad(0.8),
    "Adadelta": gx.optim.Adadelta(1.0, eps=1e-3),
    "RMSProp": gx.optim.RMSProp(0.05),
    "Adam": gx.optim.Adam(0.2),
    "AdaMax": gx.optim.AdaMax(0.3),
    "Nadam": gx.optim.Nadam(0.2),
}


def height(x: Any, y: Any) -> Any:
    """Takes tensors and arrays alike."""
    return (x**2 + 100 * y**2) / 2


def main() -> None:
    arguments = parser(__doc__, steps=100)
    arguments.add_argument("-o", "--output", type=Path, default=Path("valley.png"))
    options = arguments.parse_args()
    figure = Figure(figsize=(12, 8), layout="constrained")
    grid = np.meshgrid(np.linspace(-4.5, 2, 200), np.linspace(-1.2, 1.2, 200))
    for axes, (name, optimizer) in zip(figure.subplots(3, 3, sharex=True, sharey=True).flat, OPTIMIZERS.items()):
        point = gx.param(START)
        step = gx.compile([], point, optimizer.minimize(height(*point)), backend=options.backend)
        path = np.array([*(step() for _ in range(options.steps)), point.value])
        axes.contour(*grid, height(*grid), np.geomspace(0.1, 80, 9), colors="lightgrey")
        axes.plot(*path.T, ".-", markersize=3, linewidth=0.8)
        axes.set_title(f"{name}, lr {optimizer.lr}")
        print(f"{name}: final height {height(*path[-1]):.2g} (baseline, standing still: {height(*START):.2g})")
    figure.savefig(options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
