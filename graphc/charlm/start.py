"""Where a run starts: from nothing, from another run's weights, or from its own last checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import graphc as gx
from graphc.charlm import text
from graphc.charlm.alphabet import Alphabet
from graphc.charlm.corpus import Corpus
from graphc.charlm.model import Model
from graphc.charlm.run import Checkpoint
from graphc.charlm.settings import ARCHITECTURE, Settings
from graphc.errors import GraphcError


@dataclass(frozen=True)
class Start:
    model: Model
    corpus: Corpus
    source: dict[str, Any]  # how to find and recognise the text again


def _start(settings: Settings, known: str, files: Sequence[Path], encoding: str | None) -> Start:
    alphabet, files = Alphabet(known), files or text.default_files()
    corpus = Corpus(alphabet.learn(text.read(files, encoding)), settings.batch, settings.length, settings.val_fraction)
    gx.seed(settings.seed)
    model = Model(settings, alphabet)
    # Left to learn the frequencies, the cells saturate to serve as a bias, and a large alphabet stalls.
    assert model.output.bias is not None
    model.output.bias.value = np.log(corpus.frequencies(len(alphabet)))
    source = {"files": [str(file.resolve()) for file in files], "encoding": encoding, "digest": corpus.digest}
    return Start(model, corpus, source)


def afresh(files: Sequence[Path], encoding: str | None, given: Mapping[str, Any]) -> Start:
    return _start(Settings(**given), "", files, encoding)


def inheriting(parent: Checkpoint, files: Sequence[Path], encoding: str | None, given: Mapping[str, Any]) -> Start:
    parent.settings.require_agreement(given, ARCHITECTURE, "--init-from keeps the shape of the model")
    old = parent.model(given.get("cell"))
    settings = Settings(**{**given, **{name: getattr(old.settings, name) for name in ARCHITECTURE}})
    start = _start(settings, parent.alphabet, files, encoding)
    start.model.inherit(old.variables)
    return start


def resuming(last: Checkpoint, files: Sequence[Path], encoding: str | None, given: Mapping[str, Any]) -> Start:
    advice = "--resume continues a run unchanged, and --init-from starts a new one from its weights"
    last.settings.require_agreement(given, dataclasses.asdict(last.settings), advice)
    source = last.facts["source"]
    files = files or [Path(file) for file in source["files"]]
    start = _start(last.trusted_settings(given.get("cell")), last.alphabet, files, encoding or source["encoding"])
    if start.corpus.digest != source["digest"]:
        raise GraphcError(f"the text is not the one that {last.path.parent} was trained on: {advice}")
    return start
