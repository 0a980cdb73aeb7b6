"""The memory that a model instance renders into and lends to Triton."""

import ctypes
import math
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_letterbox.cuda import PinnedBuffer
from triton_letterbox.engine import Engine
from triton_letterbox.render import Canvases

NAMES = ("images", "preview")


def _named(canvases: Canvases) -> dict[str, Any]:
    pairs = zip(NAMES, canvases.arrays, strict=True)
    return {name: array for name, array in pairs if array is not None}


def _part(canvases: Canvases, count: int, wanted: frozenset[str]) -> Canvases:
    """Room for a batch, with None for an output that nobody wants."""
    rows = canvases.rows(0, count)
    images, preview = (a if n in wanted else None for n, a in zip(NAMES, rows.arrays, strict=True))
    return Canvases(images, preview, rows.on_gpu, rows.writable)


class HostOutputs:
    """Reused for every batch: Triton copies the responses before it calls the instance again."""

    def __init__(self, engine: Engine, declared: frozenset[str]) -> None:
        self._engine, self._kinds = engine, {name: name in declared for name in NAMES}
        self._canvases, self._rows = engine.allocate(0, False, **self._kinds), 0

    def canvases(self, count: int, wanted: frozenset[str]) -> Canvases:
        if count > self._rows:
            rows = 1 << (count - 1).bit_length()
            self._canvases, self._rows = self._engine.allocate(rows, False, **self._kinds), rows
        return _part(self._canvases, count, wanted)

    def copy_in(self, rendered: Canvases, start: int) -> None:
        """Take over rows from the GPU."""
        ours = _named(self._canvases)
        for name, array in _named(rendered).items():
            array.get(out=ours[name][start : start + len(array)])

    def tensor(self, name: str, rows: slice) -> Any:
        return pb_utils.Tensor(name, _named(self._canvases)[name][rows])


class GpuOutputs:
    """The same on a GPU. They are allocated at the start, so nobody can take their memory."""

    def __init__(self, engine: Engine, declared: frozenset[str], rows: int, via_host: bool) -> None:
        """With `via_host`, what is rendered is handed over in pinned host memory."""
        assert engine.gpu
        self.rows = rows
        self._canvases = engine.allocate(rows, True, **{name: name in declared for name in NAMES})
        self._arrays = _named(self._canvases)
        self._tensors: dict[tuple[str, int], Any] = {}
        self._pinned: dict[str, tuple[PinnedBuffer, Any]] = {}
        for name, array in self._arrays.items() if via_host else ():
            buffer, size = PinnedBuffer(engine.gpu), math.prod(array.shape) * array.dtype.itemsize
            memory = (ctypes.c_char * size).from_address(buffer.reserve(size))
            self._pinned[name] = buffer, np.ndarray(array.shape, array.dtype, memory)

    def canvases(self, count: int, wanted: frozenset[str]) -> Canvases:
        return _part(self._canvases, count, wanted)

    def tensor(self, name: str, rows: slice) -> Any:
        array = self._arrays[name]
        if self._pinned:
            on_host = self._pinned[name][1][rows]
            array[rows].get(out=on_host)
            return pb_utils.Tensor(name, on_host)
        # A GPU tensor is only an address to Triton, so that of a single row serves every batch.
        key, is_single = (name, rows.start), rows.stop - rows.start == 1
        if is_single and key in self._tensors:
            return self._tensors[key]
        # Triton reads it only after the row is finished, so a bare capsule spares it a wait.
        tensor = pb_utils.Tensor.from_dlpack(name, array[rows].__dlpack__(stream=-1))
        if is_single:
            self._tensors[key] = tensor
        return tensor


Outputs = HostOutputs | GpuOutputs
