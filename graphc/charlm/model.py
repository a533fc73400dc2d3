"""The network: an embedding, a stack of cells, and a linear layer that scores the next character."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

import graphc as gx
from graphc.charlm import cell_types
from graphc.charlm.alphabet import Alphabet
from graphc.charlm.settings import Settings
from graphc.errors import GraphcError
from graphc.graph import tree, walk
from graphc.graph.layers.layer import direct_paths
from graphc.runtime.roles import named

DIVERGED = "its training has diverged, so use an earlier checkpoint or train again with a lower --lr"


class Model(gx.nn.Layer):
    """A character model: an embedding, `settings.layers` cells, and scores for the next character."""

    def __init__(self, settings: Settings, alphabet: Alphabet) -> None:
        self.settings = dataclasses.replace(settings, cell=cell_types.absolute(settings.cell))
        self.alphabet = alphabet
        self.cell_stamp = cell_types.stamp(settings.cell)
        cell_type = cell_types.find(settings.cell)
        self.embedding = gx.nn.Embedding(len(alphabet), settings.embed)
        self.output = gx.nn.Linear(settings.hidden, len(alphabet))
        with cell_types.blamed(settings.cell):
            widths = [settings.embed] + [settings.hidden] * (settings.layers - 1)
            self.cells = [cell_type(width, settings.hidden) for width in widths]
            self.unlisted = self._unlisted_variables()

    def _unlisted_variables(self) -> dict[str, gx.Variable]:
        """What the graph reads and no attribute, list or dict holds, since a user's cell need not be a Layer."""
        tokens = gx.input("tokens", ("time", "batch"), "int32")
        nodes = walk.nodes(tree.leaves(self(self.initial(tokens.shape[1]), tokens)))
        listed = direct_paths(self)
        return named([node for node in nodes if isinstance(node, gx.Variable) and node not in listed])

    def initial(self, batch: Any) -> list[Any]:
        """Each layer's carry before the first character."""
        return [cell.initial(batch) for cell in self.cells]

    def __call__(self, carries: list[Any], tokens: gx.Tensor, training: bool = False) -> tuple[list[Any], gx.Tensor]:
        """The last carries and the logits, for (time, batch) tokens.

        Each layer has a scan of its own, so that the product with its input can leave the loop.
        """
        x, lasts = self.embedding(tokens), []
        for cell, carry in zip(self.cells, carries):
            last, x = gx.scan(cell, carry, x)
            x = gx.nn.dropout(x, self.settings.dropout, training=training)
            lasts.append(last)
        return lasts, self.output(x)

    def step(self, carries: list[Any], token: gx.Tensor) -> tuple[list[Any], gx.Tensor]:
        """The next carries and the logits, for one character of each sequence."""
        x, nexts = self.embedding(token), []
        for cell, carry in zip(self.cells, carries):
            carry, x = cell(carry, x)
            nexts.append(carry)
        return nexts, self.output(x)

    def is_finite(self) -> bool:
        """Whether no weight is NaN or inf. Only the output's bias may be -inf, which rules a character out."""
        weights = self.variables.values()
        return all((x.value < np.inf if x is self.output.bias else np.isfinite(x.value)).all() for x in weights)

    def require_finite(self) -> None:
        """Raise a GraphcError unless `is_finite()`."""
        if not self.is_finite():
            raise GraphcError(f"the model's weights hold NaN or inf: {DIVERGED}")

    def inherit(self, variables: Mapping[str, gx.Variable]) -> None:
        """Take the weights of a like model whose alphabet is the start of this one's."""
        for name, variable in self.variables.items():
            value = variable.value.copy()
            value[tuple(slice(size) for size in variables[name].shape)] = variables[name].value
            variable.value = value


class Reading:
    """The graph that reads a window of `batch` streams, going on from the last window unless `fresh` is fed true."""

    def __init__(self, model: Model, batch: int, training: bool = False) -> None:
        window, fresh = gx.input("window", ("rows", batch), "int32"), gx.input("fresh", (), "bool")
        initial = tree.map_leaves(gx.asarray, model.initial(batch))
        kept = tree.map_leaves(lambda x: gx.state(np.zeros(x.shape, x.dtype), "carry", x.dtype), initial)
        start = tree.map_leaves(lambda first, last: gx.where(fresh, first, last), initial, kept)
        lasts, self.logits = model(start, window[:-1], training)
        self.inputs, self.targets = [window, fresh], window[1:]
        self.updates = dict(zip(tree.leaves(kept), tree.leaves_like(kept, lasts)))
