"""Frames: images that arrive already decoded, as RGB bytes [height, width, 3] with any strides."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError


@dataclass(frozen=True, slots=True)
class DeviceFrame:
    """A frame in GPU memory.

    Nothing here runs one of CuPy's own kernels, since those need CUDA's headers to compile.

    Attributes:
        owner: a CuPy array that keeps the memory alive.
        address: that of the top-left pixel's red byte.
        shape, strides: as in NumPy.
        device: the index of its GPU.
        ready: None, or a CUDA event that must pass before the pixels are read.
    """

    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int
    ready: Any = None

    def to_host(self) -> NDArray[np.uint8]:
        """Wait for the pixels, and return a copy with the same strides. Raises ImageError."""
        import cupy

        runtime, (offset, length) = cupy.cuda.runtime, span_of(self)
        span = np.empty(length, np.uint8)
        try:
            if self.ready is not None:
                self.ready.synchronize()
            kind = runtime.memcpyDeviceToHost
            runtime.memcpy(span.ctypes.data, self.address - offset, length, kind)
        except runtime.CUDARuntimeError as error:
            raise unreadable(error) from None
        return np.ndarray(self.shape, np.uint8, span, offset, self.strides)


DecodedFrame = NDArray[np.uint8] | DeviceFrame


def unreadable(error: Exception, what: str = "frame") -> ImageError:
    """Return the error of a frame, or of a held picture, whose GPU has failed."""
    return ImageError("decoder_crashed", f"the {what} cannot be read from its GPU: {error}")


def device_frame(array: Any, may_change: bool) -> DecodedFrame:
    """Describe a CuPy array as it will be after the work that is on this thread's current stream.

    With `may_change`, the result is a copy, and the array is free to be filled again.
    """
    import cupy

    frame = DeviceFrame(array, array.data.ptr, array.shape, array.strides, array.device.id)
    with array.device:
        stream, runtime = cupy.cuda.get_current_stream(), cupy.cuda.runtime
        frame = replace(frame, ready=stream.record(cupy.cuda.Event(disable_timing=True)))
        if not may_change:
            return frame
        offset, length = span_of(frame)
        try:
            copy = cupy.empty(length, np.uint8)
        except MemoryError:
            return frame.to_host()
        kind = runtime.memcpyDeviceToDevice
        runtime.memcpyAsync(copy.data.ptr, frame.address - offset, length, kind, stream.ptr)
        stream.synchronize()  # the producer may write the next frame on another stream
    return replace(frame, owner=copy, address=copy.data.ptr + offset, ready=None)


def span_of(frame: DecodedFrame) -> tuple[int, int]:
    """Return the offset of a frame's top-left pixel in its span, and the span's length in bytes.

    The span is the memory from its lowest byte to its highest, with any gaps. Copying that is many
    times as fast as gathering the pixels of a view such as `frame[..., ::-1]`.
    """
    offset, length = 0, 1
    for size, stride in zip(frame.shape, frame.strides, strict=True):
        reach = (size - 1) * stride
        offset, length = offset - min(reach, 0), length + abs(reach)
    return offset, length


def span_bytes(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the span of a frame in host memory, as a flat view."""
    if frame.flags.c_contiguous:
        return frame.reshape(-1)
    lowest = frame[tuple(slice(-1, None) if step < 0 else slice(1) for step in frame.strides)]
    return as_strided(lowest, (span_of(frame)[1],), (1,), writeable=False)


def is_sparse(frame: NDArray[np.uint8]) -> bool:
    """Return whether most of a frame's span is gaps, as that of a narrow crop is."""
    return span_of(frame)[1] > 2 * frame.size


def pack_into(target: NDArray[np.uint8], frame: NDArray[np.uint8]) -> None:
    """Copy a frame into a C-contiguous array of its shape."""
    if frame.strides[1:] == (3, 1):
        target[:] = frame
    else:
        for channel in range(3):  # three times as fast as NumPy's own loop over each pixel
            target[..., channel] = frame[..., channel]


def packed(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a frame as a C-contiguous array, which is the frame itself if it is one."""
    if frame.flags.c_contiguous:
        return frame
    target = np.empty(frame.shape, np.uint8)
    pack_into(target, frame)
    return target


def copied(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a copy of a frame in host memory, with whichever strides are quickest to copy."""
    if is_sparse(frame):
        return packed(frame)
    span = span_bytes(frame).copy()
    return np.ndarray(frame.shape, np.uint8, span, span_of(frame)[0], frame.strides)
