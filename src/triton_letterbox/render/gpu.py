"""Rendering many pictures with each launch of letterbox.cu."""

import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

import numpy as np

from triton_letterbox.cuda import TABLE_BYTES, Gpu, Lane, aligned
from triton_letterbox.memory.gpu import rounded
from triton_letterbox.pictures import DevicePicture, HostPicture
from triton_letterbox.presets import DTYPES, PRESETS
from triton_letterbox.render import Canvases, descriptors, new_arrays
from triton_letterbox.settings import Settings
from triton_letterbox.stream import is_idle

_BLOCK_X, _BLOCK_Y = 64, 4
_PARAMETER = struct.Struct("<4Q3i4x")  # `Canvases` in letterbox.cu
_ELEMENTS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int"}
_UPLOAD_BYTES = 8 << 20


def _upload_sizes(settings: Settings) -> list[int]:
    size = aligned(3 * settings.width * settings.height)
    return [size] * min(max(_UPLOAD_BYTES // size, 1), descriptors.MOST_PICTURES)


def kept_bytes(settings: Settings) -> int:
    """A renderer keeps these from the start, so that it can draw even when the GPU is full."""
    return rounded(TABLE_BYTES + sum(_upload_sizes(settings)))


def kernel_source(dtype: np.dtype[Any]) -> str:
    source = resources.files(__package__).joinpath("letterbox.cu").read_text()
    return f"typedef {_ELEMENTS[dtype.itemsize]} ELEMENT;\n#line 1\n{source}"


class GpuRenderer:
    """Safe to call from several threads, each with the GPU selected."""

    def __init__(self, settings: Settings, gpu: Gpu) -> None:
        self._gpu, self._settings = gpu, settings
        preset, dtype = PRESETS[settings.preset], DTYPES[settings.dtype]
        self._levels = preset.levels(dtype).tobytes()
        fill = int.from_bytes(bytes(preset.fill), "little")
        self._constants = settings.width, settings.height, fill
        self._grid = (-(-settings.width // _BLOCK_X), -(-settings.height // _BLOCK_Y))
        (self._kernel,) = gpu.compile(kernel_source(dtype), {"letterbox": (_BLOCK_X, _BLOCK_Y)})
        self._lane, self._turn = Lane(gpu), threading.Lock()
        self._lane.claim = kept_bytes(settings)
        self._places = self._lane.carve(_upload_sizes(settings))

    def allocate(self, count: int, images: bool, preview: bool) -> Canvases:
        cupy = self._gpu.cupy
        arrays = new_arrays(cupy.empty, self._settings, count, images, preview)
        # CuPy's pool may hand out memory that work queued on the caller's stream has yet to read.
        callers = cupy.cuda.get_current_stream()
        writable = (
            None if is_idle(callers) else callers.record(cupy.cuda.Event(disable_timing=True))
        )
        return Canvases(*arrays, True, writable)

    def draw(self, pictures: Sequence[DevicePicture], canvases: Canvases, lane: Lane) -> None:
        """Render after the work that is queued in `lane`, without waiting."""
        self._launch([*map(descriptors.describe, pictures)], canvases, lane)

    def _launch(self, rows: list[bytes], canvases: Canvases, lane: Lane) -> None:
        table, contents = lane.buffer.address, b"".join([self._levels, *rows])
        assert len(contents) <= TABLE_BYTES
        lane.stream.copy(table, contents, len(contents))
        if canvases.writable is not None:
            lane.stream.cupy_stream.wait_event(canvases.writable)
        outputs = [0 if array is None else array.data.ptr for array in canvases.arrays]
        parameter = _PARAMETER.pack(table + len(self._levels), table, *outputs, *self._constants)
        lane.stream.launch(self._kernel, (*self._grid, len(rows)), parameter)

    def render(self, pictures: Mapping[int, HostPicture | None], canvases: Canvases) -> None:
        items, lane = list(pictures.items()), self._lane
        with self._turn:
            try:
                for start in range(0, len(items), len(self._places)):
                    group = zip(self._places, items[start:], strict=False)
                    self._launch([self._upload(to, *item) for to, item in group], canvases, lane)
            finally:
                lane.stream.wait()

    def _upload(self, to: int, row: int, picture: HostPicture | None) -> bytes:
        if picture is None:
            return descriptors.padding(row)
        at, pixels = picture
        runtime, stream = self._gpu.cupy.cuda.runtime, self._lane.stream.cupy_stream.ptr
        # From pageable memory, so the array has been read by the time that this returns.
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(to, pixels.ctypes.data, pixels.nbytes, kind, stream)
        same_size = replace(at, source_width=at.width, source_height=at.height)
        return descriptors.describe(DevicePicture(row, same_size, to, at.width, at.height, 1))

    def close(self) -> None:
        self._lane.release()
