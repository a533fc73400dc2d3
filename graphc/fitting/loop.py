"""The loop over epochs."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

import graphc as gx
from graphc.errors import GraphcError
from graphc.fitting.data import Data
from graphc.fitting.passes import Pass
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.optim.optimizer import Optimizer
from graphc.optim.updates import Updates
from graphc.settings import require_count
from graphc.storage import PathLike


@dataclass
class History:
    """Each score's mean in every epoch. `best_epoch` is the index of the lowest validation loss."""

    shuffle_seed: int = field(repr=False)
    train: dict[str, list[float]] = field(default_factory=dict)
    validation: dict[str, list[float]] = field(default_factory=dict)
    epochs: int = 0
    steps: int = 0
    best_epoch: int | None = None

    def record(self, train: dict[str, float], validation: dict[str, float]) -> None:
        lowest = math.inf if self.best_epoch is None else self.validation["loss"][self.best_epoch]
        if validation.get("loss", math.inf) < lowest:
            self.best_epoch = self.epochs
        for series, scores in ((self.train, train), (self.validation, validation)):
            for name, value in scores.items():
                series.setdefault(name, []).append(value)
        self.epochs += 1

    @property
    def epochs_since_best(self) -> int:
        return self.epochs if self.best_epoch is None else self.epochs - 1 - self.best_epoch


def fit(
    objective: Callable[..., Any],
    data: Any,
    optimizer: Optimizer,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = 32,
    batch_axis: int | Sequence[int] | None = None,
    shuffle: bool = True,
    validation: Any = None,
    patience: int | None = None,
    window: int | None = None,
    initial: Callable[[Any], Any] | None = None,
    params: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    **options: Any,
) -> History:
    """Minimize `objective(*batch)` over `data`, a tuple of arrays, for `epochs` or `steps`; by default one epoch.

    The objective returns a loss, or a dict of "loss" and metrics. It gets `training=` if it takes it.
    batch_size: None for the full batch, 1 for single samples.
    batch_axis: where the samples are, for all arrays or for each; 0 by default, and 1 with a `window`.
    validation: arrays like `data`, scored after each epoch.
    patience: stop after this many epochs without a lower validation loss. The best epoch's variables are restored.
    window, initial: truncated backpropagation through time. `objective(carry, *batch) -> (carry, loss)` sees
        `window` steps at a time, starting from the carry `initial(batch)`.
    checkpoint: a file that is written after each epoch. If it exists, the run continues from it.
    options: passed to `gx.compile`.
    """
    limits = {"epochs": epochs, "steps": steps, "batch_size": batch_size, "patience": patience, "window": window}
    _check(optimizer, limits, validation, initial)
    axis = int(window is not None) if batch_axis is None else batch_axis

    def learn(loss: Tensor) -> tuple[Updates, Tensor]:
        return optimizer.minimize(loss, params), gx.isfinite(optimizer.grad_norm)

    trainer = Pass(objective, Data("data", data, batch_size, axis, window), initial, learn, options)
    scorer = None
    if validation is not None:
        held_out = Data("validation", validation, batch_size and max(batch_size, 32), axis, window)
        scorer = Pass(objective, held_out, initial, None, options)
    variables = trainer.function.variables
    best = {name: gx.state(each.value, dtype=each.dtype) for name, each in variables.items() if patience}
    saved = variables | {f"best.{name}": each for name, each in best.items()}
    history = _resumed(checkpoint, saved)
    ends = [end for end in (steps, epochs and epochs * trainer.data.calls) if end]
    total = min(ends, default=trainer.data.calls)

    with _progress_bar(progress, total) as show:
        while history.steps < total and history.epochs_since_best < (patience or math.inf):
            rng = np.random.default_rng([history.shuffle_seed, history.epochs]) if shuffle else None
            for scores in itertools.islice(trainer.calls(rng), total - history.steps):
                history.steps += 1
                show(history, scores)
            *_, held_out_scores = [{}] if scorer is None else scorer.calls()
            history.record(scores, held_out_scores)
            show(history, scores)
            if history.epochs_since_best == 0:
                _copy(variables, best)
            if checkpoint is not None:
                gx.save(checkpoint, saved, {"fit": asdict(history)})
    if history.best_epoch is not None:
        _copy(best, variables)
    return history


def _check(optimizer: Any, limits: dict[str, int | None], validation: Any, initial: Any) -> None:
    require_count(1, **{name: value for name, value in limits.items() if value is not None})
    if not isinstance(optimizer, Optimizer):
        raise GraphcError(f"expected an optimizer, such as gx.optim.Adam(1e-3), but got {optimizer!r:.60}")
    if limits["patience"] and (validation is None or not (limits["epochs"] or limits["steps"])):
        raise GraphcError("`patience` needs `validation` to watch, and `epochs` or `steps` as an upper limit")
    if limits["window"] and initial is None:
        raise GraphcError("a `window` needs `initial`, which gives the first carry, such as `cell.initial`")


def _resumed(checkpoint: PathLike | None, variables: dict[str, Variable]) -> History:
    fresh = History(int(gx.random.generator().integers(2**63)))
    if checkpoint is None or not os.path.exists(checkpoint):
        return fresh
    if "fit" not in gx.load(checkpoint, {}, strict=False):
        raise GraphcError(f"{checkpoint} was not written by gx.fit, which would overwrite it: choose another file")
    return History(**gx.load(checkpoint, variables)["fit"])


def _copy(source: dict[str, Variable], target: dict[str, Variable]) -> None:
    for name in source.keys() & target.keys():
        target[name].value = source[name].value


@contextmanager
def _progress_bar(wanted: bool, total: int) -> Iterator[Callable[[History, dict[str, float]], None]]:
    if not wanted:
        yield lambda history, scores: None
        return
    from rich import console, progress, table  # slow to import

    columns = [progress.BarColumn(20), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
    text = progress.TextColumn("{task.description}", markup=False, table_column=table.Column(no_wrap=False))
    with progress.Progress(
        *columns, text, console=console.Console(stderr=True), refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)

        def show(history: History, scores: dict[str, float]) -> None:
            held_out = "".join(f", validation {name} {values[-1]:.4g}" for name, values in history.validation.items())
            bar.update(task, completed=history.steps, description=f"loss {scores['loss']:.4g}{held_out}")

        yield show
