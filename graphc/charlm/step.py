"""The compiled training step. The loop around it knows only this interface."""

from collections.abc import Generator, Mapping
from typing import Any

import graphc as gx
from graphc.charlm.corpus import Corpus
from graphc.charlm.model import Model, Reading
from graphc.charlm.settings import Engine


class TrainingStep:
    """Forward, backward, clipping, the update and the carried state, as one call."""

    def __init__(self, model: Model, corpus: Corpus, engine: Engine, rows: slice = slice(None)) -> None:
        self._settings, self._corpus, self._rows = model.settings, corpus, rows
        self._optimizer = optimizer = model.settings.new_optimizer()
        self._reading = reading = Reading(model, len(range(corpus.batch)[rows]), training=True)
        loss = gx.losses.cross_entropy(reading.logits, reading.targets)
        updates = optimizer.minimize(loss) | reading.updates
        self.function = self._compile(engine, (loss, optimizer.grad_norm), updates)
        weights = set(model.variables.values())
        self.state = {name: each for name, each in self.function.variables.items() if each not in weights}

    def _compile(self, engine: Engine, outputs: Any, updates: Mapping[Any, Any]) -> Any:
        return engine.compile(self._reading.inputs, outputs, updates)

    def __call__(self, done: int) -> tuple[float, float]:
        """The loss and the gradient's norm, of the step that follows `done` others."""
        place = done % self._corpus.steps_per_epoch
        if place == 0:
            self.set_rate(done)
        loss, norm = self.function(self._corpus.window(done)[:, self._rows], place == 0)
        return float(loss), float(norm)

    def set_rate(self, done: int) -> None:
        """Assign the learning rate of the step that follows `done` others."""
        self._optimizer.lr = self._settings.rate(done // self._corpus.steps_per_epoch)

    # One process has little to do in the rest. `RankStep` has more.

    def begin(self, done: int) -> int:
        """Take up the `state` that the recorder has left, and return the number of steps made."""
        return done

    def turns(self, done: int, total: int) -> Generator[int, None, None]:
        yield from range(done, total)

    def should_stop(self, number: int, signalled: bool) -> bool:
        return signalled

    def settle(self) -> dict[str, Any]:
        """Bring the model and `state` up to date, to be scored and saved. Returns further metrics."""
        return {}
