"""Resize, orient, pad, normalise and transpose, to the same bytes on the GPU and the CPU.

Either renderer's `render` fills the rows that it is given, with padding for None, and has finished
when it returns.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from triton_letterbox.core.geometry import Size
from triton_letterbox.core.settings import DTYPES, Settings

KINDS = ("images", "preview", "bgr")


class Frame(NamedTuple):
    """A row's own canvas, which begins after `start` pixels of each array."""

    width: int
    height: int
    start: int

    @property
    def size(self) -> Size:
        return self.width, self.height


def frames_of(sizes: Sequence[Size]) -> list[Frame]:
    """The rows of one size lie together and in order, so any run of them is a tensor."""
    frames, start = {}, 0
    for row in sorted(range(len(sizes)), key=sizes.__getitem__):
        width, height = sizes[row]
        frames[row] = Frame(width, height, start)
        start += width * height
    return [frames[row] for row in range(len(sizes))]


def rows_in(array: Any, kind: str, rows: slice, frames: Sequence[Frame] | None) -> Any:
    """A view of as many rows as the slice has, which lie together from its first."""
    if frames is None:
        return array[rows]
    (width, height, start), count = frames[rows.start], rows.stop - rows.start
    values = array.reshape(-1)[3 * start : 3 * (start + count * width * height)]
    return values.reshape(
        (count, 3, height, width) if kind == "images" else (count, height, width, 3)
    )


class Canvases(NamedTuple):
    """Arrays for a renderer to fill, in its own kind of memory. None is not wanted."""

    images: Any  # [N, 3, H, W]
    preview: Any  # [N, H, W, 3], RGB bytes
    bgr: Any  # the same in BGR
    on_gpu: bool = False
    writable: Any = None  # on a GPU, the CUDA event after which the arrays may be written
    frames: Sequence[Frame] | None = None  # if given, they decide and not the arrays' shapes

    @property
    def arrays(self) -> tuple[Any, Any, Any]:
        return self.images, self.preview, self.bgr

    @property
    def wanted(self) -> bool:
        return self.images is not None or self.preview is not None or self.bgr is not None

    def by_kind(self) -> dict[str, Any]:
        pairs = zip(KINDS, self.arrays, strict=True)
        return {kind: array for kind, array in pairs if array is not None}


def new_arrays(
    empty: Callable[..., Any], settings: Settings, count: int, kinds: Collection[str], size: Size
) -> tuple[Any, Any, Any]:
    width, height = size
    tensor, picture = (count, 3, height, width), (count, height, width, 3)
    return (
        empty(tensor, DTYPES[settings.dtype]) if "images" in kinds else None,
        empty(picture, DTYPES["uint8"]) if "preview" in kinds else None,
        empty(picture, DTYPES["uint8"]) if "bgr" in kinds else None,
    )
