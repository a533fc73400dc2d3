"""Many to many: English words to Mandarin characters, with an encoder, a decoder and attention.

Each line of the file is English, a tab and Mandarin, as in Tatoeba's pairs from manythings.org/anki.
"""

import itertools
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import END, Vocabulary, parser, read_pairs, shifted, split
from rich.console import Console
from rich.progress import track

import graphc as gx
from graphc import nn

WIDTH, BATCH, LONGEST = 128, 64, 30
Pair = tuple[tuple[str, ...], str]


class Translator(nn.Layer):
    def __init__(self, words: int, characters: int) -> None:
        self.words, self.characters = nn.Embedding(words, WIDTH), nn.Embedding(characters, WIDTH)
        self.encoder = nn.Bidirectional(nn.GRUCell(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH))
        self.decoder = nn.GRUCell(WIDTH, 2 * WIDTH)
        self.head = nn.Sequential(nn.Linear(4 * WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))

    def encode(self, source: gx.Tensor, lengths: gx.Tensor) -> tuple[gx.Tensor, gx.Tensor, gx.Tensor]:
        """The decoder's first carry, what it may look at (batch, time, features), and where that is not padding."""
        last, memory = nn.unroll(self.encoder, self.words(source), lengths=lengths)
        return gx.concat(last, axis=-1), memory.swapaxes(0, 1), nn.sequence_mask(lengths, source.shape[0]).T[:, None]

    def predict(self, hs: gx.Tensor, memory: gx.Tensor, visible: gx.Tensor) -> gx.Tensor:
        context = nn.attention(hs.swapaxes(0, 1), memory, memory, visible).swapaxes(0, 1)
        return gx.asarray(self.head(gx.concat([hs, context], axis=-1)))

    def loss(self, source: gx.Tensor, lengths: gx.Tensor, target: gx.Tensor, ends: gx.Tensor) -> gx.Tensor:
        h, memory, visible = self.encode(source, lengths)
        _, hs = gx.scan(self.decoder, h, self.characters(shifted(target)))
        mask = nn.sequence_mask(ends, target.shape[0])
        return gx.losses.cross_entropy(self.predict(hs, memory, visible), target, mask=mask)

    def translate(self, source: gx.Tensor, lengths: gx.Tensor, beams: int) -> gx.Tensor:
        h, *seen = self.encode(source, lengths)
        memory, visible = (gx.repeat(x, beams, axis=0) for x in seen)

        def step(h: gx.Tensor, characters: gx.Tensor) -> tuple[Any, gx.Tensor]:
            h, _ = self.decoder(h, self.characters(characters))
            return h, self.predict(h[None], memory, visible)[0]

        first = gx.full(source.shape[1], END)
        return nn.beam_search(step, h, first, end=END, length=LONGEST, width=beams, length_penalty=1.0)[0]


def batches(pairs: list[Pair]) -> Iterator[list[Pair]]:
    """Endless batches, each of sentences of about one length, so that little of the work is padding."""
    rng = np.random.default_rng(0)
    while True:
        order = np.argsort([len(target) + 3 * rng.random() for _, target in pairs])
        for start in rng.permutation(range(0, len(pairs), BATCH)):
            yield [pairs[i] for i in order[start : start + BATCH]]


def bleu(outputs: list[str], references: list[list[str]]) -> float:
    """Corpus BLEU on characters, from 0 to 100."""

    def grams(text: str, n: int) -> Counter[str]:
        return Counter(text[i : i + n] for i in range(len(text) - n + 1))

    precisions = []
    for n in range(1, 5):
        hits = sum(
            min(count, max(grams(reference, n)[gram] for reference in own))
            for output, own in zip(outputs, references)
            for gram, count in grams(output, n).items()
        )
        precisions.append(hits / max(1, sum(grams(output, n).total() for output in outputs)))
    nearest = sum(min((abs(len(r) - len(output)), len(r)) for r in own)[1] for output, own in zip(outputs, references))
    brevity = math.exp(min(0, 1 - nearest / max(1, sum(map(len, outputs)))))
    return 100 * brevity * math.pow(math.prod(precisions), 1 / 4)


def main() -> None:
    arguments = parser(__doc__, steps=2500)
    arguments.add_argument("file", type=Path)
    options = arguments.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    translations = defaultdict(list)  # by English sentence, so that none is on both sides of the split
    for text, translation in read_pairs(options.file, "its translation"):
        translations[tuple(re.findall(r"\w+|\?", text.lower()))].append(translation)
    sentences = list(translations)
    test, train = ([sentences[i] for i in rows] for rows in split(len(sentences), 0.04))
    pairs = [(source, target[:LONGEST]) for source in train for target in translations[source]]
    english, mandarin = Vocabulary(source for source, _ in pairs), Vocabulary(target for _, target in pairs)
    print(f"{len(pairs)} training pairs, {len(english)} words, {len(mandarin)} characters")

    model = Translator(len(english), len(mandarin))
    source, target = (gx.input(name, (f"{name}_time", "batch"), "int32") for name in ("source", "target"))
    lengths, ends = (gx.input(name, ("batch",), "int32") for name in ("lengths", "ends"))
    loss = model.loss(source, lengths, target, ends)
    optimizer = gx.optim.AdamW(gx.optim.cosine_decay(4e-3, options.steps), clip_norm=1.0, weight_decay=0.1)
    step = gx.compile([source, lengths, target, ends], loss, optimizer.minimize(loss), backend=options.backend)
    for batch in track(
        itertools.islice(batches(pairs), options.steps), "", options.steps, console=Console(stderr=True)
    ):
        sources, targets = zip(*batch)
        step(*english.encode(sources), *mandarin.encode(targets))

    references = [translations[sentence] for sentence in test]
    baseline = bleu([Counter(target for _, target in pairs).most_common(1)[0][0]] * len(test), references)
    for name, beams in (("greedy", 1), ("beam of 4", 4)):
        translate = gx.compile([source, lengths], model.translate(source, lengths, beams), backend=options.backend)
        chunks = (translate(*english.encode(test[i : i + BATCH])) for i in range(0, len(test), BATCH))
        outputs = ["".join(characters) for chunk in chunks for characters in mandarin.decode(chunk)]
        for sentence, output in list(zip(test, outputs))[:3]:
            print(f"  {' '.join(sentence)} -> {output}")
        print(
            f"{name}: held-out BLEU {bleu(outputs, references):.1f} (baseline, the commonest sentence: {baseline:.1f})"
        )


if __name__ == "__main__":
    main()
