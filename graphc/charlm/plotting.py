"""The picture of a run: its losses and its gradient's norm."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from graphc.charlm import metrics, run
from graphc.errors import GraphcError
from graphc.graph.dtypes import Array
from graphc.runtime.storage import write_atomically

_SMOOTHED_POINTS = 150


def plot(directory: str | Path, output: str | Path | None = None) -> Path:
    """Draw a run, finished or not, to `output` or else to plot.png in its directory. Returns the path."""
    path = Path(output or Path(directory, "plot.png"))
    logged = metrics.read(run.locate(Path(directory), run.METRICS))
    rows = [[row.get(key) for key in ("step", *metrics.CURVES)] for row in logged]
    if not rows:
        raise GraphcError(f"{directory} has logged no step yet")
    save(figure(*np.array(rows, float).T), path)
    return path


def save(picture: Any, path: Path) -> None:
    """Write a matplotlib figure in the format that the path's suffix names."""
    kind = path.suffix[1:].lower()
    if kind not in picture.canvas.get_supported_filetypes():
        raise GraphcError(f"{path} does not end in a picture format, such as .png, .svg or .pdf")
    try:
        picture.savefig(data := io.BytesIO(), format=kind, dpi=120)
    except RuntimeError as error:  # a format may need another program, as .pgf needs TeX
        raise GraphcError(f"cannot draw {path}: {error}") from None
    write_atomically(path, data.getvalue())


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
    norms.set(xlabel="step", ylabel="gradient norm, unclipped", yscale="log" if (grad_norm > 0).any() else "linear")
    return picture


def _curve(axes: Any, steps: Array, values: Array, label: str) -> None:
    """Draw each step's value faintly, under the means of short runs of steps."""
    parts = min(len(steps), _SMOOTHED_POINTS)
    means = [[part.mean() for part in np.array_split(series, parts)] for series in (steps, values)]
    axes.plot(steps, values, color="C0", alpha=0.25, linewidth=0.6)
    axes.plot(*means, color="C0", label=label, marker="." if parts == 1 else None)
    axes.grid(alpha=0.3)
