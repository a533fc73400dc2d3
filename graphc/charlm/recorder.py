"""Everything that training writes: the metrics, the last checkpoint and the best."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import graphc as gx
from graphc.charlm import metrics, run
from graphc.charlm.model import Model


class Recorder:
    """Writes in an order that leaves a directory which loads and resumes, whenever the process is killed."""

    def __init__(
        self, directory: Path, model: Model, state: Mapping[str, gx.Variable], facts: Mapping[str, Any]
    ) -> None:
        self._best, self._last = directory / run.BEST, directory / run.LAST
        self._model, self._state, self._facts = model, state, facts
        self._log = metrics.Log(directory / run.METRICS)
        self.best_loss = math.inf

    def begin(self) -> int:
        """Replace any earlier run. Returns the number of steps made."""
        self._best.unlink(missing_ok=True)
        self._save_last(0, 0)
        self._log.rewind(0)
        return 0

    def resume(self) -> int:
        """Restore the last checkpoint. Returns the number of steps made."""
        facts = gx.load(self._last, {**self._state, **self._model.variables})["facts"]
        self._log.rewind(facts["metrics_bytes"])
        if self._best.exists():
            self.best_loss = run.Checkpoint.read(self._best).facts["val_loss"]
        return int(facts["step"])

    def add(self, row: Mapping[str, Any], checkpoint: bool) -> None:
        self._log.add(row)
        if row.get("val_loss", math.inf) < self.best_loss:
            self.best_loss = row["val_loss"]
            run.save(self._best, self._model, {"step": row["step"], "val_loss": self.best_loss}, {})
        if checkpoint:
            self._save_last(row["step"], self._log.flush())

    def _save_last(self, step: int, metrics_bytes: int) -> None:
        run.save(self._last, self._model, {**self._facts, "step": step, "metrics_bytes": metrics_bytes}, self._state)

    def close(self) -> None:
        self._log.close()
