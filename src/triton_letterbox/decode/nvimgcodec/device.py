"""A worker's use of its GPU, through the driver alone: CuPy would add a second to its start."""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from triton_letterbox.core.errors import SetupError
from triton_letterbox.gpu import cuda, driver

_NON_BLOCKING = _LAZY_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class Device:
    """A GPU, which is made current, and one stream on it. A failed call raises CudaError."""

    def __init__(self, uuid: str) -> None:
        found = [index for index in range(cuda.gpu_count()) if cuda.uuid_of(index) == uuid]
        if not found:
            raise SetupError("a new process does not see the GPU")
        self.index = found[0]
        self.context = driver.Context(self.index)
        self.context.__enter__()
        # These calls let go of the GIL, since the library's threads need it to allocate.
        self.driver: Any = ctypes.CDLL(driver.DRIVER)
        self._stream = c_void_p()
        self._call("cuStreamCreate", byref(self._stream), _NON_BLOCKING)
        self.stream = self._stream.value or 0

    def _call(self, name: str, *arguments: object) -> None:
        if status := self.driver[name](*arguments):
            raise driver.CudaError(status)

    def map(self, handle: bytes) -> int:
        """Map GPU memory that another process has exported, and return its address here."""
        address, exported = c_void_p(), _IpcHandle.from_buffer_copy(handle)
        self._call("cuIpcOpenMemHandle_v2", byref(address), exported, _LAZY_PEER_ACCESS)
        return address.value or 0

    def unmap(self, address: int) -> None:
        self._call("cuIpcCloseMemHandle", c_void_p(address))

    def clear(self, address: int, size: int) -> None:
        self._call("cuMemsetD8Async", c_void_p(address), 0, c_size_t(size), self._stream)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)
