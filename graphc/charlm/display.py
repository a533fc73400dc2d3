"""What training shows: a bar in a terminal, and plain lines anywhere."""

import math
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TextIO, cast

_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0


class _Output:
    """Standard output, except that a failure to write is noted instead of raised: it must not cost the run."""

    def __init__(self) -> None:
        self._stream = sys.stdout
        self.failure: OSError | None = None

    def write(self, text: str) -> None:
        try:
            if self.failure is None:
                self._stream.write(text)
                self._stream.flush()
        except OSError as error:
            self.failure = error

    def flush(self) -> None:
        """Nothing to do, since `write` flushes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Display:
    """Training's progress on the terminal. It redraws seldom, between steps, so no thread competes for a core."""

    def __init__(self, quiet: bool) -> None:
        from rich import console, progress

        self._output, quiet = _Output(), quiet or sys.stdout is None
        self._console = console.Console(
            file=cast(TextIO, self._output), quiet=quiet, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        self._live = self._console.is_interactive and not quiet
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
        )
        self._recent: list[Mapping[str, Any]] = []

    @property
    def pipe_closed(self) -> bool:
        """Whether the program that read the output has gone, as `head` does."""
        return isinstance(self._output.failure, BrokenPipeError)

    def say(self, line: str) -> None:
        self._console.print(line)

    @contextmanager
    def progress(self, done: int, total: int, steps_per_epoch: int) -> Iterator[None]:
        """A context in which `add` shows each step's progress."""
        self._total, self._steps_per_epoch = total, steps_per_epoch
        self._task = self._bar.add_task("", total=total, completed=done)
        self._drawn, self._said = time.monotonic(), -math.inf
        if self._live:
            self._bar.start()
        try:
            yield
        finally:
            if self._live:
                self._bar.stop()

    def add(self, row: Mapping[str, Any]) -> None:
        self._recent.append(row)
        now = time.monotonic()
        # A small text has many epochs a second, and a line for each would be a flood.
        milestone = row["step"] == self._total or ("val_loss" in row and now - self._said > _BAR_SECONDS)
        if not milestone and now - self._drawn < (_BAR_SECONDS if self._live else _LINE_SECONDS):
            return
        summary = self._summary()
        self._bar.update(self._task, completed=row["step"], description=summary, refresh=self._live)
        if milestone or not self._live:
            self.say(summary + (f"  validation loss {row['val_loss']:.4f}" if "val_loss" in row else ""))
            self._said = now
        self._recent, self._drawn = [], now

    def _summary(self) -> str:
        step = self._recent[-1]["step"]
        loss = statistics.fmean(row["train_loss"] for row in self._recent[-50:])
        speed = 1 / statistics.fmean(1 / row["chars_per_second"] for row in self._recent)
        epoch = step / self._steps_per_epoch
        return f"epoch {epoch:.2f}  step {step}/{self._total}  loss {loss:.3f}  {speed:,.0f} chars/s"
