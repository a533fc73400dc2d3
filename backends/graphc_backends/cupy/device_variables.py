"""The copy of each variable on a device. All compiled functions share it."""

import weakref

from graphc.graph.dtypes import Array
from graphc.graph.variable import Variable
from graphc_backends.cupy.device import Device


class DeviceVariable:
    """It never moves, so captured graphs may keep its address."""

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.memory = device, device.allocate(size)
        self.version = -1  # of the variable, when this was last the same

    def fetch(self, array: Array) -> None:
        self.device.download(array, self.memory.address)

    def refresh(self, variable: Variable) -> None:
        self.device.upload(self.memory.address, variable.current())
        self.version = variable.version

    def take_over(self, variable: Variable) -> None:
        """Make this the true copy. It is up to date, so an interruption after any line here loses nothing."""
        variable.fetch = self.fetch
        variable.version += 1
        self.version = variable.version


_copies: dict[tuple[int, int], DeviceVariable] = {}  # by identity, since tensors overload ==


def device_variable(device: Device, variable: Variable) -> DeviceVariable:
    key = id(device), id(variable)
    if key not in _copies:
        _copies[key] = DeviceVariable(device, variable.host.nbytes)
        weakref.finalize(variable, _copies.pop, key).atexit = False
    return _copies[key]
