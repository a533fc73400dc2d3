"""The compiled training step. The loop around it knows only this interface."""

import graphc as gx
from graphc.charlm.corpus import Corpus
from graphc.charlm.model import Model, Reading
from graphc.charlm.settings import Engine


class TrainingStep:
    """Forward, backward, clipping, the update and the carried state, as one call."""

    def __init__(self, model: Model, corpus: Corpus, engine: Engine) -> None:
        self._settings, self._corpus = model.settings, corpus
        self._optimizer = optimizer = model.settings.new_optimizer()
        reading = Reading(model, corpus.batch, training=True)
        loss = gx.losses.cross_entropy(reading.logits, reading.targets)
        updates = optimizer.minimize(loss) | reading.updates
        self.function = engine.compile(reading.inputs, (loss, optimizer.grad_norm), updates)
        weights = set(model.variables.values())
        self.state = {name: each for name, each in self.function.variables.items() if each not in weights}

    def __call__(self, done: int) -> tuple[float, float]:
        """The loss and the gradient's norm, of the step that follows `done` others."""
        epochs, place = divmod(done, self._corpus.steps_per_epoch)
        if place == 0:
            self._optimizer.lr = self._settings.rate(epochs)
        loss, norm = self.function(self._corpus.window(done), place == 0)
        return float(loss), float(norm)
