"""ONNX Runtime, for inference: PyTorch's form of the model, exported with its loops unrolled and its shapes fixed."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch

from benchmarks.engines.with_torch import TorchLayers, tensors
from benchmarks.models import Model
from graphc.cli.bench.process import count_cores
from graphc.cli.bench.worker import Job


def job(model: Model, threads: int | None = None) -> Job:
    weights, arrays = model.data()
    batches, names = [tensors(batch) for batch in arrays], list(model.inputs())
    feeds = [{name: tensor.numpy() for name, tensor in zip(names, batch)} for batch in batches]
    module, exported = torch.nn.Module(), io.BytesIO()
    module.forward = model.forward(TorchLayers(model), weights)
    with warnings.catch_warnings(action="ignore"):  # about the fixed shapes, and about this exporter's age
        torch.onnx.export(module, batches[0], exported, input_names=names, dynamo=False)

    def build() -> Callable[[int], Any]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = count_cores(threads)
        session = onnxruntime.InferenceSession(exported.getvalue(), options, providers=["CPUExecutionProvider"])
        return lambda index: session.run(None, feeds[index % len(feeds)])[0]

    return Job(build)
