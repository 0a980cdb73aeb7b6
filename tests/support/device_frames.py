"""Frames in the memory of the emulated GPU, or of the real one."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np

from tests.support import emulation
from triton_letterbox.gpu import cuda


class _Device(contextlib.nullcontext):
    def __init__(self, index):
        super().__init__()
        self.id = index


class _DeviceArray:
    """Like CuPy's array, it shows NumPy nothing of its memory."""

    def __init__(self, array, device=0):
        self._array, self.device = array, _Device(device)
        self.shape, self.strides, self.dtype = array.shape, array.strides, array.dtype
        self.ndim, self.data = array.ndim, SimpleNamespace(ptr=array.ctypes.data)

    def __dlpack__(self, stream):
        return self

    def __dlpack_device__(self):
        return 2, self.device.id

    def __getitem__(self, key):
        return _DeviceArray(self._array[key], self.device.id)

    def transpose(self, *axes):
        return _DeviceArray(self._array.transpose(*axes), self.device.id)

    def set(self, pixels):
        self._array[:] = pixels


class _CallersStream:
    """Its queued work is done only when something waits for it, so a missing wait shows."""

    ptr = 0

    def __init__(self):
        self.queued = []

    def record(self, event):
        event.synchronize = self.synchronize
        return event

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


@contextlib.contextmanager
def gpu(kind):
    """As `emulation.gpu`, but `import cupy` works too. Yields `upload(pixels) -> array`."""
    with emulation.gpu(kind):
        cupy = cuda.load_cupy()
        if kind == "real":
            yield cupy.asarray
            return
        ours, callers, runtime = cupy.cuda.Stream(True), _CallersStream(), cupy.cuda.runtime
        copy = runtime.memcpyAsync

        def copy_in_order(to, source, size, direction, stream=None):
            runtime.deviceSynchronize()  # which raises once the GPU is lost
            if direction == runtime.memcpyDeviceToDevice:
                callers.synchronize()
            copy(to, source, size)

        ours.wait_event = lambda event: event.synchronize()
        runtime.memcpy = runtime.memcpyAsync = copy_in_order
        runtime.memcpyDeviceToHost, runtime.memcpyDeviceToDevice = 2, 3
        cupy.ndarray, cupy.from_dlpack = _DeviceArray, lambda other: other.__dlpack__(stream=1)
        cupy.cuda.Event = lambda disable_timing: SimpleNamespace()
        cupy.cuda.get_current_stream = lambda: callers
        sys.modules["cupy"], before = cupy, sys.modules.get("cupy")
        try:
            yield lambda pixels, device=0: _DeviceArray(pixels.copy(), device)
        finally:
            sys.modules["cupy"] = before
            if before is None:
                del sys.modules["cupy"]


class Foreign:
    """Another library's array, which has nothing but DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@contextlib.contextmanager
def still_being_written(upload, pixels):
    """Yield an array that has these pixels only after slow work on the current stream."""
    cupy, array = cuda.load_cupy(), upload(np.zeros_like(pixels))
    if isinstance(array, _DeviceArray):
        cupy.cuda.get_current_stream().queued.append(lambda: array.set(pixels))
        yield array
        return
    source = """extern "C" __global__ void spin() {
        for (long long start = clock64(); clock64() - start < 500000000;) {}
    }"""
    finished, runtime = upload(pixels), cupy.cuda.runtime
    runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.RawKernel(source, "spin")((1,), (1,), ())
        kind = runtime.memcpyDeviceToDevice
        runtime.memcpyAsync(array.data.ptr, finished.data.ptr, pixels.size, kind, stream.ptr)
        yield array
        stream.synchronize()
