"""The loss on a text."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import graphc as gx
from graphc.charlm import text
from graphc.charlm.model import DIVERGED, Model, Reading
from graphc.charlm.settings import DEFAULT_ENGINE, Engine
from graphc.errors import GraphcError
from graphc.graph.dtypes import Array

_SHORTEST_STREAM = 1000  # each stream starts without context, which must not weigh on the mean
_MOST_STREAMS = 64
_WINDOW = 2048  # characters scored in each call


class Scorer:
    """The mean loss, in nats, over every token but the first. A long text is read as several streams at once."""

    def __init__(self, model: Model, tokens: Array, engine: Engine) -> None:
        self._tokens, self._count = tokens, len(tokens) - 1
        streams = min(_MOST_STREAMS, 1 << (self._count // (2 * _SHORTEST_STREAM)).bit_length())
        self._length = math.ceil(self._count / streams)
        self._starts = np.arange(streams) * self._length
        reading, mask = Reading(model, streams), gx.input("mask", ("time", streams), "bool")
        loss = gx.losses.cross_entropy(reading.logits, reading.targets, mask=mask, reduction="sum")
        self._total = engine.compile([*reading.inputs, mask], loss, reading.updates)

    def __call__(self) -> float:
        total, length = 0.0, _WINDOW // len(self._starts)
        for offset in range(0, self._length, length):
            places = np.arange(offset, min(offset + length, self._length) + 1)[:, None] + self._starts
            total += float(self._total(self._tokens.take(places, mode="clip"), offset == 0, places[1:] <= self._count))
        return total / self._count


def evaluate(
    model: Model, files: Sequence[str | Path], encoding: str | None = None, engine: Engine = DEFAULT_ENGINE
) -> dict[str, Any]:
    """`loss` in nats a character, `bits_per_character`, `perplexity`, and what was and was not scored."""
    model.require_finite()
    what = ", ".join(map(str, files))
    tokens, unknown = model.alphabet.encode(text.read([Path(file) for file in files], encoding), what)
    if len(tokens) < 2:
        raise GraphcError(f"{what} is too short to score: it needs at least 2 characters that the model knows")
    with gx.random.private_seed(0):
        loss = Scorer(model, tokens, engine)()
    if math.isnan(loss):
        raise GraphcError(f"the model's loss on {what} is NaN: {DIVERGED}")
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    return {
        "loss": loss,
        "bits_per_character": loss / math.log(2),
        "perplexity": perplexity,
        "characters": len(tokens) - 1,
        "unknown": dict(unknown),
    }
