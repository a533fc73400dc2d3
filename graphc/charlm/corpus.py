"""A text split for training and validation, and the windows that training reads."""

import bisect
import hashlib
import math
import sys

import numpy as np

from graphc.charlm.text import PIECE
from graphc.errors import GraphcError
from graphc.graph.dtypes import Array


class Corpus:
    """The end of the text is held out. The rest is `batch` streams, which an epoch reads side by side.

    The streams overlap a little, so that every window is full and every character is trained on. A text with
    too few windows gets a smaller batch. A single stream has no other to overlap, so its last window may be short.
    """

    def __init__(self, tokens: Array, batch: int, length: int, val_fraction: float) -> None:
        size = _training_size(len(tokens), val_fraction)
        if size <= length:
            needed = bisect.bisect(range(sys.maxsize), length, key=lambda total: _training_size(total, val_fraction))
            raise GraphcError(
                f"the text has {len(tokens):,} characters, but --length {length} and --val-fraction {val_fraction} "
                f"need at least {needed:,}: give more text, or a smaller --length"
            )
        self.training, self.validation = tokens[:size], tokens[size:]
        self.digest = hashlib.sha256(tokens.data).hexdigest()
        self.length = length
        self.batch = min(batch, (size - 1) // length)
        self.steps_per_epoch = math.ceil((size - 1) / (self.batch * length))
        starts = np.linspace(0, size - 1 - self.steps_per_epoch * length, self.batch).round().astype(np.int64)
        self._first_window = np.arange(length + 1)[:, None] + starts

    def window(self, step: int) -> Array:
        """The (length + 1, batch) tokens of a step: all but the last row are inputs, all but the first targets."""
        rest = self.training[step % self.steps_per_epoch * self.length :]
        return rest.take(self._first_window[: len(rest)]).astype(np.int32)

    def frequencies(self, classes: int) -> Array:
        """Each token's share of the training text, counted once more than it occurs so that none is 0."""
        counts = np.ones(classes)
        for start in range(0, len(self.training), PIECE):  # bincount widens what it is given to 8 bytes
            counts += np.bincount(self.training[start : start + PIECE], minlength=classes)
        return counts / (len(self.training) + classes)


def _training_size(total: int, val_fraction: float) -> int:
    return total - (max(2, round(total * val_fraction)) if val_fraction else 0)  # a prediction needs 2 tokens
