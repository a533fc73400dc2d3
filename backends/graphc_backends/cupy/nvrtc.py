"""Compiling a module with NVRTC, which needs no GPU."""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from graphc.errors import GraphcError
from graphc_backends import cache
from graphc_kernels.cuda.module import PREAMBLE, header

_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--fmad=false",  # a value that two kernels compute must have the same bits in both
    "--diag-suppress=177,550",  # unused variables
)


class Compiled(NamedTuple):
    image: bytes
    log: str


def _result(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else values


def version() -> str:
    return ".".join(map(str, _result(nvrtc.nvrtcVersion())))


def cached_image(text: str, architecture: int) -> bytes:
    key = cache.key_of("nvrtc", version(), architecture, _OPTIONS, PREAMBLE, header("hardware"), text)
    return cache.cached(key, lambda: compile_module(text, architecture).image)


def compile_module(text: str, architecture: int, *options: str) -> Compiled:
    """Machine code; or PTX, which the driver finishes, for a card that is newer than NVRTC."""
    known = max((each for each in _result(nvrtc.nvrtcGetSupportedArchs()) if each <= architecture), default=None)
    if known is None:
        raise GraphcError(
            f"CUDA {version()} cannot compile for this GPU, of compute capability {architecture / 10}: "
            "install CuPy for an earlier CUDA"
        )
    form, kind = ("CUBIN", "sm") if known == architecture else ("PTX", "compute")
    flags = [flag.encode() for flag in (f"--gpu-architecture={kind}_{known}", *_OPTIONS, *options)]
    source = PREAMBLE + header("hardware") + text
    program = _result(nvrtc.nvrtcCreateProgram(source.encode(), b"graphc.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _read(program, "ProgramLog").rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC refused a generated kernel, which is a fault in graphc:\n{log}")
        return Compiled(_read(program, form), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, what: str) -> bytes:
    content = bytearray(_result(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
    _result(getattr(nvrtc, f"nvrtcGet{what}")(program, content))
    return bytes(content)
