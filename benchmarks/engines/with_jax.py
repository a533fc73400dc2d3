"""JAX in its best form: one jitted step with donated buffers, `lax.scan` with hoisted input products, data in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.layers import CLIP_NORM, LEARNING_RATE, Layer, Layers, Step, Tensor
from benchmarks.models import Model
from graphc.cli.bench.worker import Job
from graphc.graph.dtypes import Array

BETA1, BETA2, ADAM_EPSILON, NORM_EPSILON = 0.9, 0.999, 1e-8, 1e-5


class JaxLayers(Layers):
    """A model is built anew inside each trace, from traced weights, so they need no copying here."""

    xp = jnp
    sigmoid = staticmethod(jax.nn.sigmoid)
    relu = staticmethod(jax.nn.relu)
    gelu = staticmethod(partial(jax.nn.gelu, approximate=False))
    softmax = staticmethod(jax.nn.softmax)
    logsumexp = staticmethod(jax.nn.logsumexp)
    top_k = staticmethod(lax.top_k)

    def __init__(self, dtype: str, unroll: int) -> None:
        self._dtype, self._unroll = dtype, unroll

    def param(self, array: Array) -> Tensor:
        return array

    def zeros(self, *shape: Any) -> Tensor:
        return jnp.zeros(shape, self._dtype)

    def split(self, x: Tensor, parts: int) -> Any:
        return jnp.split(x, parts, axis=-1)

    def scan(self, step: Step, init: Any, xs: Any) -> tuple[Any, Tensor]:
        carry, ys = lax.scan(step, init, xs, unroll=self._unroll)
        return carry, ys

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
        return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - chosen)

    def embedding(self, table: Array) -> Layer:
        return lambda indices: table[indices]

    def linear(self, weight: Array, bias: Array) -> Layer:
        return lambda x: x @ weight + bias

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q @ k.mT * q.shape[3] ** -0.5
        return jax.nn.softmax(jnp.where(jnp.tri(q.shape[2], dtype=bool), scores, -jnp.inf)) @ v

    def layer_norm(self, scale: Array, shift: Array) -> Layer:
        return lambda x: jax.nn.standardize(x, -1, epsilon=NORM_EPSILON) * scale + shift

    def conv_block(self, kernel: Array, scale: Array, shift: Array) -> Layer:
        def run(x: Tensor) -> Tensor:
            x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(jax.nn.standardize(x, (0, 1, 2), epsilon=NORM_EPSILON) * scale + shift)
            rows, height, width, channels = x.shape
            return x.reshape(rows, height // 2, 2, width // 2, 2, channels).max((2, 4))

        return run


def _adam(state: Any, grads: Any) -> Any:
    params, means, squares, count = state
    count += 1
    norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
    grads = jax.tree.map(lambda g: g * jnp.minimum(1, CLIP_NORM / norm), grads)
    means = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, means, grads)
    squares = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, squares, grads)
    rate, unbias = LEARNING_RATE / (1 - BETA1**count), 1 / (1 - BETA2**count)
    params = jax.tree.map(lambda p, m, v: p - rate * m / (jnp.sqrt(v * unbias) + ADAM_EPSILON), params, means, squares)
    return params, means, squares, count


def job(model: Model, unroll: int = 1) -> Job:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", model.dtype == "float64")
    weights, arrays = model.data()
    batches = jax.block_until_ready(jax.device_put(arrays))

    def forward(params: Any, *batch: Tensor) -> Tensor:
        return model.forward(JaxLayers(model.dtype, unroll), params)(*batch)

    def build_inference() -> Callable[[int], Tensor]:
        run = partial(jax.jit(forward), jax.device_put(weights))
        return lambda index: run(*batches[index % len(batches)]).block_until_ready()

    def build_training() -> Callable[[int], Tensor]:
        zeros = jax.tree.map(np.zeros_like, weights)
        state = jax.device_put(jax.tree.map(np.copy, (weights, zeros, zeros, np.zeros((), model.dtype))))

        @partial(jax.jit, donate_argnums=0)
        def train(state: Any, *batch: Tensor) -> tuple[Any, Tensor]:
            loss, grads = jax.value_and_grad(forward)(state[0], *batch)
            return _adam(state, grads), loss

        def step(index: int) -> Tensor:
            nonlocal state
            state, loss = train(state, *batches[index % len(batches)])
            return loss  # not waited for: the next step is dispatched while this one runs

        return step

    return Job(build_training if model.trains else build_inference, model.period)
