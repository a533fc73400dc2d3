"""PyTorch's DistributedDataParallel over gloo, around the same form of the model that the suite times."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from benchmarks.engines.with_torch import TorchLayers, tensors, training_step
from benchmarks.layers import Tensor
from benchmarks.models import Model


class _Layers(TorchLayers):
    def _keep(self, tensor: Tensor) -> Tensor:
        return super()._keep(torch.nn.Parameter(tensor))


def join(rank: int, ranks: int, folder: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=ranks)


def leave() -> None:
    distributed.destroy_process_group()


def trainer(model: Model, rows: slice) -> Callable[[int], Any]:
    """From the number of a batch to the loss on this rank's `rows` of it."""
    weights, arrays = model.data()
    batches = [tensors(tuple(each[:, rows] for each in batch)) for batch in arrays]
    nn, module = _Layers(model), torch.nn.Module()
    module.forward = model.forward(nn, weights)
    module.params = torch.nn.ParameterList(nn.params)
    shared = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    return training_step(shared, nn.params, batches)
