"""PyTorch on a GPU: as it is usually written, and at its best, with one cuDNN call a layer inside a CUDA graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.engines.with_torch import TorchLayers, tensors
from benchmarks.layers import CLIP_NORM, LEARNING_RATE, Layer, Tensor
from benchmarks.models import Model
from graphc.cli.bench.worker import Job
from graphc.graph.dtypes import Array

MODULES = {"rnn": torch.nn.RNN, "gru": torch.nn.GRU, "lstm": torch.nn.LSTM}
AUTOCAST = {"bfloat16": torch.bfloat16, "float16": torch.float16}
WARM_UP_STEPS = 3

Train = Callable[..., Tensor]


class DeviceLayers(TorchLayers):
    """Recurrent layers are modules here, because those keep their weights in the one block that cuDNN wants."""

    def __init__(self, model: Model, device: str, layer_by_layer: bool) -> None:
        super().__init__(model)
        self._device, self._layer_by_layer = device, layer_by_layer

    def _keep(self, tensor: Tensor) -> Tensor:
        return super()._keep(tensor.to(self._device))

    def zeros(self, *shape: Any) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self._device)

    def built_in_stack(self, kind: str, weights: list[dict[str, Any]]) -> Layer | None:
        if kind not in MODULES:
            return None
        parts = [[each] for each in weights] if self._layer_by_layer else [weights]
        modules = [self._module(kind, part) for part in parts]

        def run(xs: Tensor) -> Tensor:
            for module in modules:
                xs = module(xs)[0]
            return xs

        return run

    def _module(self, kind: str, weights: list[dict[str, Any]]) -> Any:
        widths = len(weights[0]["x"][0]), len(weights[0]["h"])
        module = MODULES[kind](*widths, len(weights), device=self._device, dtype=self._dtype)
        for (w, u, b, second_bias), each in zip(module.all_weights, weights):
            for param, array in [(w, each["x"][0].T), (u, each["h"].T), (b, each["x"][1])]:
                self._set(param, array)
            second_bias.requires_grad_(False).zero_()
            if "candidate" in each:  # the one part of the second bias that is not redundant
                trained = torch.arange(len(b), device=self._device) >= len(b) - widths[1]
                self._set(second_bias, np.concatenate([np.zeros(len(b) - widths[1]), each["candidate"]]))
                second_bias.register_hook(trained.mul)
        return module

    def _set(self, param: Tensor, array: Array) -> None:
        param.detach().copy_(torch.from_numpy(array))
        self.params.append(param.requires_grad_())


class Pending:
    """A loss that is still on the device: steps are queued without waiting for it."""

    def __init__(self, loss: Tensor) -> None:
        self._loss = loss

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._loss.cpu().numpy(), dtype)


def _captured(train: Train, batch: tuple[Tensor, ...], params: list[Tensor], optimizer: Any) -> Train:
    """`train` as a CUDA graph, with the steps that warm it up undone."""
    inputs, initial = [each.clone() for each in batch], [param.detach().clone() for param in params]
    cuda: Any = torch.cuda
    side, graph = cuda.Stream(), cuda.CUDAGraph()
    cuda.synchronize()
    with cuda.stream(side):
        for _ in range(WARM_UP_STEPS):
            train(*inputs)
    cuda.synchronize()
    optimizer.zero_grad()
    with cuda.graph(graph, stream=side):
        loss = train(*inputs)
    for param, value in zip(params, initial):
        param.detach().copy_(value)
        for state in optimizer.state[param].values():
            state.zero_()

    def replay(*batch: Tensor) -> Tensor:
        for place, value in zip(inputs, batch):
            place.copy_(value)
        graph.replay()
        return loss

    return replay


def job(model: Model, precision: str, graph: bool, device: str = "cuda") -> Job:
    """For a model that trains on batches of one shape."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "float32"
    torch.backends.cudnn.benchmark = True
    weights, arrays = model.data()
    batches = [tuple(each.to(device) for each in tensors(batch)) for batch in arrays]

    def build() -> Callable[[int], Pending]:
        nn = DeviceLayers(model, device, layer_by_layer=graph)
        forward = model.forward(nn, weights)
        optimizer = torch.optim.Adam(nn.params, LEARNING_RATE, fused=True, capturable=graph)

        def train(*batch: Tensor) -> Tensor:
            optimizer.zero_grad()
            with torch.autocast(device, AUTOCAST.get(precision), enabled=precision in AUTOCAST, cache_enabled=False):
                loss = forward(*batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(nn.params, CLIP_NORM, foreach=True)
            optimizer.step()
            return loss.detach()

        step = _captured(train, batches[0], nn.params, optimizer) if graph else train
        return lambda index: Pending(step(*batches[index % len(batches)]))

    return Job(build)
