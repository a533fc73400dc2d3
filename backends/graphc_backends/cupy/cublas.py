"""cuBLAS through ctypes, because CuPy's wrappers refuse to run while a stream is being captured."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from graphc.errors import GraphcError
from graphc.graph.dtypes import FLOAT32
from graphc_backends.cupy.device import Gemm, Memory

WORKSPACE_BYTES = 32 << 20
_REAL_32, _REAL_64 = 0, 1  # cudaDataType
_COMPUTE_64 = 70  # cublasComputeType_t
_COMPUTE_32 = {"float32": 68, "tf32": 77, "bfloat16": 75}
_DEFAULT_ALGORITHM = -1
_ALLOCATION_FAILED = 3
_SCALES = {_REAL_32: (c_float(1), c_float(0)), _REAL_64: (c_double(1), c_double(0))}


def _gemm_signature(*stride: Any) -> list[Any]:
    matrix = [c_void_p, c_int, c_int, *stride]
    return [c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix, *[c_int] * (2 + len(stride))]


_SIGNATURES = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": _gemm_signature(),
    "cublasGemmStridedBatchedEx": _gemm_signature(c_longlong),
}


class Cublas:
    """A handle with a workspace of its own, so that a captured product allocates nothing."""

    def __init__(self, stream: int, workspace: Memory) -> None:
        self.library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self.library.cublasGetStatusString.restype = c_char_p
        for name, signature in _SIGNATURES.items():
            getattr(self.library, name).argtypes = signature
        self.handle, self.workspace = c_void_p(), workspace
        self._call("cublasCreate_v2", ctypes.byref(self.handle))
        self._call("cublasSetStream_v2", self.handle, stream)  # this resets the workspace, so it comes first
        self._call("cublasSetWorkspace_v2", self.handle, workspace.address, workspace.size)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.library, name)(*arguments):
            advice = ": free some GPU memory" if status == _ALLOCATION_FAILED else ""
            raise GraphcError(f"{name} failed: {self.library.cublasGetStatusString(status).decode()}{advice}")

    def gemm(self, gemm: Gemm) -> None:
        type, compute = (_REAL_32, _COMPUTE_32[gemm.precision]) if gemm.dtype == FLOAT32 else (_REAL_64, _COMPUTE_64)
        one, zero = map(ctypes.byref, _SCALES[type])
        batched = gemm.batch > 1
        a, b, c = ([x.address, type, x.leading, *[x.batch_stride] * batched] for x in (gemm.a, gemm.b, gemm.c))
        self._call(
            "cublasGemmStridedBatchedEx" if batched else "cublasGemmEx",
            *(self.handle, gemm.a.transposed, gemm.b.transposed, gemm.m, gemm.n, gemm.k, one, *a, *b, zero, *c),
            *(*[gemm.batch] * batched, compute, _DEFAULT_ALGORITHM),
        )
