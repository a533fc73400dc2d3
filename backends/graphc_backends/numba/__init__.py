"""The CPU backend: generated vector kernels, run by a scheduler that Numba compiles."""

from graphc_backends.numba.executor import Executor

__all__ = ["Executor"]
