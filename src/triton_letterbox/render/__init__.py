"""Resize, orient, pad, normalise and transpose, to the same bytes on the GPU and the CPU.

Either renderer's `render` fills the rows that it is given, with padding for None, and has finished
when it returns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from triton_letterbox.presets import DTYPES
from triton_letterbox.settings import Settings


class Canvases(NamedTuple):
    """Arrays for a renderer to fill, in its own kind of memory. None is not wanted."""

    images: Any  # [N, 3, H, W]
    preview: Any  # [N, H, W, 3], RGB bytes
    on_gpu: bool = False
    writable: Any = None  # on a GPU, the CUDA event after which the arrays may be written

    @property
    def arrays(self) -> tuple[Any, Any]:
        return self.images, self.preview

    @property
    def wanted(self) -> bool:
        return self.images is not None or self.preview is not None

    def rows(self, start: int, stop: int) -> "Canvases":
        images, preview = (None if array is None else array[start:stop] for array in self.arrays)
        return Canvases(images, preview, self.on_gpu, self.writable)


def new_arrays(
    empty: Callable[..., Any], settings: Settings, count: int, images: bool, preview: bool
) -> tuple[Any, Any]:
    height, width = settings.height, settings.width
    return (
        empty((count, 3, height, width), DTYPES[settings.dtype]) if images else None,
        empty((count, height, width, 3), DTYPES["uint8"]) if preview else None,
    )
