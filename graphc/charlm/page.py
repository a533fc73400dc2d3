"""The page that colours a text by any unit: cells.html with its data filled in."""

import base64
import functools
import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import graphc as gx
from graphc.charlm import cell_types, probes, run, text
from graphc.charlm.model import DIVERGED, Model
from graphc.charlm.settings import DEFAULT_ENGINE, Engine, require_at_least
from graphc.errors import GraphcError
from graphc.graph import tree
from graphc.graph.dtypes import Array
from graphc.runtime.storage import write_atomically

DEFAULT_LENGTH = 5000


def write_page(
    model: Model,
    file: str | Path,
    output: str | Path,
    start: int = 0,
    length: int = DEFAULT_LENGTH,
    encoding: str | None = None,
    engine: Engine = DEFAULT_ENGINE,
) -> None:
    """Show `length` characters of the file from `start` on. The page holds a byte for each unit and character."""
    require_at_least(0, start=start)
    require_at_least(1, length=length)
    if Path(output).exists() and Path(output).samefile(file):
        raise GraphcError(f"the page would replace its own text, {file}: choose another --output")
    if Path(output).name in (run.BEST, run.LAST, run.METRICS):
        raise GraphcError(f"the page would replace a run's file, {output}: choose another --output")
    shown = _excerpt(text.read([Path(file)], encoding), start, length + 1)
    if len(shown) > length:
        shown = shown[:length]
        warnings.warn(f"the page shows {length:,} characters of {file}: --start and --length choose them", stacklevel=2)
    tokens, _ = model.alphabet.encode([shown], str(file))
    if not len(tokens):
        raise GraphcError(f"{file} has no character that the model knows, from --start {start} on")
    known, signals = model.alphabet.look_up(shown) >= 0, record(model, tokens, engine)
    data = {
        "title": Path(file).name,
        "text": shown,
        "unknown": np.flatnonzero(~known).tolist(),
        "signals": [{"layer": layer, "name": name, **_packed(values)} for (layer, name), values in signals.items()],
        "rankings": {name: _ranking(signals.values(), probe(shown)[known]) for name, probe in probes.PROBES.items()},
    }
    template = Path(__file__).with_name("cells.html").read_text("utf-8")
    inert = json.dumps(data).replace("<", "\\u003c")  # nothing in it can end its script element
    write_atomically(output, template.replace("{{data}}", inert).encode())


def _excerpt(pieces: Iterable[str], start: int, length: int) -> str:
    found = ""
    for piece in pieces:
        found += piece[start : start + length - len(found)]
        start = max(0, start - len(piece))
        if len(found) == length:
            break
    return found


def _packed(values: Array) -> dict[str, Any]:
    """Each unit's range, and its values as 256 levels within that."""
    values = np.nan_to_num(values).astype(float)
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    levels = np.round(255 * (values - low) / np.where(high > low, high - low, 1)).astype(np.uint8)
    return {
        "low": low[:, 0].tolist(),
        "high": high[:, 0].tolist(),
        "levels": base64.b64encode(levels.tobytes()).decode(),
    }


def _ranking(signals: Iterable[Array], target: Array) -> list[dict[str, Any]]:
    found = [
        {"signal": signal, "unit": unit, "correlation": correlation}
        for signal, values in enumerate(signals)
        for unit, correlation in probes.rank(np.nan_to_num(values), target)
    ]
    return sorted(found, key=lambda entry: -abs(entry["correlation"]))[: probes.RANKED]


@gx.random.private_seed(0)
def record(model: Model, tokens: Array, engine: Engine) -> dict[tuple[int, str], Array]:
    """A (units, time) array for each layer, counted from 1, and each name."""
    model.require_finite()
    given = gx.input("tokens", ("time",), "int32")
    x = model.embedding(given[:, None])
    outputs: dict[tuple[int, str], gx.Tensor] = {}
    for layer, cell in enumerate(model.cells, 1):
        with cell_types.blamed(model.settings.cell):
            _, (x, signals) = gx.scan(functools.partial(_observed, cell), cell.initial(1), x)
        outputs |= {(layer, str(name)): value for name, value in signals.items()}
    found, top = engine.compile([given], (outputs, x))(tokens)
    if np.isnan(top).any():
        raise GraphcError(f"the model's state becomes NaN on this text: {DIVERGED}")
    return {key: value.reshape(len(tokens), -1).T.astype("float32") for key, value in found.items()}


def _observed(cell: Any, carry: Any, x: gx.Tensor) -> tuple[Any, Any]:
    """A cell that names no activations still shows its output and its carry."""
    following, y = cell(carry, x)
    if getattr(type(cell), "activations", None) not in (None, gx.nn.Cell.activations):
        return following, (y, cell.activations(carry, x)[1])
    carried = {f"carry {i}": part for i, part in enumerate(tree.leaves(following), 1) if part is not y}
    return following, (y, {"h": y, **carried})
