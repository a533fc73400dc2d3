"""The GPU backend: generated CUDA kernels and cuBLAS products, replayed as one CUDA graph."""

from graphc_backends.cupy.executor import Executor

__all__ = ["Executor"]
