"""What decides a run's results, and what only decides how they are computed."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import graphc as gx
from graphc.charlm import cell_types
from graphc.errors import GraphcError

ARCHITECTURE = ("cell", "layers", "hidden", "embed")
MOST_LAYERS = 1000  # every layer is compiled by itself, so far more would never start


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(ok: bool, name: str, wanted: str, value: Any) -> None:
    if not ok:
        raise GraphcError(f"{option(name)} must be {wanted}, but got {value}")


def require_at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None:
            require(isinstance(value, int) and least <= value, name, f"a whole number of at least {least}", value)
            require(value < 2**63, name, "below 2**63", value)


@dataclass(frozen=True)
class Settings:
    """The model's and the optimizer's options, fixed for a run. When to stop is not one, so a run can be extended."""

    cell: str = "lstm"
    layers: int = 2
    hidden: int = 128
    embed: int = 64
    batch: int = 50
    length: int = 50
    optimizer: str = "adam"
    lr: float = 2e-3
    lr_decay: float = 1.0
    lr_decay_after: int = 1
    momentum: float | None = None
    nesterov: bool = False
    weight_decay: float | None = None
    clip: float = 5.0
    dropout: float = 0.0
    val_fraction: float = 0.05
    seed: int = 0

    def __post_init__(self) -> None:
        counts = ("layers", "hidden", "embed", "batch", "length", "lr_decay_after")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        require(self.layers <= MOST_LAYERS, "layers", f"at most {MOST_LAYERS}", self.layers)
        require_at_least(0, seed=self.seed)
        require(0 < self.lr < math.inf, "lr", "a finite number above 0", self.lr)
        require(0 < self.lr_decay <= 1, "lr_decay", "above 0 and at most 1", self.lr_decay)
        for name in ("clip", "weight_decay"):
            require(0 <= (getattr(self, name) or 0) < math.inf, name, "finite and at least 0", getattr(self, name))
        for name in ("dropout", "val_fraction", "momentum"):
            require(0 <= (getattr(self, name) or 0) < 1, name, "at least 0 and below 1", getattr(self, name))
        names = gx.optim.BY_NAME
        require(self.optimizer in names, "optimizer", f"one of {', '.join(names)}", self.optimizer)
        self.new_optimizer()

    def new_optimizer(self) -> gx.optim.Optimizer:
        """A fresh optimizer of the chosen kind. An option that it does not take is an error."""
        kind = gx.optim.BY_NAME[self.optimizer]
        options: dict[str, Any] = {"clip_norm": self.clip or None}
        for name in ("momentum", "nesterov", "weight_decay"):
            if getattr(self, name) is not getattr(Settings, name):
                keyword = "beta" if (name, self.optimizer) == ("momentum", "momentum") else name
                if keyword not in {field.name for field in dataclasses.fields(kind)}:
                    raise GraphcError(f"--optimizer {self.optimizer} takes no {option(name)}")
                options[keyword] = getattr(self, name)
        return kind(self.lr, **options)

    def rate(self, epochs_done: int) -> float:
        """The learning rate after `epochs_done` epochs, with its decay."""
        return self.lr * self.lr_decay ** max(0, epochs_done + 1 - self.lr_decay_after)

    def require_agreement(self, given: Mapping[str, Any], names: Collection[str], why: str) -> None:
        """Refuse options that contradict these settings. A user's cell may have moved to another file."""
        for name in (name for name in given if name in names):
            own, other = getattr(self, name), given[name]
            if cell_types.split(own)[1] != cell_types.split(other)[1] if name == "cell" else own != other:
                raise GraphcError(f"{option(name)} is {other}, but the saved run has {own}: {why}")


@dataclass(frozen=True)
class Engine:
    """The arguments of `gx.compile`."""

    backend: str = "numba"
    threads: int | None = None
    precision: str = "float32"

    def __post_init__(self) -> None:
        require_at_least(1, threads=self.threads)

    def compile(
        self, inputs: Sequence[gx.Tensor | gx.Size], outputs: Any, updates: Mapping[Any, Any] | None = None
    ) -> gx.Function:
        """`gx.compile` with this backend, thread count and precision."""
        return gx.compile(inputs, outputs, updates, self.backend, self.threads, self.precision)


DEFAULT_ENGINE = Engine()
