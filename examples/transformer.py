"""A small Transformer predicts the next character of a UTF-8 text. The text's last tenth is held out."""

import sys
from pathlib import Path

import numpy as np
from common import Vocabulary, parser, read_text
from numpy.lib.stride_tricks import sliding_window_view

import graphc as gx
from graphc import nn

WIDTH, HEADS, DEPTH, CONTEXT = 96, 4, 2, 64


class Block(nn.Layer):
    def __init__(self) -> None:
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, HEADS)
        self.mix = nn.Residual(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), gx.relu, nn.Linear(4 * WIDTH, WIDTH))

    def __call__(self, x: gx.Tensor) -> gx.Tensor:
        return self.mix(x + self.attention(self.norm(x), causal=True))


class Transformer(nn.Layer):
    def __init__(self, characters: int) -> None:
        self.embed = nn.Embedding(characters, WIDTH)
        self.body = nn.Sequential(*(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))

    def loss(self, windows: gx.Tensor) -> gx.Tensor:
        tokens = windows.T
        logits = self.body(self.embed(tokens[:-1]) + nn.sinusoidal_positions(CONTEXT, WIDTH))
        return gx.losses.cross_entropy(logits, tokens[1:])


def main() -> None:
    arguments = parser(__doc__, steps=3000)
    arguments.add_argument("file", type=Path)
    options = arguments.parse_args()
    text = read_text(options.file)
    if len(text) < 10 * (CONTEXT + 1):
        sys.exit(f"{options.file} has {len(text)} characters, but {10 * (CONTEXT + 1)} are needed")
    cut = len(text) * 9 // 10
    vocabulary = Vocabulary([text[:cut]])
    train, test = np.split(vocabulary.encode([text])[0][:-1, 0], [cut])
    print(f"{len(text)} characters of {len(vocabulary)} kinds")

    model = Transformer(len(vocabulary))
    optimizer = gx.optim.AdamW(gx.optim.warm_up(gx.optim.cosine_decay(5e-3, options.steps), 100), clip_norm=1.0)
    windows, held_out = sliding_window_view(train, CONTEXT + 1), sliding_window_view(test, CONTEXT + 1)[::CONTEXT]
    history = gx.fit(
        model.loss, windows, optimizer, steps=options.steps, batch_size=16, validation=held_out, backend=options.backend
    )
    counts = np.bincount(train, minlength=len(vocabulary)) + 1
    loss, baseline = history.validation["loss"][-1], -np.log(counts / counts.sum())[held_out[:, 1:]].mean()
    print(f"held-out loss {loss:.3f} nats a character (baseline, character frequencies: {baseline:.3f})")


if __name__ == "__main__":
    main()
