"""One to many: a CNN reads an image of one to three digits, and an LSTM writes them as words."""

from collections import Counter
from typing import Any

import numpy as np
from common import END, Vocabulary, parser, shifted, split
from sklearn.datasets import load_digits

import graphc as gx
from graphc import nn

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
PLACES, HIDDEN = 3, 128


def scenes(digits: Any, rows: np.ndarray, count: int) -> tuple[np.ndarray, list[list[str]]]:
    """Images (count, 8, 24, 1) in which each place holds a digit or is blank, and their captions."""
    rng = np.random.default_rng(0)
    images, captions = np.zeros((count, 8, PLACES, 8), "float32"), []
    for image in images:
        places = np.sort(rng.permutation(PLACES)[: rng.integers(1, PLACES + 1)])
        chosen = rng.choice(rows, len(places))
        image[:, places] = digits.images[chosen].swapaxes(0, 1) / 16
        captions.append([WORDS[label] for label in digits.target[chosen]])
    return images.reshape(count, 8, PLACES * 8, 1), captions


class Captioner(nn.Layer):
    def __init__(self, words: int) -> None:
        self.eye = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), gx.relu, lambda x: nn.max_pool2d(x, 2)),
            *(nn.Conv2d(16, 32, 3, padding=1), gx.relu, lambda x: nn.max_pool2d(x, 2)),
            *(nn.flatten, nn.Linear(PLACES * 4 * 32, 2 * HIDDEN), nn.LayerNorm(2 * HIDDEN)),
        )
        self.embed, self.cell, self.head = nn.Embedding(words, 16), nn.LSTMCell(16, HIDDEN), nn.Linear(HIDDEN, words)

    def look(self, images: gx.Tensor) -> tuple[gx.Tensor, ...]:
        """The image becomes the LSTM's first carry."""
        return tuple(gx.split(self.eye(images), 2, axis=-1))

    def write(self, carry: Any, words: gx.Tensor) -> tuple[Any, gx.Tensor]:
        carry, h = self.cell(carry, self.embed(words))
        return carry, self.head(h)

    def loss(self, images: gx.Tensor, words: gx.Tensor, lengths: gx.Tensor) -> gx.Tensor:
        _, logits = gx.scan(self.write, self.look(images), shifted(words))
        return gx.losses.cross_entropy(logits, words, mask=nn.sequence_mask(lengths, words.shape[0]))


def main() -> None:
    options = parser(__doc__, steps=3000).parse_args()
    digits = load_digits()
    test, train = split(len(digits.target), 0.25)  # no handwritten digit is in both sets of scenes
    images, captions = scenes(digits, train, min(32 * options.steps, 50_000))
    vocabulary = Vocabulary([WORDS, WORDS])
    model = Captioner(len(vocabulary))
    optimizer = gx.optim.Adam(gx.optim.cosine_decay(3e-3, options.steps), clip_norm=1.0)
    data = (images, *vocabulary.encode(captions))
    gx.fit(model.loss, data, optimizer, steps=options.steps, batch_axis=(0, 1, 0), backend=options.backend)

    x = gx.input("images", ("batch", *images.shape[1:]))
    words, _ = nn.beam_search(model.write, model.look(x), gx.full(x.shape[0], END), end=END, length=PLACES + 1)
    images, truth = scenes(digits, test, 1000)
    written = vocabulary.decode(gx.compile([x], words, backend=options.backend)(images))
    for found, wanted in list(zip(written, truth))[:3]:
        print(f"{' '.join(wanted)!r} was read as {' '.join(found)!r}")
    commonest = list(Counter(map(tuple, captions)).most_common(1)[0][0])
    exact, baseline = np.mean([a == b for a, b in zip(written, truth)]), truth.count(commonest) / len(truth)
    print(f"held-out captions exactly right: {exact:.1%} (baseline, the commonest caption: {baseline:.1%})")


if __name__ == "__main__":
    main()
