"""`fit`: checking its arguments, and setting a run up."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphc import ops
from graphc.errors import GraphcError
from graphc.graph import streams
from graphc.graph.tensor import next_serial
from graphc.optim.fitting.checkpoints import Checkpoint, Progress, start_from
from graphc.optim.fitting.data import Data, Position
from graphc.optim.fitting.display import progress_bar
from graphc.optim.fitting.history import History
from graphc.optim.fitting.passes import Pass, traced
from graphc.optim.fitting.run import Plan, Run, require_finite_validation
from graphc.optim.optimizer import Optimizer
from graphc.runtime.storage import PathLike
from graphc.validation import require_count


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
    init_from: PathLike | None = None,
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
    init_from: another run's checkpoint, whose best weights a new run starts from.
    options: passed to `gx.compile`.
    """
    limits = {"epochs": epochs, "steps": steps, "batch_size": batch_size, "patience": patience, "window": window}
    _check(optimizer, limits, validation, initial)
    axis = int(window is not None) if batch_axis is None else batch_axis
    training = Data("data", data, batch_size, axis, window)
    graph = traced(objective, training, initial, training=True)
    trainer = Pass(graph, training, optimizer.minimize(graph.scores["loss"], params), options)
    scorer = held_out = None
    if validation is not None:
        held_out = Data("validation", validation, batch_size and max(batch_size, 32), axis, window, training.columns)
        scorer = _scorer(objective, held_out, initial, options)
    fresh = Progress(History(int(streams.generator().integers(2**63))))
    file = None if checkpoint is None else Checkpoint(checkpoint, trainer, held_out, optimizer)
    resumed = file and file.resume()
    if init_from is not None and not resumed:
        start_from(init_from, trainer)
    if scorer is not None:
        require_finite_validation(scorer)
    plan = Plan(epochs or (math.inf if steps else 1), steps or math.inf, patience or math.inf, shuffle)
    run = Run(trainer, scorer, optimizer, plan, resumed or fresh, file, options)
    _check_schedule(run, is_new=not resumed)
    if file and file.changed_settings and not run.remaining_steps():
        changed = ", ".join(file.changed_settings)
        warnings.warn(f"{checkpoint} had already finished under another {changed}, so no step is made", stacklevel=2)
    with progress_bar(progress, run.history, run.history.steps + run.remaining_steps()) as show:
        run.train(show)
    return run.history


def _scorer(objective: Callable[..., Any], data: Data, initial: Any, options: dict[str, Any]) -> Pass:
    start = next_serial()
    graph = traced(objective, data, initial, training=False)
    if own := [param for param in graph.params if param.serial > start]:
        raise GraphcError(f"the objective makes {own[0]!r} anew, so validation would not see the trained one")
    return Pass(graph, data, None, options)


def _check_schedule(run: Run, is_new: bool) -> None:
    """Say so if the rate is 0 throughout the run, or for whole epochs at its end."""
    optimizer, done = run.optimizer, int(run.optimizer.steps.value)
    updates = math.ceil(run.remaining_steps() / optimizer.accumulate)
    if not updates or not callable(optimizer.lr):
        return
    ahead = ops.constant(done + np.linspace(0, updates - 1, min(updates, 1000)).round(), dtype="float64")
    idle = ops.vmap(lambda step: sum(optimizer.rate_of(x, step) for x in run.trainer.graph.params) == 0)(ahead).eval()
    advice = "assign a number to `optimizer.lr`, or make an optimizer with a longer schedule"
    if idle.all() and done and is_new:
        raise GraphcError(f"the optimizer's schedule has finished: after {done} updates its rate is 0, so {advice}")
    idle_steps = int(np.cumprod(idle[::-1]).mean() * run.remaining_steps())
    if idle_steps > run.trainer.data.calls(Position()) or (idle.all() and done):
        message = f"the schedule's learning rate is 0 for the run's last {idle_steps} steps: {advice}"
        warnings.warn(message, stacklevel=3)


def _check(optimizer: Any, limits: dict[str, int | None], validation: Any, initial: Any) -> None:
    require_count(1, **{name: value for name, value in limits.items() if value is not None})
    if not isinstance(optimizer, Optimizer):
        raise GraphcError(f"expected an optimizer, such as gx.optim.Adam(1e-3), but got {optimizer!r:.60}")
    if limits["patience"] and (validation is None or not (limits["epochs"] or limits["steps"])):
        raise GraphcError("`patience` needs `validation` to watch, and `epochs` or `steps` as an upper limit")
    if limits["window"] and initial is None:
        raise GraphcError("a `window` needs `initial`, which gives the first carry, such as `cell.initial`")
