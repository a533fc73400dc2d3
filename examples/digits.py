"""One to one: a residual network reads scikit-learn's 8 × 8 digits, and is then fine-tuned on unseen classes."""

import numpy as np
from common import parser, split
from sklearn.datasets import load_digits

import graphc as gx
from graphc import nn

WIDTH = 32


def convolution(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, WIDTH, 3, padding=1, bias=False), nn.BatchNorm(WIDTH))


def block() -> nn.Sequential:
    return nn.Sequential(nn.Residual(convolution(WIDTH), gx.relu, convolution(WIDTH)), gx.relu)


def new_body(images: np.ndarray) -> nn.Sequential:
    """From an image to 4 × WIDTH features."""
    stem = nn.Sequential(nn.Standardize(images), convolution(1), gx.relu)
    return nn.Sequential(
        stem, block(), lambda x: nn.max_pool2d(x, 2), block(), lambda x: nn.avg_pool2d(x, 2), nn.flatten
    )


def main() -> None:
    options = parser(__doc__, steps=600).parse_args()
    digits = load_digits()
    images, labels = digits.images[..., None], digits.target
    test, train = split(len(labels), 0.25)

    def learn(title: str, body: nn.Sequential, classes: range, frozen: bool = False) -> None:
        head = nn.Linear(4 * WIDTH, len(classes))
        if frozen:
            body.freeze()

        def objective(x: gx.Tensor, y: gx.Tensor, training: bool) -> dict[str, gx.Tensor]:
            logits = head(body(x, training=training and not frozen))  # a frozen body keeps its statistics too
            return {"loss": gx.losses.cross_entropy(logits, y), "error": gx.losses.zero_one(logits, y)}

        seen, held_out = (rows[np.isin(labels[rows], classes)] for rows in (train, test))
        data, validation = ((images[rows], labels[rows] - classes[0]) for rows in (seen, held_out))
        optimizer = gx.optim.AdamW(gx.optim.cosine_decay(1e-2, options.steps))
        history = gx.fit(
            objective, data, optimizer, steps=options.steps, validation=validation, backend=options.backend
        )
        accuracy = 1 - history.validation["error"][-1]
        baseline = np.mean(labels[held_out] == np.bincount(labels[seen]).argmax())
        print(f"{title}: held-out accuracy {accuracy:.1%} (baseline, the commonest class: {baseline:.1%})")

    learn("all ten digits", new_body(images[train]), range(10))
    body = new_body(images[train[labels[train] < 5]])
    learn("digits 0 to 4", body, range(5))
    learn("digits 5 to 9, a new head on that frozen body", body, range(5, 10), frozen=True)


if __name__ == "__main__":
    main()
