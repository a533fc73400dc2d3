"""A run's directory, and the format of its checkpoints. Each is one file that needs no other."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import graphc as gx
from graphc.charlm import cell_types
from graphc.charlm.alphabet import Alphabet
from graphc.charlm.model import Model
from graphc.charlm.settings import Settings, require
from graphc.errors import GraphcError

FORMAT = 1
BEST, LAST, METRICS = "best.safetensors", "last.safetensors", "metrics.jsonl"


def exists(directory: Path) -> bool:
    return any(path.is_file() and path.stat().st_size for path in (directory / name for name in (BEST, LAST, METRICS)))


def save(path: Path, model: Model, facts: Mapping[str, Any], state: Mapping[str, gx.Variable]) -> None:
    """Write the model, with further `state` and `facts` about the run."""
    metadata = {
        "charlm_format": FORMAT,
        "settings": dataclasses.asdict(model.settings),
        "alphabet": model.alphabet.characters,
        "weights": sorted(model.variables),
        "cell_stamp": model.cell_stamp,
        "facts": facts,
    }
    gx.save(path, {**state, **model.variables}, metadata)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's description, read without its arrays."""

    path: Path
    settings: Settings
    alphabet: str
    weights: list[str]
    cell_stamp: str | None
    facts: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        found = gx.load(path, {}, strict=False)
        version = found.get("charlm_format", FORMAT)
        if version != FORMAT:
            raise GraphcError(f"{path} has run format {version}, but this graphc reads format {FORMAT}")
        try:
            parts = [found[key] for key in ("alphabet", "weights", "cell_stamp", "facts")]
            return cls(path, Settings(**found["settings"]), *parts)
        except (KeyError, TypeError):
            raise GraphcError(f"{path} is not a checkpoint of `graphc charlm train`") from None

    @classmethod
    def find(cls, directory: Path, which: str | None = None) -> "Checkpoint":
        """The "best" or "last" one. By default the best, or the last if nothing has been validated."""
        choices = {None: (BEST, LAST), "best": (BEST,), "last": (LAST,)}
        require(which in choices, "checkpoint", "best or last", which)
        for name in choices[which]:
            if (directory / name).is_file():
                return cls.read(directory / name)
        raise GraphcError(f"there is no {' or '.join(choices[which])} in {directory}: `graphc charlm train` writes it")

    def trusted_settings(self, cell: str | None) -> Settings:
        """A checkpoint may be a stranger's, so it can run no file unasked but the very one that trained it."""
        if cell is not None:
            self.settings.require_agreement({"cell": cell}, ["cell"], "weights fit only the cell that they trained")
            return dataclasses.replace(self.settings, cell=cell)
        cell = self.settings.cell
        if cell not in cell_types.BUILT_IN and (not self.cell_stamp or cell_types.stamp(cell) != self.cell_stamp):
            raise GraphcError(
                f"{self.path} was trained with the cell {cell!r}, whose file has changed or moved since, or is not "
                "from this machine: say which code to run with --cell file.py:Name"
            )
        return self.settings

    def model(self, cell: str | None = None) -> Model:
        model = Model(self.trusted_settings(cell), Alphabet(self.alphabet))
        if differing := sorted({*model.variables} ^ {*self.weights}):
            raise GraphcError(f"{self.path} and the cell as it is now differ in the variables {', '.join(differing)}")
        gx.load(self.path, model.variables, strict=False)
        return model


def load(directory: str | Path, checkpoint: str | None = None, cell: str | None = None) -> Model:
    """A run's model: by default the one with the lowest validation loss."""
    return Checkpoint.find(Path(directory), checkpoint).model(cell)
