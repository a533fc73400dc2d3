"""PyTorch in its best form: built-in recurrent layers and attention, fused Adam, channels last."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch._dynamo  # optimizers import it on first use, which would count as compile time and as memory
from torch.nn import functional

from benchmarks.layers import CLIP_NORM, LEARNING_RATE, Cell, Layer, Layers, Step, Tensor
from benchmarks.models import Batch, Model
from graphc.cli.bench.worker import Job
from graphc.graph.dtypes import Array

# The whole-sequence functions behind torch.nn.RNN, GRU and LSTM.
STACKS = {"rnn": torch.rnn_tanh, "gru": torch.gru, "lstm": torch.lstm}


class TorchLayers(Layers):
    xp = torch
    sigmoid = staticmethod(torch.sigmoid)
    relu = staticmethod(torch.relu)
    gelu = staticmethod(functional.gelu)
    softmax = staticmethod(lambda x, axis=-1: torch.softmax(x, axis))
    logsumexp = staticmethod(torch.logsumexp)
    top_k = staticmethod(torch.topk)

    def __init__(self, model: Model) -> None:
        self.params: list[Tensor] = []
        self._dtype, self._trains = getattr(torch, model.dtype), model.trains

    def param(self, array: Array) -> Tensor:
        return self._keep(torch.from_numpy(array.copy()))

    def _keep(self, tensor: Tensor) -> Tensor:
        self.params.append(tensor.requires_grad_(self._trains))
        return tensor

    def zeros(self, *shape: Any) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype)

    def split(self, x: Tensor, parts: int) -> Any:
        return x.chunk(parts, -1)

    def scan(self, step: Step, init: Any, xs: Any) -> tuple[Any, Tensor]:
        carry, ys = init, []
        for x in zip(*(each.unbind() for each in xs)) if isinstance(xs, tuple) else xs.unbind():
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    def embedding(self, table: Array) -> Layer:
        return partial(functional.embedding, weight=self.param(table))

    def linear(self, weight: Array, bias: Array) -> Layer:
        return partial(functional.linear, weight=self.param(weight.T), bias=self.param(bias))

    def layer_norm(self, scale: Array, shift: Array) -> Layer:
        weight, bias = self.param(scale), self.param(shift)
        return lambda x: functional.layer_norm(x, scale.shape, weight, bias)

    def conv_block(self, kernel: Array, scale: Array, shift: Array) -> Layer:
        weight = self._keep(torch.from_numpy(kernel.transpose(3, 0, 1, 2).copy()).permute(0, 3, 1, 2))
        norm = self.zeros(len(scale)), self.zeros(len(scale)) + 1, self.param(scale), self.param(shift)

        def run(x: Tensor) -> Tensor:
            x = functional.batch_norm(functional.conv2d(x.permute(0, 3, 1, 2), weight, padding=1), *norm, training=True)
            return functional.max_pool2d(x.relu_(), 2).permute(0, 2, 3, 1)

        return run

    def add_product(self, total: Tensor, x: Tensor, w: Tensor) -> Tensor:
        return torch.addmm(total, x, w)

    def batch_first(self, xs: Tensor) -> Tensor:
        return xs.transpose(0, 1).contiguous()

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def _cell_params(self, weights: dict[str, Any]) -> Callable[[], list[Tensor]]:
        """PyTorch's cells have a second bias. It stays at zero, but for the part that a GRU's reset gate scales."""
        (w, b), u = weights["x"], weights["h"]
        params, zeros = [self.param(each) for each in (w.T, u.T, b)], self.zeros(len(b))
        if "candidate" not in weights:
            return lambda: [*params, zeros]
        candidate = self.param(weights["candidate"])
        return lambda: [*params, torch.cat([zeros[len(u) :], candidate])]

    def built_in_cell(self, kind: str, weights: dict[str, Any]) -> Cell | None:
        if kind != "lstm":
            return None
        params = self._cell_params(weights)()

        def advance(carry: Any, x: Tensor) -> tuple[Any, Tensor]:
            carry = torch.lstm_cell(x, carry, *params)
            return carry, carry[0]

        return Cell(lambda x: x, advance, lambda batch: (self.zeros(batch, params[1].shape[1]),) * 2)

    def built_in_stack(self, kind: str, weights: list[dict[str, Any]]) -> Layer | None:
        if kind not in STACKS:
            return None
        layers = [self._cell_params(each) for each in weights]
        options = {"has_biases": True, "dropout": 0.0, "bidirectional": False, "batch_first": False}
        whole: Any = partial(STACKS[kind], num_layers=len(weights), train=self._trains, **options)

        def run(xs: Tensor) -> Tensor:
            zeros = self.zeros(len(weights), xs.shape[1], len(weights[0]["h"]))
            params = [param for layer in layers for param in layer()]
            return whole(xs, (zeros, zeros) if kind == "lstm" else zeros, params)[0]

        return run


def tensors(batch: Batch) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(each.astype(np.int64) if each.dtype.kind == "i" else each) for each in batch)


def training_step(
    forward: Callable[..., Tensor], params: list[Tensor], batches: list[tuple[Tensor, ...]]
) -> Callable[[int], Tensor]:
    """From the number of a batch to its loss, with the update made."""
    optimizer = torch.optim.Adam(params, LEARNING_RATE, fused=True)

    def step(index: int) -> Tensor:
        optimizer.zero_grad()
        loss = forward(*batches[index % len(batches)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, CLIP_NORM, foreach=True)
        optimizer.step()
        return loss.detach()

    return step


def job(model: Model, threads: int | None = None, compiled: bool = False) -> Job:
    torch.set_flush_denormal(True)  # before the threads start, so that they inherit it
    if threads:
        torch.set_num_threads(threads)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["GRAPHC_CACHE_DIR"]  # starts empty, as graphc's does
    weights, arrays = model.data()
    batches = [tensors(batch) for batch in arrays]

    def build() -> Callable[[int], Tensor]:
        nn = TorchLayers(model)
        forward = model.forward(nn, weights)
        if compiled:
            forward = torch.compile(forward)

        def infer(index: int) -> Tensor:
            with torch.inference_mode():
                return forward(*batches[index % len(batches)])

        return training_step(forward, nn.params, batches) if model.trains else infer

    return Job(build, model.period)
