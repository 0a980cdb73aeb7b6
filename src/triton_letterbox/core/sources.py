"""Checking one item of a call, and telling an encoded file from a decoded frame."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import frames
from triton_letterbox.core.errors import ImageError

# Values of DLPack's DLDeviceType: ordinary and pinned host memory, then GPU and managed memory.
_ON_THE_HOST, _ON_A_GPU = (1, 3), (2, 13)


class SupportsDlpack(Protocol):
    """An array of any library that shares its memory through DLPack, such as PyTorch or CuPy."""

    def __dlpack_device__(self) -> Any: ...


# What a caller may give as an image.
ImageInput = bytes | bytearray | memoryview | NDArray[np.uint8] | SupportsDlpack
# The same once it is checked: a file's contiguous bytes, a frame, or why a frame has no pixels.
Source = memoryview | frames.DecodedFrame | ImageError


def source_of(image: ImageInput | Source, index: int, may_change: bool) -> Source:
    """Check image `index` of a call. Raises TypeError unless it is a file's bytes or a frame.

    With `may_change`, a mutable buffer is copied. A generator, for example, may fill the same
    buffer again for its next image. Call it in the caller's thread, whose current CUDA stream
    decides when a frame on a GPU is ready.
    """
    if isinstance(image, frames.DeviceFrame | ImageError):
        return image
    array: Any = image
    if hasattr(array, "__dlpack_device__") and not isinstance(array, np.ndarray):
        kind = array.__dlpack_device__()[0]
        if kind in _ON_A_GPU:
            return _from_a_gpu(array, index, may_change)
        if kind not in _ON_THE_HOST:
            raise TypeError(f"image {index} is neither in host memory nor on an NVIDIA GPU")
        array = _imported(np, array, index)
    if not isinstance(array, np.ndarray):
        try:
            array = memoryview(array)
        except TypeError:
            raise _wrong(index, type(image).__name__) from None
        if array.ndim == 1 and array.format == "B":
            return file_bytes(array, may_change)
    array = np.asarray(array)
    if array.ndim == 1 and array.dtype == np.uint8:
        return file_bytes(array.data, may_change)
    return _check_frame(array, index) or (frames.copied(array) if may_change else array)


def file_bytes(view: memoryview, may_change: bool) -> memoryview:
    """Return a file's bytes in one piece. With `may_change`, a mutable buffer is copied."""
    is_safe = isinstance(view.obj, bytes) or not may_change
    return view if view.c_contiguous and is_safe else memoryview(view.tobytes())


def _from_a_gpu(array: Any, index: int, may_change: bool) -> Source:
    try:
        import cupy
    except ImportError:
        raise TypeError(
            f"image {index} is on a GPU, which needs CuPy: install triton-letterbox with the extra "
            "cu12 or cu13, or copy the frame to the host"
        ) from None
    try:
        if not isinstance(array, cupy.ndarray):
            array = _imported(cupy, array, index)  # CuPy's stream now waits for the producer's
        return _check_frame(array, index) or frames.device_frame(array, may_change)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return frames.unreadable(error)
    except ImageError as error:
        return error


def _imported(library: Any, array: Any, index: int) -> Any:
    """Return NumPy's or CuPy's view of another library's array."""
    try:
        return library.from_dlpack(array)
    except (BufferError, RuntimeError) as error:
        if "uint8" in (dtype := str(getattr(array, "dtype", "uint8"))):
            raise
        raise _wrong(index, f"an array of {dtype}") from error


def _check_frame(array: Any, index: int) -> ImageError | None:
    """Raise TypeError unless an array has a frame's form. Return an error if it has no pixels."""
    shape = array.shape
    if len(shape) == 3 and shape[2] == 3 and array.dtype == np.uint8:
        if 0 in shape:
            return ImageError("empty", f"the frame has no pixels: it is {shape[1]} x {shape[0]}")
        return None
    advice = ""
    if len(shape) == 4:
        advice = ": give a batch of frames in place of the list, and not inside it"
    elif len(shape) == 3 and shape[2] == 4:
        advice = ": drop the alpha channel with frame[..., :3]"
    elif len(shape) == 3 and shape[0] == 3 and shape[2] != 3:
        advice = ": move the channels last, with transpose(1, 2, 0) or PyTorch's permute(1, 2, 0)"
    elif len(shape) == 2 or shape[2:] == (1,):
        advice = ": repeat a grey picture in three channels"
    elif len(shape) == 3 and array.dtype != np.uint8:
        advice = ": give the values 0 to 255, before any normalisation"
    raise _wrong(index, f"{array.dtype} {list(shape)}{advice}")


def _wrong(index: int, given: str) -> TypeError:
    return TypeError(
        f"image {index} must be the bytes of an encoded file or a uint8 RGB frame [H, W, 3], "
        f"not {given}"
    )
