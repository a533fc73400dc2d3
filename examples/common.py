"""What the examples share: their options, reading text, and batches of sequences."""

import argparse
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

import graphc as gx

END, UNKNOWN = 0, 1  # END also starts and pads a sequence


def parser(description: str | None, steps: int) -> argparse.ArgumentParser:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("--steps", type=count, default=steps, help=f"training steps (default {steps})")
    result.add_argument("--backend", default="numba")
    return result


def read_text(path: Path) -> str:
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 (at byte {error.start}): save it as UTF-8")


def read_pairs(path: Path, second: str, allowed: Sequence[str] = ()) -> list[tuple[str, str]]:
    """The first two tab-separated columns of each line. There is no header."""
    pairs = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        first, other, *_ = [_cell(cell) for cell in (line + "\t").split("\t")]
        if first and other and (other in allowed or not allowed):
            pairs.append((first, other))
        elif line.strip():
            sys.exit(f"{path}, line {number}: expected a sentence, a tab and {second}, but got {line[:80]!r}")
    return pairs


def _cell(text: str) -> str:
    """Without spare spaces or a spreadsheet's quotes. The data has lone quotes, which a CSV reader would pair up."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return " ".join((quoted[1].replace('""', '"') if quoted else text).split())


def split(count: int, *fractions: float) -> list[np.ndarray]:
    """Shuffled indices: a part for each fraction, and then the rest."""
    sizes = [int(count * fraction) for fraction in fractions]
    if not all(sizes):
        sys.exit(f"{count} samples are too few to hold some out: {round(1 / min(fractions))} are needed")
    return np.split(np.random.default_rng(0).permutation(count), np.cumsum(sizes))


class Vocabulary:
    """Numbers for the tokens that occur at least twice, so that training meets UNKNOWN too."""

    def __init__(self, sequences: Iterable[Sequence[str]]) -> None:
        counts = Counter(token for sequence in sequences for token in sequence)
        self.tokens = ["", "?", *(token for token, count in counts.most_common() if count > 1)]
        self.numbers = {token: number for number, token in enumerate(self.tokens) if number > UNKNOWN}

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, sequences: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        """Tokens (time, batch), and lengths that count each sequence's END."""
        lengths = np.array([len(sequence) + 1 for sequence in sequences], "int32")
        tokens = np.full((lengths.max(), len(sequences)), END, "int32")
        for i, sequence in enumerate(sequences):
            tokens[: len(sequence), i] = [self.numbers.get(token, UNKNOWN) for token in sequence]
        return tokens, lengths

    def decode(self, tokens: np.ndarray) -> list[list[str]]:
        return [[self.tokens[token] for token in column if token != END] for column in tokens.T]


def shifted(tokens: gx.Tensor) -> gx.Tensor:
    """What a decoder reads in training: END, and then each token before the one that it must predict."""
    return gx.pad(tokens, [(1, 0), (0, 0)], END)[:-1]


def adding_problem(count: int, time: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sequences (time, count, 2) of a number and a flag, and the sum of the two flagged numbers of each."""
    rng = np.random.default_rng(seed)
    numbers, flags = rng.uniform(-1, 1, (time, count)), np.zeros((time, count))
    for low, high in ((0, time // 2), (time // 2, time)):
        flags[rng.integers(low, high, count), np.arange(count)] = 1
    return np.stack([numbers, flags], -1), (numbers * flags).sum(0)
