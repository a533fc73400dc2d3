"""The progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphc.optim.fitting.history import History

_REFRESHES_A_SECOND = 4

# Takes a function that gives the training loss, and whether to show it even if the last was shown just now.
Show = Callable[[Callable[[], float], bool], None]


@contextmanager
def progress_bar(wanted: bool, history: History, total: int) -> Iterator[Show]:
    if not wanted:
        yield lambda loss, at_once: None
        return
    from rich import console, progress, table  # slow to import

    columns = [progress.BarColumn(20), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
    text = progress.TextColumn("{task.description}", markup=False, table_column=table.Column(no_wrap=False))
    output = console.Console(stderr=True)
    with progress.Progress(
        *columns, text, console=output, refresh_per_second=_REFRESHES_A_SECOND, redirect_stdout=False
    ) as bar:
        task, due = bar.add_task("", total=total, completed=history.steps), 0.0

        def show(loss: Callable[[], float], at_once: bool) -> None:
            nonlocal due
            if at_once or time.monotonic() >= due:
                due = time.monotonic() + 1 / _REFRESHES_A_SECOND
                parts = [f"validation {name} {values[-1]:.4g}" for name, values in history.validation.items() if values]
                parts += [f"{skipped} steps skipped"] if (skipped := sum(history.skipped)) else []
                bar.update(task, completed=history.steps, description=", ".join([f"loss {loss():.4g}", *parts]))

        yield show
