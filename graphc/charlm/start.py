"""Where a run starts: from nothing, from another run's weights, or from its own last checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphc.charlm import footprint, text
from graphc.charlm.alphabet import Alphabet
from graphc.charlm.corpus import Corpus
from graphc.charlm.model import Model
from graphc.charlm.run import Checkpoint
from graphc.charlm.settings import ARCHITECTURE, Settings
from graphc.errors import GraphcError


@dataclass(frozen=True)
class Start:
    settings: Settings
    alphabet: Alphabet
    corpus: Corpus
    source: dict[str, Any]  # how to find and recognise the text again
    parent: Model | None = None

    def new_model(self, ranks: int) -> Model:
        """The model before its first step. Its weights are drawn from the current seed, or are the parent's."""
        footprint.require_room_to_train(self.settings, len(self.alphabet), max(1, self.corpus.batch // ranks))
        model = Model(self.settings, self.alphabet)
        # Left to learn the frequencies, the cells saturate to serve as a bias, and a large alphabet stalls.
        assert model.output.bias is not None
        model.output.bias.value = np.log(self.corpus.frequencies(len(self.alphabet)))
        if self.parent is not None:
            model.inherit(self.parent.variables)
        return model


def _start(settings: Settings, known: str, files: Sequence[Path], encoding: str | None) -> Start:
    alphabet, files = Alphabet(known), files or text.default_files()
    corpus = Corpus(alphabet.learn(text.read(files, encoding)), settings.batch, settings.length, settings.val_fraction)
    source = {"files": [str(file.resolve()) for file in files], "encoding": encoding, "digest": corpus.digest}
    return Start(settings, alphabet, corpus, source)


def afresh(files: Sequence[Path], encoding: str | None, given: Mapping[str, Any]) -> Start:
    return _start(Settings(**given), "", files, encoding)


def inheriting(parent: Checkpoint, files: Sequence[Path], encoding: str | None, given: Mapping[str, Any]) -> Start:
    parent.settings.require_agreement(given, ARCHITECTURE, "--init-from keeps the shape of the model")
    old = parent.model(given.get("cell"))
    settings = Settings(**{**given, **{name: getattr(old.settings, name) for name in ARCHITECTURE}})
    return dataclasses.replace(_start(settings, parent.alphabet, files, encoding), parent=old)


def resuming(last: Checkpoint, files: Sequence[Path], encoding: str | None, given: Mapping[str, Any]) -> Start:
    advice = "--resume continues a run unchanged, and --init-from starts a new one from its weights"
    last.settings.require_agreement(given, dataclasses.asdict(last.settings), advice)
    if not {"source", "limits", "step"} <= last.facts.keys():
        raise GraphcError(f"{last.path} holds weights, but not the state of a run: --init-from starts from them")
    source = last.facts["source"]
    files = files or [Path(file) for file in source["files"]]
    start = _start(last.trusted_settings(given.get("cell")), last.alphabet, files, encoding or source["encoding"])
    if start.corpus.digest != source["digest"]:
        raise GraphcError(f"the text is not the one that {last.path.parent} was trained on: {advice}")
    return start
