"""A run's directory, and the format of its checkpoints. Each is one file that needs no other."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

import graphc as gx
from graphc.charlm import cell_types
from graphc.charlm.alphabet import Alphabet
from graphc.charlm.model import Model
from graphc.charlm.settings import Settings, require
from graphc.errors import GraphcError

FORMAT = 1
BEST, LAST, METRICS = "best.safetensors", "last.safetensors", "metrics.jsonl"
STAGED, COMMITTED = ".staged", ".committed"  # the folders through which a run replaces another: see `recorder`
_USES = {
    BEST: "sample, eval and cells read it by default, and `train --init-from` starts a new run from its weights",
    LAST: "`train --resume` continues it, and sample, eval and cells read it with --checkpoint last "
    f"(--init-from reads it only if there is no {BEST})",
}


def locate(directory: Path, name: str) -> Path:
    """Where the current run's file of that name is, even if a kill has interrupted its move into the directory."""
    committed = directory / COMMITTED
    return committed / name if (committed / LAST).exists() or (committed / name).exists() else directory / name


def exists(directory: Path) -> bool:
    paths = (locate(directory, name) for name in (BEST, LAST, METRICS))
    return any(path.is_file() and path.stat().st_size for path in paths)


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
    """A checkpoint's description, without its arrays."""

    path: Path
    settings: Settings
    alphabet: str
    weights: list[str]
    cell_stamp: str | None
    facts: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Read a file's description. It must be a checkpoint whose weights can be used."""
        found = gx.load(path, {}, strict=False)
        version = found.get("charlm_format", FORMAT)
        if version != FORMAT:
            raise GraphcError(f"{path} has run format {version}, but this graphc reads format {FORMAT}")
        try:
            parts = [found[key] for key in ("alphabet", "weights", "cell_stamp", "facts")]
            checkpoint = cls(path, Settings(**found["settings"]), *parts)
            with safetensors.safe_open(path, framework="numpy") as file:
                finite = all(np.isfinite(file.get_tensor(name)).all() for name in checkpoint.weights)
        except (KeyError, TypeError, GraphcError, safetensors.SafetensorError):
            raise GraphcError(f"{path} is damaged, or is not a checkpoint of `graphc charlm train`") from None
        if not finite:
            raise GraphcError(f"the weights in {path} hold NaN or inf: its training diverged, or the file is damaged")
        return checkpoint

    @classmethod
    def find(cls, directory: Path, which: str | None = None) -> "Checkpoint":
        """The "best" or "last" one. By default the best, or the last if nothing has been validated."""
        choices = {None: (BEST, LAST), "best": (BEST,), "last": (LAST,)}
        require(which in choices, "checkpoint", "best or last", which)
        paths = [path for name in choices[which] if (path := locate(directory, name)).is_file()]
        with _naming_intact(directory, besides=paths[:1]):
            if not paths:
                raise GraphcError(
                    f"there is no {' or '.join(choices[which])} in {directory}: `graphc charlm train` writes it"
                )
            return cls.read(paths[0])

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
        with gx.random.private_seed(self.settings.seed):
            model = Model(self.trusted_settings(cell), Alphabet(self.alphabet))
        if differing := sorted({*model.variables} ^ {*self.weights}):
            raise GraphcError(f"{self.path} and the cell as it is now differ in the variables {', '.join(differing)}")
        gx.load(self.path, model.variables, strict=False)
        return model


@contextmanager
def _naming_intact(directory: Path, besides: list[Path]) -> Iterator[None]:
    """An error about one checkpoint goes on to say what can be done with the other, if that is intact."""
    try:
        yield
    except GraphcError as error:
        for name, uses in _USES.items():
            if (path := locate(directory, name)) not in besides and _is_intact(path):
                raise GraphcError(f"{error}. {name} is intact: {uses}") from None
        if besides:
            raise GraphcError(f"{error}. The run has no other usable checkpoint") from None
        raise


def _is_intact(path: Path) -> bool:
    try:
        Checkpoint.read(path)
    except GraphcError:
        return False
    return True


def load(directory: str | Path, checkpoint: str | None = None, cell: str | None = None) -> Model:
    """A run's model: by default the one with the lowest validation loss."""
    return Checkpoint.find(Path(directory), checkpoint).model(cell)
