"""Properties of a text that a unit may track, and the units that follow each most closely."""

import re

import numpy as np

from graphc.graph.dtypes import Array

_QUOTED = re.compile(
    r"""
      \"\"\"[\s\S]*?\"\"\" | '''[\s\S]*?'''
    | "(?:\\.|[^"\n]|\n(?!\n))*+"           # a stray mark reaches no further than its paragraph
    | (?<!\w)'(?:\\.|[^'\n])*+'(?!\w)       # not apostrophes
    | „[^„“”]*[“”] | “[^“”]*” | ‘[^‘’\n]*’ | «[^«»]*» | 「[^「」]*」 | 『[^『』]*』
    """,
    re.VERBOSE,
)
_TAB = 4
RANKED = 8


def inside_quotes(text: str) -> Array:
    """1 once an opening mark has been read, and 0 again at the closing one."""
    inside = np.zeros(len(text))
    for match in _QUOTED.finditer(text):
        inside[match.start() : match.end() - 1] = 1
    return inside


def line_position(text: str) -> Array:
    """How many characters of the line have been read."""
    places = np.arange(len(text))
    return places - np.maximum.accumulate(np.where([character == "\n" for character in text], places, -1))


def indentation(text: str) -> Array:
    """The width of the line's leading white space, as far as it has been read."""
    depth = np.zeros(len(text))
    for line in re.finditer(r"^([ \t\u3000]+).*\n?", text, re.MULTILINE):
        for place in range(line.start(), line.end(1)):
            depth[place : line.end()] += _TAB if text[place] == "\t" else 1
    return depth


PROBES = {"Inside quotes": inside_quotes, "Position in the line": line_position, "Indentation": indentation}


def rank(values: Array, target: Array) -> list[tuple[int, float]]:
    """The rows of `values` that correlate most with `target`, of either sign. A constant target has none."""
    if not np.ptp(target):
        return []
    centred, target = values - values.mean(axis=1, keepdims=True), (target - target.mean()).astype(values.dtype)
    scale = np.linalg.norm(centred, axis=1) * np.linalg.norm(target)
    correlations = centred @ target / np.where(scale > 0, scale, 1)
    return [(int(row), float(correlations[row])) for row in np.argsort(-abs(correlations), kind="stable")[:RANKED]]
