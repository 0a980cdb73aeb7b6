"""Queueing work on a GPU without releasing the GIL.

CuPy releases the GIL for every launch and copy. Those take a few microseconds, and beside another
busy thread it costs many times as much to get the GIL back. So they go straight to the driver.
"""

import ctypes
import functools
from ctypes import c_size_t, c_void_p
from typing import Any

from numpy.typing import NDArray

from triton_letterbox.core.errors import SetupError

DRIVER = "libcuda.so.1"
_NOT_READY = 600  # CUDA_ERROR_NOT_READY
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class CudaError(RuntimeError):
    """A call into the CUDA driver has failed."""

    def __init__(self, status: int) -> None:
        name = ctypes.c_char_p()
        load_driver().cuGetErrorName(status, ctypes.byref(name))
        super().__init__(f"CUDA error {status}: {(name.value or b'unknown').decode()}")


@functools.cache
def load_driver() -> Any:
    """Return the driver's library, whose functions keep the GIL."""
    return ctypes.PyDLL(DRIVER)


def is_idle(cupy_stream: Any) -> bool:
    """Return whether a stream of CuPy's has finished all its work, without waiting."""
    status = load_driver().cuStreamQuery(c_void_p(cupy_stream.ptr))
    if status not in (0, _NOT_READY):
        raise CudaError(status)
    return not status


class Context:
    """A GPU's primary context, which is current in a thread inside a `with` block.

    CuPy's `Device` would leave a new thread without a context, and make one on GPU 0 to go back to.
    """

    def __init__(self, index: int) -> None:
        self._driver, self._handle, device = load_driver(), c_void_p(), ctypes.c_int()
        self._popped = ctypes.byref(c_void_p())  # the driver writes here, and nobody reads it
        if status := self._driver.cuDeviceGet(
            ctypes.byref(device), index
        ) or self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(self._handle), device):
            raise SetupError(f"cannot use GPU {index}: {CudaError(status)}")

    def __enter__(self) -> None:
        if status := self._driver.cuCtxPushCurrent_v2(self._handle):
            raise CudaError(status)
        # Otherwise this thread's calls would fail while another records a network's CUDA graph.
        self._driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))

    def __exit__(self, *exception: object) -> None:
        self._driver.cuCtxPopCurrent_v2(self._popped)


class Kernel:
    """A compiled kernel whose one parameter is a struct, and the shape of its thread blocks."""

    def __init__(self, compiled: Any, threads_x: int, threads_y: int = 1) -> None:
        self._compiled = compiled  # keeps the module loaded
        self.name: str = compiled.name
        self.handle = c_void_p(compiled.kernel.ptr)
        self.threads = threads_x, threads_y, 1


class Stream:
    """A CUDA stream that does not wait for the default one. Use it with its GPU selected."""

    def __init__(self, cupy: Any, borrowed: Any = None) -> None:
        """Make a new stream, or else queue work on `borrowed`, a stream of CuPy's."""
        self.cupy_stream = cupy.cuda.Stream(non_blocking=True) if borrowed is None else borrowed
        self._handle = c_void_p(self.cupy_stream.ptr)
        self._driver, self._runtime = load_driver(), cupy.cuda.runtime

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], parameter: bytes) -> None:
        """Queue a kernel on a grid of thread blocks, with the bytes of its struct."""
        parameters = ctypes.byref(ctypes.c_char_p(parameter))
        if status := self._driver.cuLaunchKernel(
            kernel.handle, *grid, *kernel.threads, 0, self._handle, parameters, None
        ):
            raise CudaError(status)

    def copy(self, target: int, source: int | bytes, size: int) -> None:
        """Queue a copy between addresses in GPU or pinned memory.

        The source may also be a few `bytes`, which are read before this returns.
        """
        start = source if isinstance(source, bytes) else c_void_p(source)
        if status := self._driver.cuMemcpyAsync(
            c_void_p(target), start, c_size_t(size), self._handle
        ):
            raise CudaError(status)

    def upload(self, target: int, array: NDArray[Any]) -> None:
        """Queue a copy of a contiguous array in pageable memory, which is read before this returns.

        That may take long, so other threads run meanwhile.
        """
        kind, stream = self._runtime.memcpyHostToDevice, self.cupy_stream.ptr
        self._runtime.memcpyAsync(target, array.ctypes.data, array.nbytes, kind, stream)

    def download(self, array: NDArray[Any], source: int) -> None:
        """Fill a contiguous array from a GPU address, after the work that is queued."""
        kind, stream = self._runtime.memcpyDeviceToHost, self.cupy_stream.ptr
        self._runtime.memcpyAsync(array.ctypes.data, source, array.nbytes, kind, stream)
        self.wait()

    def wait(self) -> None:
        """Wait until all its work has finished. Other threads run meanwhile."""
        self.cupy_stream.synchronize()
