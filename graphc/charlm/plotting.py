"""The picture of a run: its losses and its gradient's norm."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from graphc.charlm import metrics, run
from graphc.errors import GraphcError
from graphc.graph.dtypes import Array
from graphc.storage import write_atomically

_KEYS = ("step", "train_loss", "val_loss", "grad_norm")
_SMOOTHED_POINTS = 150


def plot(directory: str | Path, output: str | Path | None = None) -> Path:
    """Draw a run, finished or not, to `output` or else to plot.png in its directory. Returns the path."""
    path = Path(output or Path(directory, "plot.png"))
    rows = [[row.get(key) for key in _KEYS] for row in metrics.read(Path(directory, run.METRICS))]
    if not rows:
        raise GraphcError(f"{directory} has logged no step yet")
    picture, kind = figure(*np.array(rows, float).T), path.suffix[1:].lower()
    if kind not in picture.canvas.get_supported_filetypes():
        raise GraphcError(f"{path} does not end in a picture format, such as .png, .svg or .pdf")
    picture.savefig(data := io.BytesIO(), format=kind, dpi=120)
    write_atomically(path, data.getvalue())
    return path


def figure(steps: Array, train_loss: Array, val_loss: Array, grad_norm: Array) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise GraphcError("plots need matplotlib: pip install matplotlib") from None
    picture = Figure(figsize=(8, 6), layout="constrained")
    losses, norms = picture.subplots(2, sharex=True, height_ratios=(2, 1))
    _curve(losses, steps, train_loss, "training")
    if (validated := np.isfinite(val_loss)).any():
        label = f"validation (best {val_loss[validated].min():.3f})"
        losses.plot(steps[validated], val_loss[validated], "o-", color="C1", markersize=4, label=label)
    losses.set(ylabel="loss (nats a character)")
    losses.legend(loc="upper right")
    _curve(norms, steps, grad_norm, "gradient norm")
    norms.set(xlabel="step", ylabel="gradient norm, unclipped", yscale="log")
    return picture


def _curve(axes: Any, steps: Array, values: Array, label: str) -> None:
    """Every step faintly, under the means of short stretches."""
    parts = min(len(steps), _SMOOTHED_POINTS)
    means = [[part.mean() for part in np.array_split(series, parts)] for series in (steps, values)]
    axes.plot(steps, values, color="C0", alpha=0.25, linewidth=0.6)
    axes.plot(*means, color="C0", label=label, marker="." if parts == 1 else None)
    axes.grid(alpha=0.3)
