"""Compiling the kernels that read a detector's outputs, and running them with a single wait."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.gpu import cuda
from triton_letterbox.gpu.driver import Kernel, Stream
from triton_letterbox.gpu.structs import DOUBLE, INT, INT64, POINTER, CudaStruct, size_check
from triton_letterbox.postprocess.candidates import is_on_gpu

SIFT = CudaStruct(
    "Sift",
    boxes=POINTER,
    scores=POINTER,
    objectness=POINTER,
    extras=POINTER,
    boxes_image=INT64,
    boxes_anchor=INT64,
    boxes_channel=INT64,
    scores_image=INT64,
    scores_anchor=INT64,
    scores_channel=INT64,
    extras_image=INT64,
    extras_anchor=INT64,
    extras_channel=INT64,
    confidence=POINTER,
    allowed=POINTER,
    count=POINTER,
    samples=POINTER,
    rows=POINTER,
    capacity=INT,
    anchors=INT,
    first_anchor=INT,
    classes=INT,
    extra_count=INT,
    sample_step=INT,
    sample_count=INT,
    is_half=INT,
)
COMBINE = CudaStruct(
    "Combine",
    prototypes=POINTER,
    image_stride=INT64,
    channel_stride=INT64,
    row_stride=INT64,
    column_stride=INT64,
    windows=POINTER,
    starts=POINTER,
    coefficients=POINTER,
    logits=POINTER,
    channels=INT,
    is_half=INT,
)
SPAN = CudaStruct(
    "Span",
    **dict.fromkeys(("shift", "step", "density", "lowest", "highest"), DOUBLE),
    **dict.fromkeys(("factor", "cells", "pixels", "start", "stop", "first_cell", "stop_cell"), INT),
)
TRACE = CudaStruct(
    "Trace",
    spans=POINTER,
    starts=POINTER,
    logits=POINTER,
    writers=POINTER,
    lengths=POINTER,
    offsets=POINTER,
    text=POINTER,
    first_mask=INT,
)
TRACE_THREADS, WRITER_BYTES = 256, 40
LARGEST_LOGIT = 1 << 60  # a mask with a larger one, or a NaN, is empty, so that no sum overflows
_THREADS = 128
_ALIGNMENT = 16

# The kernels by their names, for each kind of array and GPU.
_compiled: dict[tuple[type, int], dict[str, Kernel]] = {}


def source() -> str:
    """Return the CUDA source of the kernels whose threads work alone."""
    paths = (f"postprocess/{name}.cu" for name in ("elements", "sift", "combine"))
    checks = (size_check(struct.name, struct.size) for struct in (SIFT, COMBINE))
    return cuda.read_sources(*paths) + "".join(checks)


def trace_source() -> str:
    """Return the CUDA source of the kernels that trace masks."""
    constants = {"THREADS": TRACE_THREADS, "LARGEST_LOGIT": LARGEST_LOGIT}
    sizes = {SPAN.name: SPAN.size, TRACE.name: TRACE.size, "Writer": WRITER_BYTES}
    return cuda.kernel_source(constants, ["postprocess/trace.cu"], sizes)


def build(array: Any) -> dict[str, Kernel]:
    """Return the kernels for the current GPU, which `array` is on. Raises SetupError."""
    key = type(array), cuda.load_cupy().cuda.runtime.getDevice()
    if key not in _compiled:
        gpu = cuda.Gpu(key[1])
        alone = dict.fromkeys(("sift", "combine"), (_THREADS,))
        tracing = dict.fromkeys(("measure_masks", "write_masks"), (TRACE_THREADS,))
        kernels = gpu.compile(source(), alone) + gpu.compile(trace_source(), tracing)
        _compiled[key] = dict(zip(alone | tracing, kernels, strict=True))
    return _compiled[key]


def can_read(*tensors: Any) -> bool:
    """Return whether the tensors are on the GPU, and are all FP16 or all FP32."""
    return all(map(is_on_gpu, tensors)) and {each.dtype.char for each in tensors} in ({"e"}, {"f"})


def _rounded_up(size: int) -> int:
    """Return a power of two, so that a few blocks of CuPy's pools serve every call."""
    return 1 << (size - 1).bit_length()


class Exchange:
    """Arrays that go up to the GPU in one copy, and come down in another, on CuPy's current stream.

    The memory is from CuPy's pools, so that threads share none and a usual call allocates none.

    Attributes:
        addresses: where each array is on the GPU, or 0 for one that was given as None.
    """

    def __init__(
        self,
        tensor: Any,
        up: Mapping[str, NDArray[Any] | None],
        down: Mapping[str, tuple[tuple[int, ...], Any]],
        scratch: Mapping[str, int] | None = None,
    ) -> None:
        """Queue the copy of `up` to the GPU of `tensor`.

        `down` holds shapes and types, and `scratch` the bytes of arrays that never leave the GPU.
        """
        cupy = cuda.load_cupy()
        self._kernels, self._stream = build(tensor), Stream(cupy, cupy.cuda.get_current_stream())
        given = {name: array for name, array in up.items() if array is not None}
        layouts = {name: (array.shape, array.dtype) for name, array in given.items()} | dict(down)
        self._spans, size = {}, 0
        for name, (shape, dtype) in layouts.items():
            length = math.prod(shape) * np.dtype(dtype).itemsize
            self._spans[name] = slice(size, size + length)
            size += -(-length // _ALIGNMENT) * _ALIGNMENT
        size = _rounded_up(size)
        self._device = cupy.empty(size, np.uint8)
        pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)
        self._host_address, self._device_address = pinned.ctypes.data, self._device.data.ptr
        self._arrays = {
            name: pinned[self._spans[name]].view(dtype).reshape(shape)
            for name, (shape, dtype) in layouts.items()
        }
        self.addresses = dict.fromkeys(up, 0) | {
            name: self._device_address + span.start for name, span in self._spans.items()
        }
        self._scratch = {
            name: cupy.empty(_rounded_up(length), np.uint8)
            for name, length in (scratch or {}).items()
        }
        self.addresses |= {name: array.data.ptr for name, array in self._scratch.items()}
        for name, array in given.items():
            self._arrays[name][...] = array
        end = max(self._spans[name].stop for name in given)
        self._stream.copy(self._device_address, self._host_address, end)

    def launch(self, name: str, threads: int, items: int, parameter: bytes) -> None:
        """Queue a kernel with at least `threads` threads, over blockIdx.y, for each of `items`."""
        kernel = self._kernels[name]
        self._stream.launch(kernel, (items, -(-threads // kernel.threads[0]), 1), parameter)

    def fetch(self, *names: str) -> list[NDArray[Any]]:
        """Wait for the kernels, and return these arrays in pinned memory. Name them in order."""
        start, stop = self._spans[names[0]].start, self._spans[names[-1]].stop
        self._stream.copy(self._host_address + start, self._device_address + start, stop - start)
        self._stream.wait()
        return [self._arrays[name] for name in names]
