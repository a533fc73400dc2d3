"""All that parallel training asks of CuPy. None of it has run on a real GPU."""

import importlib
from typing import Any

import numpy as np

from graphc.errors import GraphcError
from graphc.graph.dtypes import Array, DType


def _cupy() -> Any:
    return importlib.import_module("cupy")


def take(local_rank: int) -> None:
    """Make this rank's own CUDA device the current one. With fewer devices than ranks, they share."""
    try:
        cuda = _cupy().cuda
        cuda.Device(local_rank % cuda.runtime.getDeviceCount()).use()
    except (ImportError, RuntimeError) as error:
        raise GraphcError(f"the cupy backend needs graphc's `gpu` extra and an NVIDIA GPU: {error}") from None


def zeros(length: int, dtype: DType) -> Any:
    return _cupy().zeros(length, dtype)


def to_host(array: Any) -> Array:
    return array if type(array) is np.ndarray else _cupy().asnumpy(array)


def wait() -> None:
    """Synchronize the device. MPI knows nothing of streams, so a buffer must be complete before it is sent."""
    _cupy().cuda.Device().synchronize()
