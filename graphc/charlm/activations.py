"""Every gate and state of a model, as it reads a text."""

import functools
from typing import Any

import numpy as np

import graphc as gx
from graphc.charlm import cell_types
from graphc.charlm.model import DIVERGED, Model
from graphc.charlm.settings import Engine
from graphc.errors import GraphcError
from graphc.graph import tree
from graphc.graph.dtypes import Array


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
