"""A text and a model small enough for the char-LM's tests."""

import json

import safetensors.numpy

from graphc import charlm

TEXT = 'the "quick" brown fox\n    jumps over\n' * 30
NUMPY = charlm.Engine("numpy")
TINY = {"hidden": 16, "embed": 8, "batch": 4, "length": 12, "lr": 0.03}
STEPS_PER_EPOCH = 22


def write(path, content=TEXT):
    path.write_bytes(content.encode())
    return path


def train(out, content=TEXT, **options):
    file = write(out.with_suffix(".txt"), content)
    return charlm.train([file], out, **{"engine": NUMPY, "quiet": True, **TINY, **options})


def rows(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def history(out):
    return [(row["step"], row["train_loss"], row["grad_norm"]) for row in rows(out)]


def bits(out):
    return {name: array.tobytes() for name, array in safetensors.numpy.load_file(out / "last.safetensors").items()}
