"""The models, each written once for all engines, with their weights, their data and their arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks import cells
from benchmarks.layers import Cell, Layer, Layers, Tensor
from benchmarks.weights import Draw
from graphc.graph import tree
from graphc.graph.dtypes import Array

Batch = tuple[Array, ...]
Forward = Callable[..., Tensor]
Shapes = dict[str, tuple[int | str, ...]]


class Model(ABC):
    dtype: str = "float32"
    trains = True  # if so `forward` gives the loss; otherwise its output is all that is asked for
    period = 1  # how many shapes of batch there are
    batches = 48  # enough that a model does not learn them by heart within a run

    @abstractmethod
    def inputs(self) -> Shapes:
        """The shapes that graphc is told, with names for the sizes that a user would leave open."""

    @abstractmethod
    def batch(self, rng: np.random.Generator, index: int) -> Batch: ...

    @abstractmethod
    def weights(self, draw: Draw) -> Any: ...

    @abstractmethod
    def forward(self, nn: Layers, w: Any) -> Forward: ...

    @abstractmethod
    def products(self, w: Any) -> float:
        """The multiply-adds in the matrix products of a step, as written. A gradient costs two more of each."""

    def data(self) -> tuple[Any, list[Batch]]:
        """The initial weights and the batches: the same in every process."""
        rng = np.random.default_rng(1)
        return self.weights(Draw(self.dtype)), [self.batch(rng, index) for index in range(self.batches)]

    def gflop(self) -> float:
        return 2 * self.products(self.weights(Draw(self.dtype))) / 1e9


def _matrix_entries(weights: Any) -> int:
    return sum(array.size for array in tree.leaves(weights) if array.ndim > 1)


def _labels(rng: np.random.Generator, classes: int, *shape: int) -> Array:
    return rng.integers(classes, size=shape, dtype=np.int32)


@dataclass
class CharLM(Model):
    cell: str
    layers: int
    hidden: int
    rows: int
    steps: int
    classes: int = 65
    embed: int = 64
    dtype: str = "float32"

    def inputs(self) -> Shapes:
        return {"tokens": ("time", "batch"), "targets": ("time", "batch")}

    def batch(self, rng: np.random.Generator, index: int) -> Batch:
        text = _labels(rng, self.classes, self.steps + 1, self.rows)
        return text[:-1], text[1:]

    def weights(self, draw: Draw) -> Any:
        widths = [self.embed] + [self.hidden] * self.layers
        return {
            "table": draw.table(self.classes, self.embed),
            "cells": [cells.CELLS[self.cell].weights(draw, *sizes) for sizes in pairwise(widths)],
            "head": draw.dense(self.hidden, self.classes),
        }

    def logits(self, nn: Layers, w: Any) -> Layer:
        embed, head = nn.embedding(w["table"]), nn.linear(*w["head"])
        recur = cells.stack(nn, self.cell, w["cells"], self.hidden)
        return lambda tokens: head(recur(embed(tokens)))

    def forward(self, nn: Layers, w: Any) -> Forward:
        logits = self.logits(nn, w)
        return lambda tokens, targets: nn.cross_entropy(logits(tokens), targets)

    def products(self, w: Any) -> float:
        return (3 if self.trains else 1) * self.steps * self.rows * _matrix_entries([w["cells"], w["head"]])


class Inference(CharLM):
    """The logits alone."""

    trains = False

    def inputs(self) -> Shapes:
        return {"tokens": ("time", "batch")}

    def batch(self, rng: np.random.Generator, index: int) -> Batch:
        return super().batch(rng, index)[:1]

    def forward(self, nn: Layers, w: Any) -> Forward:
        return self.logits(nn, w)


class Sampling(CharLM):
    """Text, a character at a time. The Gumbel noise is an input, so that every engine writes the same text."""

    trains = False

    def inputs(self) -> Shapes:
        return {"first": (self.rows,), "noise": ("time", self.rows, self.classes)}

    def batch(self, rng: np.random.Generator, index: int) -> Batch:
        noise = rng.gumbel(size=(self.steps, self.rows, self.classes))
        return _labels(rng, self.classes, self.rows), noise.astype(self.dtype)

    def forward(self, nn: Layers, w: Any) -> Forward:
        embed, head = nn.embedding(w["table"]), nn.linear(*w["head"])
        stack = [cells.cell(nn, self.cell, each, self.hidden) for each in w["cells"]]

        def step(carry: tuple[Tensor, list[Any]], noise: Tensor) -> tuple[Any, Tensor]:
            x, states = embed(carry[0]), []
            for cell, state in zip(stack, carry[1]):
                state, x = cell(state, x)
                states.append(state)
            token = nn.xp.argmax(head(x) + noise, axis=-1)
            return (token, states), token

        return lambda first, noise: nn.scan(step, (first, [cell.initial(self.rows) for cell in stack]), noise)[1]


@dataclass
class MLP(Model):
    widths: tuple[int, ...]
    rows: int

    def inputs(self) -> Shapes:
        return {"x": ("batch", self.widths[0]), "labels": ("batch",)}

    def batch(self, rng: np.random.Generator, index: int) -> Batch:
        return rng.random((self.rows, self.widths[0]), np.float32), _labels(rng, self.widths[-1], self.rows)

    def weights(self, draw: Draw) -> Any:
        return [draw.dense(*sizes) for sizes in pairwise(self.widths)]

    def forward(self, nn: Layers, w: Any) -> Forward:
        *hidden, head = (nn.linear(*each) for each in w)

        def loss(x: Tensor, labels: Tensor) -> Tensor:
            for layer in hidden:
                x = nn.relu(layer(x))
            return nn.cross_entropy(head(x), labels)

        return loss

    def products(self, w: Any) -> float:
        return self.rows * (3 * _matrix_entries(w) - _matrix_entries(w[0]))  # the data needs no gradient


@dataclass
class Transformer(Model):
    """A decoder with layer norm first, learned positions and a GELU layer of four times the width."""

    layers: int
    width: int
    heads: int
    rows: int
    steps: int
    classes: int = 65

    def inputs(self) -> Shapes:
        return {"tokens": ("batch", self.steps), "targets": ("batch", self.steps)}

    def batch(self, rng: np.random.Generator, index: int) -> Batch:
        text = _labels(rng, self.classes, self.rows, self.steps + 1)
        return text[:, :-1].copy(), text[:, 1:].copy()

    def weights(self, draw: Draw) -> Any:
        d = self.width
        sizes = [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)]
        return {
            "table": draw.table(self.classes, d),
            "positions": draw.table(self.steps, d),
            "blocks": [([draw.norm(d), draw.norm(d)], [draw.dense(*s) for s in sizes]) for _ in range(self.layers)],
            "norm": draw.norm(d),
            "head": draw.dense(d, self.classes),
        }

    def block(self, nn: Layers, norms: Any, denses: Any) -> Layer:
        norm1, norm2 = (nn.layer_norm(*each) for each in norms)
        qkv, merge, up, down = (nn.linear(*each) for each in denses)
        by_head = (-1, self.steps, self.heads, self.width // self.heads)

        def run(x: Tensor) -> Tensor:
            q, k, v = (nn.xp.swapaxes(part.reshape(by_head), 1, 2) for part in nn.split(qkv(norm1(x)), 3))
            x = x + merge(nn.xp.swapaxes(nn.causal_attention(q, k, v), 1, 2).reshape(x.shape))
            return x + down(nn.gelu(up(norm2(x))))

        return run

    def forward(self, nn: Layers, w: Any) -> Forward:
        embed, positions = nn.embedding(w["table"]), nn.param(w["positions"])
        layers = [*(self.block(nn, *each) for each in w["blocks"]), nn.layer_norm(*w["norm"]), nn.linear(*w["head"])]
        return lambda tokens, targets: nn.cross_entropy(_chain(layers, embed(tokens) + positions), targets)

    def products(self, w: Any) -> float:
        attention = self.layers * 2 * self.steps * self.width
        return 3 * self.rows * self.steps * (_matrix_entries([w["blocks"], w["head"]]) + attention)


def _chain(layers: list[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


@dataclass
class CNN(Model):
    channels: tuple[int, ...]
    side: int
    rows: int
    classes: int = 10

    @property
    def features(self) -> int:
        return (self.side >> len(self.channels) - 1) ** 2 * self.channels[-1]

    def inputs(self) -> Shapes:
        return {"images": ("batch", self.side, self.side, self.channels[0]), "labels": ("batch",)}

    def batch(self, rng: np.random.Generator, index: int) -> Batch:
        images = rng.random((self.rows, self.side, self.side, self.channels[0]), np.float32)
        return images, _labels(rng, self.classes, self.rows)

    def weights(self, draw: Draw) -> Any:
        blocks = [(draw.matrix(9 * a, b).reshape(3, 3, a, b), *draw.norm(b)) for a, b in pairwise(self.channels)]
        return {"blocks": blocks, "head": draw.dense(self.features, self.classes)}

    def forward(self, nn: Layers, w: Any) -> Forward:
        blocks = [nn.conv_block(*each) for each in w["blocks"]]
        layers = [*blocks, lambda x: x.reshape((-1, self.features)), nn.linear(*w["head"])]
        return lambda images, labels: nn.cross_entropy(_chain(layers, images), labels)

    def products(self, w: Any) -> float:
        each = [(self.side >> depth) ** 2 * _matrix_entries(block) for depth, block in enumerate(w["blocks"])]
        return self.rows * (3 * (sum(each) + _matrix_entries(w["head"])) - each[0])  # the data needs no gradient


@dataclass
class Seq2Seq(Model):
    """An LSTM encoder, and an LSTM decoder that attends to it and is fed its own last attentional state."""

    hidden: int
    rows: int
    lengths: tuple[tuple[int, int], ...]  # of the source and of the target, batch after batch
    classes: int = 65
    embed: int = 64

    def __post_init__(self) -> None:
        self.period = len(self.lengths)

    def inputs(self) -> Shapes:
        return {"source": ("source", "batch"), "tokens": ("target", "batch"), "targets": ("target", "batch")}

    def batch(self, rng: np.random.Generator, index: int) -> Batch:
        source, target = self.lengths[index % self.period]
        text = _labels(rng, self.classes, target + 1, self.rows)
        return _labels(rng, self.classes, source, self.rows), text[:-1], text[1:]

    def weights(self, draw: Draw) -> Any:
        h, lstm = self.hidden, cells.CELLS["lstm"].weights
        return {
            "tables": [draw.table(self.classes, self.embed) for _ in range(2)],
            "encoder": lstm(draw, self.embed, h),
            "decoder": {"x": draw.dense(self.embed, 4 * h), "h": draw.matrix(2 * h, 4 * h)},
            "mix": draw.dense(2 * h, h),
            "head": draw.dense(h, self.classes),
        }

    def forward(self, nn: Layers, w: Any) -> Forward:
        embed_source, embed_target = map(nn.embedding, w["tables"])
        encode = cells.stack(nn, "lstm", [w["encoder"]], self.hidden)
        lstm, mix, head = cells.lstm(nn, w["decoder"], self.hidden), nn.linear(*w["mix"]), nn.linear(*w["head"])

        def loss(source: Tensor, tokens: Tensor, targets: Tensor) -> Tensor:
            encoded = encode(embed_source(source))
            memory = nn.batch_first(encoded)

            def advance(carry: tuple[Tensor, Tensor, Tensor], x: Tensor) -> tuple[Any, Tensor]:
                h, c, attended = carry
                (h, c), _ = lstm.advance((nn.xp.concat([h, attended], axis=-1), c), x)
                context = nn.softmax(h[:, None] @ memory.mT) @ memory
                attended = nn.xp.tanh(mix(nn.xp.concat([h, context[:, 0]], axis=-1)))
                return (h, c, attended), attended

            decoder = Cell(lstm.project, advance, lambda batch: (encoded[-1], *lstm.initial(batch)))
            return nn.cross_entropy(head(nn.unroll(decoder, embed_target(tokens))), targets)

        return loss

    def products(self, w: Any) -> float:
        encoder, decoder = _matrix_entries(w["encoder"]), _matrix_entries([w["decoder"], w["mix"], w["head"]])
        each = [s * encoder + t * (decoder + 2 * s * self.hidden) for s, t in self.lengths]
        return 3 * self.rows * sum(each) / len(each)


class Trivial(Model):
    """So little work that only the cost of a call shows."""

    trains = False

    def inputs(self) -> Shapes:
        return {"x": (8,)}

    def batch(self, rng: np.random.Generator, index: int) -> Batch:
        return (rng.random(8, np.float32),)

    def weights(self, draw: Draw) -> Any:
        return []

    def forward(self, nn: Layers, w: Any) -> Forward:
        return lambda x: 2 * x + 1

    def products(self, w: Any) -> float:
        return 0
