"""Rendering many pictures with each launch of a kernel."""

import operator
import struct
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence

from triton_letterbox.core import colours, geometry
from triton_letterbox.core.pictures import DevicePicture, HostPicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.gpu.cuda import TABLE_BYTES, Gpu, Lane, aligned
from triton_letterbox.gpu.driver import is_idle
from triton_letterbox.render import descriptors, kernels
from triton_letterbox.render.outputs import Canvases, new_arrays
from triton_letterbox.runtime.gpu_budget import rounded

_PARAMETER = struct.Struct("<6Q3i4x")  # `Canvases` in canvas.cu
_UPLOAD_BYTES = 8 << 20
_ROW = operator.attrgetter("row")


def _upload_sizes(settings: Settings) -> list[int]:
    size = aligned(3 * settings.width * settings.height)
    return [size] * min(max(_UPLOAD_BYTES // size, 1), descriptors.MOST_PICTURES)


def kept_bytes(settings: Settings) -> int:
    """A renderer keeps these from the start, so that it can draw even when the GPU is full."""
    return rounded(TABLE_BYTES + sum(_upload_sizes(settings)))


class GpuRenderer:
    """Safe to call from several threads, each with the GPU selected."""

    def __init__(self, settings: Settings, gpu: Gpu) -> None:
        self._gpu, self._settings = gpu, settings
        self._levels = colours.levels(settings).tobytes()
        fill = int.from_bytes(bytes(settings.fill), "little")
        self._constants = settings.width, settings.height, fill
        # The CPU's pictures come resized, and at a scale of 1 the linear filter only copies.
        self._copying = self._resizing = kernels.build(gpu, "linear", settings)
        if settings.filter != "linear":
            self._resizing = kernels.build(gpu, settings.filter, settings)
        self._lane, self._turn = Lane(gpu), threading.Lock()
        self._lane.claim = kept_bytes(settings)
        self._places = self._lane.carve(_upload_sizes(settings))

    def allocate(self, count: int, kinds: Collection[str], size: geometry.Size) -> Canvases:
        cupy = self._gpu.cupy
        arrays = new_arrays(cupy.empty, self._settings, count, kinds, size)
        # CuPy's pool may hand out memory that work queued on the caller's stream has yet to read.
        callers = cupy.cuda.get_current_stream()
        writable = (
            None if is_idle(callers) else callers.record(cupy.cuda.Event(disable_timing=True))
        )
        return Canvases(*arrays, True, writable)

    def draw(self, pictures: Sequence[DevicePicture], canvases: Canvases, lane: Lane) -> None:
        """Render after the work that is queued in `lane`, without waiting."""
        entries = [*map(descriptors.describe, pictures)]
        self._launch(self._resizing, entries, map(_ROW, pictures), canvases, lane)

    def _launch(
        self,
        kernel: kernels.RenderKernel,
        entries: list[bytes],
        rows: Iterable[int],
        canvases: Canvases,
        lane: Lane,
    ) -> None:
        table, contents = lane.buffer.address, b"".join([self._levels, *entries])
        frames = table + len(contents)
        if canvases.frames:
            contents += b"".join([descriptors.FRAME.pack(*canvases.frames[row]) for row in rows])
        assert len(contents) <= TABLE_BYTES
        lane.stream.copy(table, contents, len(contents))
        if canvases.writable is not None:
            lane.stream.cupy_stream.wait_event(canvases.writable)
        images, preview, bgr = canvases[:3]
        parameter = _PARAMETER.pack(
            table + len(self._levels), frames, table,
            0 if images is None else images.data.ptr,
            0 if preview is None else preview.data.ptr,
            0 if bgr is None else bgr.data.ptr,
            *self._constants,
        )  # fmt: skip
        lane.stream.launch(kernel.kernel, (*kernel.grid, len(entries)), parameter)

    def render(self, pictures: Mapping[int, HostPicture | None], canvases: Canvases) -> None:
        items, lane = list(pictures.items()), self._lane
        with self._turn:
            try:
                for start in range(0, len(items), len(self._places)):
                    group = dict(items[start : start + len(self._places)])
                    entries = [*map(self._upload, self._places, group, group.values())]
                    self._launch(self._copying, entries, group, canvases, lane)
            finally:
                lane.stream.wait()

    def _upload(self, to: int, row: int, picture: HostPicture | None) -> bytes:
        if picture is None:
            return descriptors.padding(row)
        left, top, pixels = picture
        runtime, stream = self._gpu.cupy.cuda.runtime, self._lane.stream.cupy_stream.ptr
        # From pageable memory, so the array has been read by the time that this returns.
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(to, pixels.ctypes.data, pixels.nbytes, kind, stream)
        height, width = pixels.shape[:2]
        at = geometry.unscaled(width, height, left, top)
        return descriptors.describe(DevicePicture(row, at, to, width, height, 1))

    def close(self) -> None:
        self._lane.release()
