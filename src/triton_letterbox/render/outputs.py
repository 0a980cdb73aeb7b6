"""The arrays that a renderer fills."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from triton_letterbox.core.geometry import Size
from triton_letterbox.core.settings import DTYPES, Settings
from triton_letterbox.core.views import Frame

KINDS = ("images", "preview", "bgr")


def rows_in(array: Any, kind: str, rows: slice, frames: Sequence[Frame] | None, layout: str) -> Any:
    """Return a view of some rows of an output array, as one tensor.

    Under `stride`, it has as many rows as the slice: its first, and those that lie behind that one.
    """
    if frames is None:
        return array[rows]
    (width, height, start), count = frames[rows.start], rows.stop - rows.start
    values = array.reshape(-1)[3 * start : 3 * (start + count * width * height)]
    is_planar = kind == "images" and layout == "nchw"
    return values.reshape((count, 3, height, width) if is_planar else (count, height, width, 3))


class OutputBuffers(NamedTuple):
    """An array for each kind of output, or None for a kind that nobody wants.

    Attributes:
        images: the detector's input, [N, 3, H, W] or [N, H, W, 3] by `layout`.
        preview, bgr: the canvases as bytes in RGB and in BGR, [N, H, W, 3].
        on_gpu: whether the arrays are CuPy's, and not NumPy's.
        writable: on a GPU, None or a CUDA event that must pass before the arrays are written.
        frames: under `stride`, each row's canvas. These then decide, and not the arrays' shapes.
    """

    images: Any
    preview: Any
    bgr: Any
    on_gpu: bool = False
    writable: Any = None
    frames: Sequence[Frame] | None = None
    layout: str = "nchw"

    @property
    def canvas(self) -> Size:
        """The width and height of `images`, which are those of every row without `frames`."""
        height, width = self.images.shape[1:3] if self.layout == "nhwc" else self.images.shape[2:]
        return width, height

    @property
    def are_wanted(self) -> bool:
        """Whether there is anything to render into."""
        return self.images is not None or self.preview is not None or self.bgr is not None

    def by_kind(self) -> dict[str, Any]:
        """Return the arrays that exist, by their names."""
        pairs = zip(KINDS, self[:3], strict=True)
        return {kind: array for kind, array in pairs if array is not None}

    def rows(self, kind: str, first: int, count: int = 1) -> Any:
        """Return a view of `count` rows of one array, from row `first` on."""
        rows = slice(first, first + count)
        return rows_in(getattr(self, kind), kind, rows, self.frames, self.layout)


def new_arrays(
    empty: Callable[..., Any], settings: Settings, count: int, kinds: Collection[str], size: Size
) -> tuple[Any, Any, Any]:
    """Allocate `count` rows of `images`, `preview` and `bgr` with NumPy's or CuPy's `empty`."""
    width, height = size
    tensor, picture = (count, *settings.tensor_dims(width, height)), (count, height, width, 3)
    return (
        empty(tensor, DTYPES[settings.dtype]) if "images" in kinds else None,
        empty(picture, DTYPES["uint8"]) if "preview" in kinds else None,
        empty(picture, DTYPES["uint8"]) if "bgr" in kinds else None,
    )
