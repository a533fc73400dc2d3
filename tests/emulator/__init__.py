"""A GPU made of host code, for the real executor and the real kernel text.

It shows wrong indices, missing barriers, reads of memory that was never written, and arguments that cuBLAS would
refuse. It cannot show memory ordering, the PTX in hardware.cuh, real graph capture, CuPy's part, or speed.
"""

from emulator.device import H100, SMALL, DeviceArray, Emulator

__all__ = ["H100", "SMALL", "DeviceArray", "Emulator"]
