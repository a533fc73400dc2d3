"""How fast one core can possibly multiply: a loop of nothing but independent fused multiply-adds."""

import ctypes
import time

import numpy as np

from graphc.graph.dtypes import FLOAT32
from graphc_backends.numba.native import Library
from graphc_kernels.cpu import ir
from graphc_kernels.cpu.target import host
from graphc_kernels.cpu.tiles import Tiling

_CHAINS = 12  # more than latency times pipes on current processors, and few enough for 16 registers
_STEPS = 2_000_000


def _module(tiling: Tiling) -> str:
    f = ir.Function([ir.POINTER])
    (place,) = f.parameters
    factor = f.load(tiling.vector, place)
    sums = [ir.Cell(f.load(tiling.vector, place + 64 * i)) for i in range(_CHAINS)]
    with f.loop(0, _STEPS):
        for cell in sums:
            cell.set(f.intrinsic("fmuladd", factor, factor, cell.get()))
    for i, cell in enumerate(sums):
        f.store(cell.get(), place + 64 * i)
    return ir.module([f.definition("$.spin")], [f])


def gflops_per_core() -> float:
    """Float32 GFLOP/s: the best of several short runs."""
    tiling = Tiling(host(), FLOAT32)
    library = Library.of(_module(tiling))
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("spin"))
    seconds = []
    for _ in range(10):
        values = np.full(16 * _CHAINS, 1e-3, np.float32)
        start = time.perf_counter()
        spin(values.ctypes.data)
        seconds.append(time.perf_counter() - start)
    return 2 * _STEPS * _CHAINS * tiling.lanes / min(seconds) / 1e9
