"""Everything that training writes: the metrics, the last checkpoint and the best.

Three files cannot be replaced in one atomic step. So a run that replaces another writes to the folder STAGED until it
has a checkpoint. Renaming that folder to COMMITTED is the step: before it the directory holds the old run, and after it
the new one. Then the files move into place. If a kill interrupts that, the next training finishes it.
"""

import math
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import graphc as gx
from graphc.charlm import metrics, run
from graphc.charlm.model import Model
from graphc.charlm.run import BEST, COMMITTED, LAST, METRICS, STAGED
from graphc.errors import GraphcError


class Recorder:
    """Writes a run's checkpoints and metrics, in an order that leaves a run that resumes after any kill."""

    def __init__(
        self, directory: Path, model: Model, state: Mapping[str, gx.Variable], facts: Mapping[str, Any]
    ) -> None:
        self._directory, self._model, self._state, self._facts = directory, model, state, facts
        self._log = metrics.Log(directory / METRICS)
        self._staged_log: metrics.Log | None = None  # while an earlier run is still in the directory
        self.best_loss = math.inf
        self.saved_step: int | None = None

    def begin(self) -> int:
        """Start a run. An earlier one stays until this one's first checkpoint. Returns the number of steps made."""
        self._recover()
        if run.exists(self._directory):
            self._staged_log = metrics.Log(self._directory / STAGED / METRICS)
        else:
            self._save_last(0)
        return 0

    def resume(self) -> int:
        """Restore the last checkpoint. Returns the number of steps made."""
        self._recover()
        facts = gx.load(self._directory / LAST, {**self._state, **self._model.variables})["facts"]
        self.best_loss, self.saved_step = self._stored_best_loss(), int(facts["step"])
        self._log.rewind(self.saved_step)
        return self.saved_step

    def _stored_best_loss(self) -> float:
        if not (path := self._directory / BEST).exists():
            return math.inf
        try:
            return float(run.Checkpoint.read(path).facts.get("val_loss", math.inf))
        except GraphcError as error:
            warnings.warn(f"{error}. The run resumes without it, and the next validation replaces it", stacklevel=2)
            return math.inf

    def add(self, row: Mapping[str, Any]) -> None:
        (self._staged_log or self._log).add(row)

    def save(self, row: Mapping[str, Any]) -> bool:
        """Write the checkpoints of this step and return True, unless its losses or weights are not finite."""
        if not math.isfinite(row["train_loss"] + row.get("val_loss", 0)) or not self._model.is_finite():
            return False
        if row.get("val_loss", math.inf) < self.best_loss:
            self.best_loss = row["val_loss"]
            run.save(self._folder() / BEST, self._model, {"step": row["step"], "val_loss": self.best_loss}, {})
        self._save_last(row["step"])
        if self._staged_log is not None:
            self._staged_log.close()
            self._folder().rename(self._directory / COMMITTED)
            self._staged_log = None
            self._move_into_place()
        return True

    def _folder(self) -> Path:
        return self._directory if self._staged_log is None else self._directory / STAGED

    def _save_last(self, step: int) -> None:
        (self._staged_log or self._log).flush()
        run.save(self._folder() / LAST, self._model, {**self._facts, "step": step}, self._state)
        self.saved_step = step

    def _recover(self) -> None:
        """Finish or undo a replacement that a kill has interrupted."""
        if (self._directory / STAGED).exists():
            shutil.rmtree(self._directory / STAGED)
        if (self._directory / COMMITTED).exists():
            self._move_into_place()

    def _move_into_place(self) -> None:
        """The old best and metrics go before the new last comes, so files of two runs never lie side by side."""
        directory, committed = self._directory, self._directory / COMMITTED
        if (committed / LAST).exists():
            (directory / BEST).unlink(missing_ok=True)
            self._log.rewrite(b"")
            (committed / LAST).replace(directory / LAST)
        if (committed / BEST).exists():
            (committed / BEST).replace(directory / BEST)
        if (committed / METRICS).exists():
            self._log.rewrite((committed / METRICS).read_bytes())  # a rename would lose the lock on this file
        shutil.rmtree(committed)

    def close(self) -> None:
        try:
            if self._staged_log is not None:
                self._staged_log.close()
                shutil.rmtree(self._folder(), ignore_errors=True)
        finally:
            self._log.close()
