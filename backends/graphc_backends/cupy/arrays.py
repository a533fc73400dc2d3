"""Inputs that are on the GPU already, and stay there."""

from typing import Any

import numpy as np

from graphc.errors import DTypeError
from graphc.graph import dtypes
from graphc.graph.dtypes import DType
from graphc_backends.cupy import discovery

_GPU_MEMORY = (2, 13)  # DLPack's numbers for CUDA memory, plain and managed


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _GPU_MEMORY


def convert(value: Any, dtype: DType, what: str) -> Any:
    """As `dtypes.convert`. Of an array on the GPU, at most the extremes come to the host, to be judged there."""
    if not is_on_gpu(value):
        return dtypes.convert(value, dtype, what)
    try:
        array = discovery.device().adopt(value)
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(f"{what} cannot be read through DLPack: {error}") from None
    if array.dtype == dtype:
        return array
    judged = np.zeros(min(array.size, 1), array.dtype)
    if array.size and array.dtype.kind in "iuf" and not np.can_cast(array.dtype, dtype):
        finite = array[abs(array) < np.inf] if array.dtype.kind == "f" else array
        judged = np.array([finite.min().item(), finite.max().item()], array.dtype) if finite.size else judged
    dtypes.convert(judged, dtype, what)
    return array.astype(dtype)
