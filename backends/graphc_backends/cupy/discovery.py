"""Finding the GPU, or saying what is missing."""

from graphc.errors import GraphcError
from graphc_backends.cupy.device import Device

_INSTALL = 'install graphc with its `gpu` extra (pip install ".[gpu]" in its checkout)'
_OR_CPU = 'or run on the CPU with the backend "numba"'


def device() -> Device:
    """CuPy's current device."""
    try:
        from cupy.cuda.runtime import CUDARuntimeError

        from graphc_backends.cupy.cuda_device import current_device
    except ImportError as error:
        reason = str(error).strip().strip("=").strip().partition("\n")[0]
        raise GraphcError(f"the cupy backend needs CuPy and cuda-bindings ({reason}): {_INSTALL}, {_OR_CPU}") from error
    try:
        return current_device()
    except CUDARuntimeError as error:
        raise GraphcError(
            f"the cupy backend found no GPU that it can use ({error}): it needs an NVIDIA card, and a driver as new "
            f"as CuPy's CUDA. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, {_OR_CPU}"
        ) from error
    except RuntimeError as error:  # from looking for NVRTC or cuBLAS
        reason = str(error).partition("\n")[0]
        raise GraphcError(f"the cupy backend cannot load a CUDA library ({reason}): {_INSTALL}, {_OR_CPU}") from error
