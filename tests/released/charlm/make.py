"""Writes this folder's runs, and what the graphc that wrote them went on to give: `python make.py`.

The files here come from commit d64a7a1. A checkpoint records its text's path, so run this in a neutral directory.
"""

import json
import shutil
import tempfile
from pathlib import Path

from graphc import charlm

ENGINE = charlm.Engine("numpy")
SHARED = {"hidden": 3, "embed": 2, "batch": 3, "length": 10, "val_fraction": 0.1, "lr_decay": 0.7}
RUNS = {  # an epoch has 8 steps, so both stop within the second
    "adam": {**SHARED, "steps": 11, "cell": "lstm", "layers": 2, "lr": 0.05, "dropout": 0.2, "seed": 7},
    "nesterov": {**SHARED, "steps": 13, "cell": "gru", "layers": 1, "lr": 0.5, "optimizer": "sgd", "momentum": 0.8}
    | {"nesterov": True},
}


def losses(directory):
    return [json.loads(line)["train_loss"] for line in (directory / "metrics.jsonl").read_text().splitlines()]


def use(stored, text, scratch):
    """The results of everything that a user does with a stored run. It works on a copy in `scratch`."""
    run, tuned, other = shutil.copytree(stored, scratch / "run"), scratch / "tuned", scratch / "other.txt"
    other.write_text(text.read_text("utf-8")[::-1] + "New: 42!\n", "utf-8")
    model, options = charlm.load(run), {"engine": ENGINE, "quiet": True}
    samples = [{"temperature": 0}, {"seed": 3}, {"seed": 4, "top_k": 3}]
    found = {"samples": [charlm.sample(model, "the ", 30, engine=ENGINE, **each) for each in samples]}
    found["scores"] = [charlm.evaluate(model, [text], engine=ENGINE)["loss"]]
    charlm.train([other], tuned, init_from=run, steps=5, batch=3, length=10, dropout=0.1, seed=5, **options)
    resumed = charlm.train([text], run, resume=True, steps=28, **options)
    found["scores"] += [charlm.evaluate(each, [text], engine=ENGINE)["loss"] for each in (resumed, charlm.load(run))]
    return found | {"fine_tuned": losses(tuned), "resumed": losses(run)}


if __name__ == "__main__":
    for name, settings in RUNS.items():
        charlm.train(["text.txt"], name, engine=ENGINE, quiet=True, **settings)
        with tempfile.TemporaryDirectory() as scratch:
            Path(f"{name}.json").write_text(json.dumps(use(name, Path("text.txt"), Path(scratch)), indent=1) + "\n")
