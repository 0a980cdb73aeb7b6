"""Batches of files through nvImageCodec's C interface, into memory that the caller owns.

The library's Python package cannot put grey and colour JPEGs in one call of planar output, and the
JPEG engines reallocate whenever the kind of output changes. Nor does it let us limit the
library's memory.
"""

from collections.abc import Sequence
from ctypes import addressof, byref, c_size_t, c_uint32, c_void_p, sizeof
from typing import Any, NamedTuple

import numpy as np

from triton_letterbox.core.errors import SetupError
from triton_letterbox.decode.nvimgcodec import abi
from triton_letterbox.decode.nvimgcodec.needs import chroma_size

# Otherwise a batch of mixed samplings takes a path that reallocates at each change of sampling.
_OPTIONS = b"nvjpeg_hw_decoder:force_legacy_batch=1"
_HANDLE_BYTES = sizeof(c_void_p)


class Task(NamedTuple):
    """A file, and the address at which to write its planes or, without `chroma`, its packed RGB."""

    data: memoryview
    width: int
    height: int
    chroma: tuple[int, int] | None  # as in `Header`
    address: int


class NativeDecoder:
    """One of the library's decoders, for one thread at a time.

    With the device `abi.DEVICE_CPU_ONLY`, the addresses of its tasks are in host memory.
    """

    def __init__(
        self,
        device: int,
        stream: int,
        threads: int,
        backends: Sequence[int],
        allocators: tuple[abi.DeviceAllocator, abi.PinnedAllocator] | None = None,
    ) -> None:
        self._library = abi.load()
        self._stream = stream
        self._memory = abi.IMAGE_BUFFER_KIND_STRIDED_DEVICE
        if device == abi.DEVICE_CPU_ONLY:
            self._memory = abi.IMAGE_BUFFER_KIND_STRIDED_HOST
        self._params = abi.DecodeParams(apply_exif_orientation=0)
        self._info = abi.ImageInfo()
        self._planes = self._info.plane_info[:3]
        # The library's wrappers of each file and its destination, which are reused between calls.
        self._sources: Any = (c_void_p * 0)()
        self._targets: Any = (c_void_p * 0)()
        share = abi.BackendParams(load_hint=1, load_hint_policy=abi.LOAD_HINT_POLICY_FIXED)
        allowed = [abi.Backend(kind=kind, params=share) for kind in backends]
        execution = abi.ExecutionParams(
            max_num_cpu_threads=threads,
            device_id=device,
            num_backends=len(allowed),
            backends=(abi.Backend * len(allowed))(*allowed),
        )
        if allocators:
            execution.device_allocator, execution.pinned_allocator = map(addressof, allocators)
        handle = c_void_p()
        create = self._library.decoder_create
        if status := create(self._library.instance, byref(handle), byref(execution), _OPTIONS):
            raise SetupError(f"nvImageCodec cannot create a decoder (status {status})")
        self._handle = handle

    def submit(self, tasks: Sequence[Task]) -> list[bool]:
        """Return which tasks succeeded. Their pixels are there once the stream is synchronised."""
        if len(tasks) > len(self._sources):
            self._drop_wrappers()
            self._sources, self._targets = (c_void_p * len(tasks))(), (c_void_p * len(tasks))()
        wrapped: list[int] = []
        for index, task in enumerate(tasks):
            if self._wrap(task, len(wrapped)):
                wrapped.append(index)
        good = [False] * len(tasks)
        if wrapped:
            for index, status in zip(wrapped, self._run(len(wrapped)), strict=True):
                good[index] = status == abi.PROCESSING_STATUS_SUCCESS
        return good

    def _wrap(self, task: Task, slot: int) -> bool:
        """Describe a task to the library, unless it reads another picture from the header."""
        data, width, height, chroma, address = task
        library, info, first = self._library, self._info, self._planes[0]
        start = np.frombuffer(data, np.uint8).ctypes.data
        source = addressof(self._sources) + slot * _HANDLE_BYTES
        if (
            library.stream_create(library.instance, source, start, len(data), None)
            or library.stream_info(self._sources[slot], addressof(info))
            or first.width != width
            or first.height != height
        ):
            return False
        if chroma is None:
            planes, channels = 1, 3
            info.num_planes = planes
            info.sample_format = abi.SAMPLEFORMAT_I_RGB
            info.color_spec = abi.COLORSPEC_SRGB
            info.chroma_subsampling = abi.SAMPLING_NONE
        else:
            # Our kernel converts a JPEG's colours: nvJPEG 12 leaves them up to 5 levels off.
            planes, channels = 3 if chroma[0] else 1, 1
            if info.num_planes != planes:
                return False
            info.sample_format = abi.SAMPLEFORMAT_P_UNCHANGED
            others = chroma_size(width, height, chroma)
        for plane in self._planes[:planes]:
            plane.width, plane.height = (width, height) if plane is first else others
            plane.num_channels, plane.row_stride = channels, channels * plane.width
            plane.sample_type, plane.precision = abi.SAMPLE_DATA_TYPE_UINT8, 0
        info.buffer, info.buffer_kind, info.cuda_stream = address, self._memory, self._stream
        target = addressof(self._targets) + slot * _HANDLE_BYTES
        return not library.image_create(library.instance, target, addressof(info))

    def _run(self, count: int) -> list[int]:
        """Decode the first `count` wrapped tasks, and return each one's status, or else 0."""
        library, future = self._library, c_void_p()
        statuses = (c_uint32 * count)()
        batch = self._sources, self._targets, count
        library.decoder_decode(self._handle, *batch, byref(self._params), byref(future))
        if future:
            if not library.future_wait(future):
                library.future_status(future, statuses, byref(c_size_t()))
            library.future_destroy(future)
        return statuses[:]

    def _drop_wrappers(self) -> None:
        sources, targets = self._sources, self._targets
        self._sources = self._targets = (c_void_p * 0)()
        for source in filter(None, sources):
            self._library.stream_destroy(source)
        for target in filter(None, targets):
            self._library.image_destroy(target)

    def close(self) -> None:
        handle, self._handle = self._handle, c_void_p()
        if handle:
            self._library.decoder_destroy(handle)
            self._drop_wrappers()
