"""What `fit` returns."""

import math
from dataclasses import dataclass, field


@dataclass
class History:
    """Each score in every epoch, and NaN where it was not taken. `best_epoch` indexes the lowest validation loss.

    `skipped` has, for each epoch, how many of its steps changed nothing because their gradient was not finite.
    """

    shuffle_seed: int = field(repr=False)
    train: dict[str, list[float]] = field(default_factory=dict)
    validation: dict[str, list[float]] = field(default_factory=dict)
    epochs: int = 0
    steps: int = 0
    best_epoch: int | None = None
    skipped: list[int] = field(default_factory=list)

    def record(self, train: dict[str, float], validation: dict[str, float], skipped: int) -> None:
        lowest = math.inf if self.best_epoch is None else self.validation["loss"][self.best_epoch]
        if validation.get("loss", math.inf) < lowest:
            self.best_epoch = self.epochs
        for series, scores in ((self.train, train), (self.validation, validation)):
            series |= {name: [math.nan] * self.epochs for name in scores if name not in series}
            for name, values in series.items():
                values.append(scores.get(name, math.nan))
        self.skipped.append(skipped)
        self.epochs += 1

    def rewind(self, epochs: int, steps: int) -> None:
        for values in (*self.train.values(), *self.validation.values()):
            del values[epochs:]
        self.epochs, self.steps, self.skipped = epochs, steps, self.skipped[:epochs]

    @property
    def epochs_since_best(self) -> int:
        return self.epochs if self.best_epoch is None else self.epochs - 1 - self.best_epoch
