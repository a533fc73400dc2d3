"""Measurements as Markdown."""

import math
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from graphc.cli.bench.harness import Ratio

MISSING = "–"


def number(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return MISSING
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0) if value > 0 else 0}f}"


def seconds(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}"


def megabytes(size: int | None) -> str:
    return MISSING if size is None else f"{size / 1e6:,.0f}"


def ratio(value: Ratio) -> str:
    return f"{value.median:.2f}x ({value.low:.2f} to {value.high:.2f})"


def machine(cores: int) -> str:
    name = platform.processor() or platform.machine()
    if sys.platform == "linux" and (model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())):
        name = model[1].strip()
    return f"{cores} {'core' if cores == 1 else 'cores'} of {name}"


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    """A table with a column for each key that any row has, padded so that it reads well as plain text too."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[row.get(name, MISSING) for name in names] for row in rows]
    widths = [max(map(len, column)) for column in zip(names, *cells)]
    lines = [names, ["-" * width for width in widths], *cells]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
