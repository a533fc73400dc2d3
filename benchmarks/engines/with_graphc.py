"""graphc in the textbook's form: the stock layers and cells, and nothing hoisted or fused by hand."""

from collections.abc import Callable
from typing import Any

import graphc as gx
from benchmarks.layers import CLIP_NORM, LEARNING_RATE, Cell, Layer, Layers, Step, Tensor
from benchmarks.models import Batch, Model
from benchmarks.workloads import WORKLOADS
from graphc.cli.bench.worker import Job
from graphc.graph import tree
from graphc.graph.dtypes import Array
from graphc.runtime.backend import find

STOCK_CELLS = {"rnn": gx.nn.RNNCell, "gru": gx.nn.GRUCell, "lstm": gx.nn.LSTMCell, "lnlstm": gx.nn.LayerNormLSTMCell}


class GraphcLayers(Layers):
    xp = gx
    sigmoid = staticmethod(gx.sigmoid)
    relu = staticmethod(gx.relu)
    gelu = staticmethod(gx.nn.gelu)
    softmax = staticmethod(gx.softmax)
    logsumexp = staticmethod(gx.logsumexp)
    top_k = staticmethod(gx.top_k)

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def param(self, array: Array) -> Tensor:
        return gx.param(array, dtype=self._dtype)

    def _holding(self, layer: Any, **weights: Array) -> Any:
        for name, array in weights.items():
            setattr(layer, name, gx.param(array, name, self._dtype))
        return layer

    def zeros(self, *shape: Any) -> Tensor:
        return gx.zeros(shape, dtype=self._dtype)

    def split(self, x: Tensor, parts: int) -> Any:
        return gx.split(x, parts, axis=-1)

    def scan(self, step: Step, init: Any, xs: Any) -> tuple[Any, Tensor]:
        return gx.scan(step, init, xs)

    def unroll(self, cell: Cell, xs: Tensor) -> Tensor:
        return gx.scan(cell, cell.initial(xs.shape[1]), xs)[1]

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return gx.losses.cross_entropy(logits, labels)

    def embedding(self, table: Array) -> Any:
        return self._holding(gx.nn.Embedding(*table.shape), weight=table)

    def linear(self, weight: Array, bias: Array) -> Any:
        return self._holding(gx.nn.Linear(len(weight), len(bias)), weight=weight, bias=bias)

    def layer_norm(self, scale: Array, shift: Array) -> Any:
        return self._holding(gx.nn.LayerNorm(len(scale)), weight=scale, bias=shift)

    def conv_block(self, kernel: Array, scale: Array, shift: Array) -> Layer:
        conv = self._holding(gx.nn.Conv2d(kernel.shape[2], len(scale), 3, padding=1, bias=False), weight=kernel)
        norm = self._holding(gx.nn.BatchNorm(len(scale)), weight=scale, bias=shift)
        return lambda x: gx.nn.max_pool2d(gx.relu(norm(conv(x), training=True)), 2)

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return gx.nn.attention(q, k, v, causal=True)

    def built_in_cell(self, kind: str, weights: dict[str, Any]) -> Cell | None:
        if kind not in STOCK_CELLS:
            return None
        (w, b), u = weights["x"], weights["h"]
        cell = self._holding(STOCK_CELLS[kind](len(w), len(u)), W=w, U=u, b=b)
        if kind == "gru":
            self._holding(cell, b_candidate=weights["candidate"])
        if kind == "lnlstm":
            cell.norm_gates, cell.norm_c = self.layer_norm(*weights["gates"]), self.layer_norm(*weights["c"])
        return Cell(lambda x: x, cell, lambda batch: tree.map_leaves(lambda x: x.astype(w.dtype), cell.initial(batch)))


def adam() -> gx.optim.Adam:
    return gx.optim.Adam(LEARNING_RATE, clip_norm=CLIP_NORM)


def compile_step(model: Model, weights: Any, batch: Batch, **options: Any) -> gx.Function:
    inputs = [gx.input(name, shape, array.dtype) for (name, shape), array in zip(model.inputs().items(), batch)]
    output = model.forward(GraphcLayers(model.dtype), weights)(*inputs)
    updates = adam().minimize(output) if model.trains else None
    return gx.compile(inputs, output, updates, **options)


def compiled(workload: str, **options: Any) -> tuple[gx.Function, Batch]:
    """A workload's step and one batch, for profiling: call `step(*batch)`. `options` go to `gx.compile`."""
    weights, batches = WORKLOADS[workload].data()
    return compile_step(WORKLOADS[workload], weights, batches[0], **options), batches[0]


def job(model: Model, backend: str) -> Job:
    find(backend)  # importing is not compiling
    weights, batches = model.data()

    def build() -> Callable[[int], Tensor]:
        step = compile_step(model, weights, batches[0], backend=backend)
        return lambda index: step(*batches[index % len(batches)])

    return Job(build, model.period)
