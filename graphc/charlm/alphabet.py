"""Characters to tokens, and back."""

import sys
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable

import numpy as np

from graphc.graph.dtypes import Array

_MOST_NAMED = 10


class Alphabet:
    """Characters in the order of their first appearance, so that new ones never renumber the old."""

    def __init__(self, characters: str = "") -> None:
        self.characters = ""
        self._tokens = np.full(sys.maxunicode + 1, -1, np.int32)
        self._add(characters)

    def __len__(self) -> int:
        return len(self.characters)

    def _add(self, characters: str) -> None:
        self._tokens[_code_points(characters)] = len(self) + np.arange(len(characters))
        self.characters += characters

    def look_up(self, text: str) -> Array:
        """Each character's token, or -1."""
        return self._tokens.take(_code_points(text))

    def learn(self, pieces: Iterable[str]) -> Array:
        """The tokens of a text, whose new characters join the alphabet."""
        parts = []
        for piece in pieces:
            tokens = self.look_up(piece)
            if new := _unknown(piece, tokens):
                self._add("".join(dict.fromkeys(new)))
                tokens = self.look_up(piece)
            parts.append(self._narrow(tokens))
        return np.concatenate(parts)

    def encode(self, pieces: Iterable[str], what: str) -> tuple[Array, Counter[str]]:
        """The tokens of a text, and the characters that are left out for being unknown. A warning names them."""
        parts, unknown = [], Counter[str]()
        for piece in pieces:
            tokens = self.look_up(piece)
            unknown.update(_unknown(piece, tokens))
            parts.append(self._narrow(tokens[tokens >= 0]))
        if unknown:
            warnings.warn(
                f"{what} has characters that the model has not seen; it skips {_names(unknown)}", stacklevel=2
            )
        return np.concatenate(parts), unknown

    def decode(self, tokens: Array) -> str:
        return "".join(self.characters[token] for token in tokens.tolist())

    def _narrow(self, tokens: Array) -> Array:
        return tokens.astype(np.min_scalar_type(len(self)))


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _unknown(text: str, tokens: Array) -> list[str]:
    return [text[i] for i in np.flatnonzero(tokens < 0).tolist()]


def _names(counts: Counter[str]) -> str:
    names = [
        f"{character!r} (U+{ord(character):04X} {unicodedata.name(character, 'unnamed')})"
        for character, _ in counts.most_common(_MOST_NAMED)
    ]
    return ", ".join(names) + (f" and {len(counts) - len(names)} more" if len(counts) > len(names) else "")
