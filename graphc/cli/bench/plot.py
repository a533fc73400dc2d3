"""The chart of `graphc bench --plot`."""

from pathlib import Path

from graphc.charlm import plotting
from graphc.cli.bench.backends import Measurements
from graphc.errors import GraphcError


def check(path: Path) -> None:
    """Refuse now what would otherwise fail after all the measuring."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise GraphcError("--plot needs matplotlib: pip install matplotlib") from None
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise GraphcError(f"{path}: the name of a plot must end in one of {', '.join(f'.{each}' for each in formats)}")
    if not path.parent.is_dir():
        raise GraphcError(f"{path}: there is no folder {path.parent}")


def save(path: Path, measurements: Measurements, title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes, sizes = figure.subplots(), list(measurements)
    for name in measurements[sizes[0]]:
        results = [each[name] for each in measurements.values()]
        (line,) = axes.loglog(sizes, [1e3 * result.seconds for result in results], "o-", label=name)
        low, high = ([1e3 * pick(result.bursts) for result in results] for pick in (min, max))
        axes.fill_between(sizes, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set_xticks(sizes, [str(size) for size in sizes])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="hidden size", ylabel="ms a training step")
    axes.set_title(title, fontsize="medium", wrap=True)
    axes.legend()
    plotting.save(figure, path)
