"""Many to one: a bidirectional GRU tells praise from complaint, in batches of sentences of different lengths.

Each line of a file is a sentence, a tab, and 0 or 1, as in the UCI Sentiment Labelled Sentences.
"""

import re
from pathlib import Path

import numpy as np
from common import Vocabulary, parser, read_pairs, split

import graphc as gx
from graphc import nn

WIDTH, LONGEST = 64, 40


class Classifier(nn.Layer):
    def __init__(self, words: int) -> None:
        self.embed = nn.Embedding(words, WIDTH)
        self.embed.weight.value = nn.init.normal((words, WIDTH), 0.1)  # little data cannot undo large random vectors
        self.reader = nn.Bidirectional(nn.GRUCell(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH))
        self.head = nn.Linear(2 * WIDTH, 2)

    def __call__(self, words: gx.Tensor, lengths: gx.Tensor, training: bool) -> gx.Tensor:
        xs = nn.dropout(self.embed(words), 0.5, training=training, shared_axes=0)
        last, _ = nn.unroll(self.reader, xs, lengths=lengths)
        return self.head(nn.dropout(gx.concat(last, axis=-1), 0.5, training=training))

    def loss(self, words: gx.Tensor, lengths: gx.Tensor, labels: gx.Tensor, training: bool) -> gx.Tensor:
        return gx.losses.cross_entropy(self(words, lengths, training), labels)


def main() -> None:
    arguments = parser(__doc__, steps=1500)
    arguments.add_argument("files", type=Path, nargs="+")
    options = arguments.parse_args()
    rows = [row for path in options.files for row in read_pairs(path, "0 or 1", allowed=("0", "1"))]
    labelled = {
        tuple(re.findall(r"\w+|[!?]", text.lower())[:LONGEST]): int(label) for text, label in rows
    }  # no repeats
    sentences, labels = list(labelled), np.array(list(labelled.values()))
    test, validation, train = split(len(labels), 0.2, 0.1)
    vocabulary = Vocabulary(sentences[i] for i in train)
    print(f"{len(sentences)} sentences, {labels.sum()} of them positive; {len(vocabulary)} words")

    def arrays(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return *vocabulary.encode([sentences[i] for i in rows]), labels[rows]

    model = Classifier(len(vocabulary))
    gx.fit(
        model.loss,
        arrays(train),
        gx.optim.Adam(2e-3, clip_norm=1.0),
        steps=options.steps,
        batch_axis=(1, 0, 0),
        validation=arrays(validation),
        patience=3,
        backend=options.backend,
    )
    words, lengths = gx.input("words", ("time", "batch"), "int32"), gx.input("lengths", ("batch",), "int32")
    predict = gx.compile([words, lengths], gx.argmax(model(words, lengths, False), -1), backend=options.backend)
    accuracy = np.mean(predict(*arrays(test)[:2]) == labels[test])
    baseline = np.mean(labels[test] == np.bincount(labels[train]).argmax())
    print(f"held-out accuracy {accuracy:.1%} (baseline, the commoner label: {baseline:.1%})")


if __name__ == "__main__":
    main()
