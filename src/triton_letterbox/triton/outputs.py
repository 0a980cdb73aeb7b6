"""The memory that a model instance renders into and lends to Triton."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_letterbox.core.views import Frame
from triton_letterbox.gpu.workspace import PinnedBuffer
from triton_letterbox.modelspec.config import PICTURES
from triton_letterbox.pipeline.styles import Style
from triton_letterbox.render.outputs import KINDS, OutputBuffers, rows_in


def _first_rows(buffers: OutputBuffers, count: int, kinds: frozenset[str]) -> OutputBuffers:
    """Return room for a batch of `count` images, with None for a kind that nobody wants."""
    rows = {kind: array[:count] for kind, array in buffers.by_kind().items() if kind in kinds}
    images, preview, bgr = map(rows.get, KINDS)
    return buffers._replace(images=images, preview=preview, bgr=bgr)


class HostOutputs:
    """Outputs in host memory, which grow to the largest batch. They are a `TensorSource`.

    Every batch reuses them, since Triton copies the responses before it calls the instance again.
    """

    names = PICTURES.keys()
    lends_gpu_memory = False

    def __init__(self, style: Style, kinds: frozenset[str]) -> None:
        self._style, self._kinds = style, kinds
        self._allocate(0)

    def _allocate(self, rows: int) -> None:
        self._buffers, self._rows = self._style.allocate(rows, False, self._kinds), rows
        self._arrays = self._buffers.by_kind()

    def buffers(self, count: int, kinds: frozenset[str]) -> OutputBuffers:
        """Return the arrays of these kinds for a batch of `count` images."""
        if count > self._rows:
            self._allocate(1 << (count - 1).bit_length())
        return _first_rows(self._buffers, count, kinds)

    def tensor(self, name: str, rows: slice, frames: Sequence[Frame] | None) -> Any:
        kind, layout = PICTURES[name], self._buffers.layout
        return pb_utils.Tensor(name, rows_in(self._arrays[kind], kind, rows, frames, layout))

    def as_input(self, name: str, images: Any) -> Any:
        """Return some finished rows of `images` as the input `name` of another model."""
        return pb_utils.Tensor(name, images)


class GpuOutputs:
    """Outputs on a GPU, with the same methods as `HostOutputs`.

    They are allocated at the start, so that no other process can take their memory later.

    Attributes:
        rows: the most images that they hold.
        lends_gpu_memory: a tensor is only the rows' address, and can be made before they are
            filled. Otherwise it is a copy of them in pinned host memory.
    """

    names = PICTURES.keys()

    def __init__(
        self, style: Style, kinds: frozenset[str], rows: int, lends_gpu_memory: bool
    ) -> None:
        assert style.gpu
        self.rows, self.lends_gpu_memory = rows, lends_gpu_memory
        self._buffers = style.allocate(rows, True, kinds)
        self._arrays = self._buffers.by_kind()
        self._tensors: dict[tuple[str, int], Any] = {}
        self._pinned: dict[str, tuple[PinnedBuffer, Any]] = {}
        for kind, array in () if lends_gpu_memory else self._arrays.items():
            buffer, size = PinnedBuffer(style.gpu), math.prod(array.shape) * array.dtype.itemsize
            buffer.reserve(size)
            self._pinned[kind] = buffer, np.ndarray(array.shape, array.dtype, buffer.view)

    def buffers(self, count: int, kinds: frozenset[str]) -> OutputBuffers:
        return _first_rows(self._buffers, count, kinds)

    def tensor(self, name: str, rows: slice, frames: Sequence[Frame] | None) -> Any:
        # A single row always has the same address, so its tensor serves every batch.
        key, is_kept = (name, rows.start), rows.stop - rows.start == 1 and not frames
        if is_kept and key in self._tensors:
            return self._tensors[key]
        kind, layout = PICTURES[name], self._buffers.layout
        array = rows_in(self._arrays[kind], kind, rows, frames, layout)
        if not self.lends_gpu_memory:
            return _copied(name, array, rows_in(self._pinned[kind][1], kind, rows, frames, layout))
        tensor = _lent(name, array)
        if is_kept:
            self._tensors[key] = tensor
        return tensor

    def as_input(self, name: str, images: Any) -> Any:
        if self.lends_gpu_memory:
            return _lent(name, images)
        if images.size > self._pinned["images"][1].size:  # it is padded to more than a batch
            return pb_utils.Tensor(name, images.get())
        on_host = self._pinned["images"][1].reshape(-1)[: images.size]
        return _copied(name, images, on_host.reshape(images.shape))


def _lent(name: str, on_gpu: Any) -> Any:
    # `stream=-1` skips DLPack's synchronisation, since Triton reads only rows that are finished.
    return pb_utils.Tensor.from_dlpack(name, on_gpu.__dlpack__(stream=-1))


def _copied(name: str, on_gpu: Any, on_host: Any) -> Any:
    on_gpu.get(out=on_host)
    return pb_utils.Tensor(name, on_host)


Outputs = HostOutputs | GpuOutputs
