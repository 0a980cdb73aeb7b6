"""nvImageCodec's own allocations, which go through us so that they stay within a limit.

The buffers of the JPEG engines do not.
"""

import threading
from ctypes import c_size_t, c_void_p
from typing import Any

from triton_letterbox.decode.nvimgcodec import abi
from triton_letterbox.decode.nvimgcodec.device import Device
from triton_letterbox.runtime.gpu_budget import PAGE_BYTES

_REFUSED = 2  # cudaErrorMemoryAllocation


class Allocator:
    """Allocates for the library, which calls it from several threads.

    Attributes:
        limit: the most GPU memory that the library may hold, in bytes.
        refused: whether an allocation has failed since this was last cleared.
        structs: the device and pinned allocators to hand to the library.
    """

    def __init__(self, device: Device) -> None:
        self._driver, self._context = device.driver, device.context
        self._lock = threading.Lock()
        self._sizes: dict[int, int] = {}
        self.limit, self.refused = 0, False
        self.structs = (
            abi.DeviceAllocator(
                device_malloc=abi.Malloc(self._malloc), device_free=abi.Free(self._free)
            ),
            # nvJPEG ignores the one without the other.
            abi.PinnedAllocator(
                pinned_malloc=abi.Malloc(self._malloc_pinned),
                pinned_free=abi.Free(self._free_pinned),
            ),
        )

    @property
    def used(self) -> int:
        return sum(self._sizes.values())

    def _malloc(self, _: object, address: Any, size: int, stream: int | None) -> int:
        # The driver packs small allocations into its pages, and gives larger ones whole pages.
        taken = -(-size // PAGE_BYTES) * PAGE_BYTES if size > PAGE_BYTES // 2 else 2 * size
        with self._lock, self._context:
            fits = self.used + taken <= self.limit
            if not fits or self._driver.cuMemAlloc_v2(address, c_size_t(size or 1)):
                self.refused = True
                return _REFUSED
            self._sizes[address[0]] = taken
        return 0

    def _free(self, _: object, address: int | None, size: int, stream: int | None) -> int:
        if not address:
            return 0
        with self._lock, self._context:
            self._sizes.pop(address, None)
            self._driver.cuStreamSynchronize(c_void_p(stream))
            return int(self._driver.cuMemFree_v2(c_void_p(address)))

    def _malloc_pinned(self, _: object, address: Any, size: int, stream: int | None) -> int:
        with self._context:
            return int(self._driver.cuMemAllocHost_v2(address, c_size_t(size or 1)))

    def _free_pinned(self, _: object, address: int | None, size: int, stream: int | None) -> int:
        if not address:
            return 0
        with self._context:
            self._driver.cuStreamSynchronize(c_void_p(stream))
            return int(self._driver.cuMemFreeHost(c_void_p(address)))
