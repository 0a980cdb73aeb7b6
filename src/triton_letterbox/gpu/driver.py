"""Queueing work on a GPU without letting go of the GIL.

CuPy lets go of it for every launch and copy. Those take a few microseconds, and beside another
busy thread each hand-over then costs many times as much. So they go straight to the driver.
"""

import ctypes
import functools
from ctypes import c_size_t, c_void_p
from typing import Any

from triton_letterbox.core.errors import SetupError

DRIVER = "libcuda.so.1"
_NOT_READY = 600


@functools.cache
def load_driver() -> Any:
    return ctypes.PyDLL(DRIVER)


def failure(status: int) -> RuntimeError:
    name = ctypes.c_char_p()
    load_driver().cuGetErrorName(status, ctypes.byref(name))
    return RuntimeError(f"CUDA error {status}: {(name.value or b'unknown').decode()}")


def is_idle(stream: Any) -> bool:
    """Whether a stream of CuPy's has finished all its work."""
    status = load_driver().cuStreamQuery(c_void_p(stream.ptr))
    if status not in (0, _NOT_READY):
        raise failure(status)
    return not status


class Context:
    """A GPU's primary context, which is current in a thread inside `with`.

    CuPy's `Device` would leave a new thread without one, and make one on GPU 0 to go back to.
    """

    def __init__(self, index: int) -> None:
        self._driver, self._handle, device = load_driver(), c_void_p(), ctypes.c_int()
        if status := self._driver.cuDeviceGet(
            ctypes.byref(device), index
        ) or self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(self._handle), device):
            raise SetupError(f"cannot use GPU {index}: {failure(status)}")

    def __enter__(self) -> None:
        if status := self._driver.cuCtxPushCurrent_v2(self._handle):
            raise failure(status)

    def __exit__(self, *exception: object) -> None:
        self._driver.cuCtxPopCurrent_v2(ctypes.byref(c_void_p()))


class Kernel:
    """A kernel whose one parameter is a struct, and the shape of its blocks of threads."""

    def __init__(self, compiled: Any, threads_x: int, threads_y: int = 1) -> None:
        self._compiled = compiled  # keeps the module loaded
        self.name: str = compiled.name
        self.handle = c_void_p(compiled.kernel.ptr)
        self.threads = threads_x, threads_y, 1


class Stream:
    """A queue of its own. Use it with its GPU selected."""

    def __init__(self, cupy: Any) -> None:
        self.cupy_stream = cupy.cuda.Stream(non_blocking=True)
        self._handle = c_void_p(self.cupy_stream.ptr)
        self._driver = load_driver()

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], parameter: bytes) -> None:
        parameters = ctypes.byref(ctypes.c_char_p(parameter))
        if status := self._driver.cuLaunchKernel(
            kernel.handle, *grid, *kernel.threads, 0, self._handle, parameters, None
        ):
            raise failure(status)

    def copy(self, target: int, source: int | bytes, size: int) -> None:
        """Between GPU and pinned memory, or from a few `bytes`, which are read at once."""
        start = source if isinstance(source, bytes) else c_void_p(source)
        if status := self._driver.cuMemcpyAsync(
            c_void_p(target), start, c_size_t(size), self._handle
        ):
            raise failure(status)

    def wait(self) -> None:
        """Until all is done. Other threads run meanwhile."""
        self.cupy_stream.synchronize()
