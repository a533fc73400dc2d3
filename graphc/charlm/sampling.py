"""Writing text. Reading the prompt and drawing every character are one compiled call."""

import math
from typing import Any

import numpy as np

import graphc as gx
from graphc.charlm import text
from graphc.charlm.model import DIVERGED, Model
from graphc.charlm.settings import DEFAULT_ENGINE, Engine, require, require_at_least
from graphc.errors import GraphcError

LENGTH = 500
TEMPERATURE = 0.8
_COLDEST = 1e-20  # below this, dividing float32 logits is no different from taking the largest, but can overflow


def sample(
    model: Model,
    prompt: str = "",
    length: int = LENGTH,
    temperature: float = TEMPERATURE,
    top_k: int | None = None,
    seed: int = 0,
    engine: Engine = DEFAULT_ENGINE,
) -> str:
    """The `length` characters that follow `prompt`. Temperature 0 takes the likeliest each time."""
    require_at_least(0, length=length, seed=seed)
    require_at_least(1, top_k=top_k)
    require(0 <= temperature < math.inf, "temperature", "finite and at least 0", temperature)
    model.require_finite()
    tokens, _ = model.alphabet.encode([text.normalised(prompt)], "the prompt")
    if not len(tokens):  # start as a line does, or else as the training text did
        tokens = np.maximum(model.alphabet.look_up("\n"), 0)
    with gx.random.private_seed(0):
        generate = _generator(model, 1 if temperature < _COLDEST else top_k, engine)
    if (calls := generate.variables.get("random.calls")) is not None:
        calls.value = seed  # draws depend on the call count, so that another seed needs no other code
    drawn = generate(tokens, 1 / max(temperature, _COLDEST), length)
    if (drawn < 0).any():
        raise GraphcError(f"the model predicts NaN or inf: {DIVERGED}")
    return model.alphabet.decode(drawn)


def _generator(model: Model, top_k: int | None, engine: Engine) -> gx.Function:
    """The function that draws tokens. It gives -1 where the logits are no distribution."""
    prompt, sharpness, length = gx.input("prompt", ("given",), "int32"), gx.input("sharpness", ()), gx.size("length")

    def step(carry: Any, _: None) -> tuple[Any, gx.Tensor]:
        carries, logits = carry
        finite = gx.isfinite(gx.max(logits))
        token = _draw(gx.where(finite, logits * sharpness, 0), top_k if top_k and top_k < len(model.alphabet) else None)
        return model.step(carries, token), gx.where(finite, token[0], -1)

    start = model.initial(1), gx.zeros((1, len(model.alphabet)))
    primed, _ = gx.scan(lambda carry, token: (model.step(carry[0], token), None), start, prompt[:, None])
    return engine.compile([prompt, sharpness, length], gx.scan(step, primed, length=length)[1])


def _draw(logits: gx.Tensor, top_k: int | None) -> gx.Tensor:
    if top_k is None:
        return gx.random.categorical(logits)
    if top_k == 1:
        return gx.argmax(logits, -1)
    best, tokens = gx.top_k(logits, top_k)
    return gx.take_along_axis(tokens, gx.random.categorical(best)[:, None])[:, 0]
