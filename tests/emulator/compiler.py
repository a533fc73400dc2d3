"""Kernel text as a shared library for the host."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from graphc_kernels.cuda.module import PREAMBLE

HERE = Path(__file__).parent
_COMMAND = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-exceptions", "-U_FORTIFY_SOURCE"]


def _library(text, *options, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "library.so")
        command = [*_COMMAND, "-x", "c++", "-", "-o", path, *options]
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[:4000]
        return ctypes.CDLL(str(path), mode)


@functools.cache
def runtime():
    options = ["-O2", "-fcf-protection=none", "-Wl,--no-as-needed", "-lm"]
    library = _library((HERE / "runtime.cpp").read_text(), *options, mode=ctypes.RTLD_GLOBAL)
    library.launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 5
    return library


@functools.cache
def module(text):
    """Its undefined symbols are found in the runtime, so nothing is linked in."""
    runtime()
    return _library(PREAMBLE + (HERE / "hardware.h").read_text() + text, "-O0", "-ffp-contract=off", "-nostdlib")
