"""The memory that a model instance renders into and lends to Triton."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_letterbox.gpu.cuda import PinnedBuffer
from triton_letterbox.modelspec.config import PICTURES
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.render.outputs import KINDS, Canvases, Frame, rows_in

Frames = Sequence[Frame] | None


def _part(canvases: Canvases, count: int, kinds: frozenset[str]) -> Canvases:
    """Room for a batch, with None for a kind that nobody wants."""
    rows = {kind: array[:count] for kind, array in canvases.by_kind().items() if kind in kinds}
    images, preview, bgr = map(rows.get, KINDS)
    return Canvases(images, preview, bgr, canvases.on_gpu, canvases.writable)


def _move(array: Any, kind: str, row: int, to: int, frames: Frames) -> None:
    """Copy one row over another that has the same canvas."""
    source = rows_in(array, kind, slice(row, row + 1), frames)
    rows_in(array, kind, slice(to, to + 1), frames)[...] = source


class HostOutputs:
    """Reused for every batch: Triton copies the responses before it calls the instance again."""

    names = PICTURES.keys()

    def __init__(self, engine: Engine, kinds: frozenset[str]) -> None:
        self._engine, self._kinds = engine, kinds
        self._allocate(0)

    def _allocate(self, rows: int) -> None:
        self._canvases, self._rows = self._engine.allocate(rows, False, self._kinds), rows
        self._arrays = self._canvases.by_kind()

    def canvases(self, count: int, kinds: frozenset[str]) -> Canvases:
        if count > self._rows:
            self._allocate(1 << (count - 1).bit_length())
        return _part(self._canvases, count, kinds)

    def copy_in(self, rendered: Canvases, start: int, theirs: Frames, ours: Frames) -> None:
        """Take over rows from the GPU."""
        for kind, array in rendered.by_kind().items():
            for row in range(len(array)):
                to = rows_in(self._arrays[kind], kind, slice(start + row, start + row + 1), ours)
                rows_in(array, kind, slice(row, row + 1), theirs).get(out=to)

    def move(self, kind: str, row: int, to: int, frames: Frames) -> None:
        _move(self._arrays[kind], kind, row, to, frames)

    def tensor(self, name: str, rows: slice, frames: Frames, kind: str | None = None) -> Any:
        """An output, or with `kind` an input for another model."""
        kind = kind or PICTURES[name]
        return pb_utils.Tensor(name, rows_in(self._arrays[kind], kind, rows, frames))


class GpuOutputs:
    """The same on a GPU. They are allocated at the start, so nobody can take their memory."""

    names = PICTURES.keys()

    def __init__(self, engine: Engine, kinds: frozenset[str], rows: int, via_host: bool) -> None:
        """With `via_host`, what is rendered is handed over in pinned host memory."""
        assert engine.gpu
        self.rows, self._cupy = rows, engine.gpu.cupy
        self._canvases = engine.allocate(rows, True, kinds)
        self._arrays = self._canvases.by_kind()
        self._tensors: dict[tuple[str, int], Any] = {}
        self._pinned: dict[str, tuple[PinnedBuffer, Any]] = {}
        for kind, array in self._arrays.items() if via_host else ():
            buffer, size = PinnedBuffer(engine.gpu), math.prod(array.shape) * array.dtype.itemsize
            memory = (ctypes.c_char * size).from_address(buffer.reserve(size))
            self._pinned[kind] = buffer, np.ndarray(array.shape, array.dtype, memory)

    def canvases(self, count: int, kinds: frozenset[str]) -> Canvases:
        return _part(self._canvases, count, kinds)

    def move(self, kind: str, row: int, to: int, frames: Frames) -> None:
        _move(self._arrays[kind], kind, row, to, frames)
        self._cupy.cuda.get_current_stream().synchronize()

    def tensor(self, name: str, rows: slice, frames: Frames, kind: str | None = None) -> Any:
        # A GPU output is only an address to Triton, so that of a single row serves every batch.
        key, is_kept = (name, rows.start), rows.stop - rows.start == 1 and not (frames or kind)
        if is_kept and key in self._tensors:
            return self._tensors[key]
        kind = kind or PICTURES[name]
        array = rows_in(self._arrays[kind], kind, rows, frames)
        if self._pinned:
            on_host = rows_in(self._pinned[kind][1], kind, rows, frames)
            array.get(out=on_host)
            return pb_utils.Tensor(name, on_host)
        # Triton reads it only after the row is finished, so a bare capsule spares it a wait.
        tensor = pb_utils.Tensor.from_dlpack(name, array.__dlpack__(stream=-1))
        if is_kept:
            self._tensors[key] = tensor
        return tensor


Outputs = HostOutputs | GpuOutputs
