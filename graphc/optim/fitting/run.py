"""A run of `fit`: its epochs, its best one, and what it says when something goes wrong."""

import math
import signal
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc import interruption
from graphc.errors import DivergedError, GraphcError, SkippedStepWarning
from graphc.graph.variable import assign_together
from graphc.optim.fitting.checkpoints import Checkpoint, Progress, Snapshot
from graphc.optim.fitting.data import Position, listed
from graphc.optim.fitting.display import Show
from graphc.optim.fitting.passes import Epoch, Pass
from graphc.optim.optimizer import Optimizer
from graphc.runtime.function import compile


@dataclass(frozen=True)
class Plan:
    """A limit is infinite where there is none."""

    epochs: float
    steps: float
    patience: float
    shuffle: bool


class Run:
    def __init__(
        self,
        trainer: Pass,
        scorer: Pass | None,
        optimizer: Optimizer,
        plan: Plan,
        progress: Progress,
        checkpoint: Checkpoint | None,
        options: Mapping[str, Any],
    ) -> None:
        self.trainer, self.scorer, self.optimizer, self.plan = trainer, scorer, optimizer, plan
        self.progress, self.history, self.checkpoint = progress, progress.history, checkpoint
        self._flush = compile([], [], updates, **options) if (updates := optimizer.flush()) else lambda: None
        self._draws = None if scorer is None else scorer.function.variables.get("random.calls")
        self._first_draw = 0 if self._draws is None else int(self._draws.value)
        self._soundest, self._lowest_loss = self._snapshot(), math.inf  # the way back where there is no best epoch
        self._not_finite = self._count_not_finite()  # a param may hold -inf on purpose
        self._named_rows = ""
        self._unvalidated = self.history.epochs if progress.best is None else 0  # epochs that patience does not count

    def remaining_steps(self) -> int:
        data, history = self.trainer.data, self.history
        later = (self.plan.epochs - history.epochs - 1) * data.calls(Position())
        by_epochs = data.calls(self.progress.epoch.position) + later if history.epochs < self.plan.epochs else 0
        is_patient = history.epochs_since_best - self._unvalidated * (history.best_epoch is None) < self.plan.patience
        return int(max(0, min(by_epochs, self.plan.steps - history.steps))) if is_patient else 0

    def train(self, show: Show) -> None:
        try:
            while self.remaining_steps() or self.progress.epoch.calls:
                self._epoch(show)
        except DivergedError as error:
            raise DivergedError(self._recovered(str(error))) from None
        if self.history.epochs:
            show(lambda: self.history.train["loss"][-1], True)
        if self.plan.patience < math.inf and self.progress.best is not None:
            self._restore(self.progress.best)

    def _epoch(self, show: Show) -> None:
        """One that `steps` cuts short is saved as it stands, so that a longer run can take it up."""
        history, epoch = self.history, self.progress.epoch
        start = self._snapshot() if self.scorer is None else None
        if self._interrupted_steps(show):
            return
        is_whole = epoch.position.samples == self.trainer.data.count
        if not is_whole:
            self._save()
        self._flush()
        self._require_finite()
        history.record(self.trainer.scores(epoch), self._validated(), epoch.skipped)
        self._report_skips(epoch)
        self.progress.epoch = Epoch()
        if history.best_epoch == history.epochs - 1:
            self.progress.best = self._snapshot()
        if start is not None and history.train["loss"][-1] < self._lowest_loss:
            self._soundest, self._lowest_loss = start, history.train["loss"][-1]  # its last step is untested
        if is_whole:
            self._save()

    def _interrupted_steps(self, show: Show) -> bool:
        """Make the epoch's steps. With a checkpoint, Ctrl-C or SIGTERM takes effect once the run is saved."""
        history, epoch = self.history, self.progress.epoch
        rng = np.random.default_rng([history.shuffle_seed, history.epochs]) if self.plan.shuffle else None
        with ExitStack() as stack:
            signals = [] if self.checkpoint is None else stack.enter_context(interruption.deferred())
            for _ in zip(range(self.remaining_steps()), self.trainer.calls(epoch, rng)):
                history.steps += 1
                show(lambda: self.trainer.scores(epoch)["loss"], False)
                if signals:
                    break
            if signals:
                self._save()
        for number in signals[:1]:
            signal.raise_signal(number)
        return bool(signals)

    def _validated(self) -> dict[str, float]:
        if self.scorer is None:
            return {}
        if self._draws is not None:  # as in an unbroken run
            self._draws.value = self._first_draw + self.history.epochs * self.scorer.data.calls(Position())
        with nullcontext() if self.optimizer.average is None else self.optimizer.averaged():
            epoch = self.scorer.whole()
        scores = self.scorer.scores(epoch)
        if not math.isfinite(scores["loss"]):
            cause = f", where {listed(epoch.suspects)} hold NaN or inf" if epoch.suspects else ""
            _warn(f"the validation loss is {scores['loss']}{cause}, which counts as no improvement", RuntimeWarning)
        return scores

    def _report_skips(self, epoch: Epoch) -> None:
        if epoch.suspects and (rows := listed(epoch.suspects)) != self._named_rows:
            self._named_rows = rows
            message = f"{epoch.skipped} of an epoch's {epoch.calls} steps were skipped: there is NaN or inf in {rows}"
            _warn(message, SkippedStepWarning)

    def _save(self) -> None:
        if self.checkpoint is not None:
            self._require_finite()
            self.checkpoint.save(self.progress)

    def _snapshot(self) -> Snapshot:
        values = {each: each.value for each in self.trainer.function.variables.values()}
        return Snapshot(values, self.history.epochs, self.history.steps)

    def _restore(self, snapshot: Snapshot) -> None:
        assign_together({each: x for each, x in snapshot.values.items() if each is not self.optimizer.skipped})

    def _count_not_finite(self) -> int:
        return sum(int(np.count_nonzero(~np.isfinite(param.value))) for param in self.trainer.graph.params)

    def _require_finite(self) -> None:
        if self._count_not_finite() > self._not_finite:
            raise DivergedError("training has left NaN or inf in the params: lower the learning rate")

    def _recovered(self, cause: str) -> str:
        """Take the variables and the checkpoint back to the best epoch, and say so."""
        if suspects := self.progress.epoch.suspects:
            cause += f". There is NaN or inf in {listed(suspects)}"
        snapshot, has_saved = self.progress.best or self._soundest, self.history.epochs > 0
        self._restore(snapshot)
        self.history.rewind(snapshot.epochs, snapshot.steps)
        self.progress.epoch = Epoch()
        if has_saved:
            self._save()
        return f"{cause}. The variables are back to where they were after {snapshot.epochs} epoch(s)"


def require_finite_validation(scorer: Pass) -> None:
    """NaN in the data is no fault in itself, as the objective may mask it."""
    if not scorer.data.is_finite():
        epoch = scorer.whole()
        if epoch.suspects and not math.isfinite(scorer.scores(epoch)["loss"]):
            raise GraphcError(
                f"the validation loss is not finite, as there is NaN or inf in {listed(epoch.suspects)}: "
                "drop those rows, fill them in, or mask them in the objective"
            )


def _warn(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=6)  # the caller of `fit`
