"""The memory in which sub-batches are decoded, which is kept from one to the next."""

import ctypes
from collections.abc import Iterable
from typing import Any

from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.runtime.gpu_budget import GpuMemoryError

TABLE_BYTES = 16384  # at the start of a workspace, for the renderer's table of views
ALIGNMENT = 256  # of each array in a workspace, in bytes
_NO_BYTES = memoryview(b"")


def aligned(size: int) -> int:
    """Round a size in bytes up to the alignment of a workspace's arrays."""
    return (size + ALIGNMENT - 1) & -ALIGNMENT


class DeviceBuffer:
    """GPU memory that grows on demand. It is outside CuPy's pool, so that it really frees."""

    _KIND, _PLACE = "Memory", "on the GPU"

    def __init__(self, gpu: Gpu) -> None:
        self._cuda = gpu.cupy.cuda
        self._memory: Any = None
        self.size = self.address = 0

    def reserve(self, size: int) -> int:
        """Return the address of at least `size` bytes, of any content. Raises GpuMemoryError."""
        if size > self.size:
            self.release()
            try:
                self._memory = getattr(self._cuda, self._KIND)(size)
            except self._cuda.runtime.CUDARuntimeError as error:
                message = f"cannot allocate {size:,} bytes {self._PLACE}: {error}"
                raise GpuMemoryError(message) from error
            self.address, self.size = self._memory.ptr, self._memory.size
        return self.address

    def release(self) -> None:
        self.size = self.address = 0
        self._memory = None


class PinnedBuffer(DeviceBuffer):
    """Pinned host memory, which the GPU can copy from by itself, that grows in the same way.

    Attributes:
        view: all its bytes. It must not be used once the buffer has grown or been released.
    """

    _KIND, _PLACE = "PinnedMemory", "of pinned memory"
    view = _NO_BYTES

    def reserve(self, size: int) -> int:
        if size > self.size:
            super().reserve(size)
            self.view = memoryview((ctypes.c_char * self.size).from_address(self.address)).cast("B")
        return self.address

    def release(self) -> None:
        self.view = _NO_BYTES
        super().release()


class Workspace:
    """The stream and the memory for one sub-batch at a time. It is a holder in a `GpuBudget`.

    Attributes:
        stream: the queue for all work on this memory, the rendering included.
        buffer: the GPU memory. Its first TABLE_BYTES belong to the renderer.
        staging: pinned host memory, for files on their way up and statuses on their way down.
        claim: the bytes of GPU memory that it may use.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.stream = Stream(gpu.cupy)
        self.buffer, self.staging = DeviceBuffer(gpu), PinnedBuffer(gpu)
        self.claim = 0

    def allocate(self, sizes: Iterable[int]) -> list[int]:
        """Divide the buffer into arrays of these sizes in bytes, and return their GPU addresses.

        The arrays replace those of the last call. Raises GpuMemoryError.
        """
        address = self.buffer.reserve(self.claim) + TABLE_BYTES
        addresses = []
        for size in sizes:
            addresses.append(address)
            address += (size + ALIGNMENT - 1) & -ALIGNMENT
        assert address <= self.buffer.address + self.claim
        return addresses

    def release(self) -> None:
        self.buffer.release()
        self.staging.release()
