"""What goes into a call of `Letterbox` or `Client`, and what comes out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from triton_letterbox.core import geometry
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.sources import ImageInput, Source, source_of

Row = int | NDArray[np.integer[Any]]


@dataclass(frozen=True, eq=False)
class Batch:
    """The preprocessed images of one call, with a row for each image in the order given.

    From `Pictures`, it has a row for each view. A failed row holds padding, with shift (0, 0),
    scale (1, 1) and source size (0, 0).

    Attributes:
        images: [N, 3, H, W], or [N, H, W, 3] under `layout=nhwc`. CuPy from a `Letterbox` on a GPU,
            otherwise NumPy.
        shift: [N, 2], (x, y) of the picture's top-left corner on the canvas.
        scale: [N, 2], (x, y) factors: source point = (canvas point - shift) / scale.
        source_size: [N, 2], (width, height) of the upright source.
        errors: for each row None, or why it failed.
        source_index: [N], the index of each row's image.
        matrices: for warps [N, 2, 3], the map from each source to its canvas, and otherwise None.
            A warp that turns or shears has no `scale`, and NaN in its place.
    """

    images: Any
    shift: NDArray[np.float32]
    scale: NDArray[np.float32]
    source_size: NDArray[np.int32]
    errors: list[ImageError | None]
    source_index: NDArray[np.int32] = None  # type: ignore[assignment]
    matrices: NDArray[np.float64] | None = None

    def __post_init__(self) -> None:
        if self.source_index is None:
            object.__setattr__(self, "source_index", np.arange(len(self.errors), dtype=np.int32))

    def __len__(self) -> int:
        return len(self.errors)

    def boxes_to_source(self, index: Row, xyxy: ArrayLike) -> NDArray[np.float32]:
        """Map boxes [..., 4] of row `index` from canvas to source pixels, and clip them.

        For 1920 x 1080 on a 640 x 640 canvas, [0, 140, 320, 500] becomes [0, 0, 960, 1080]. A
        warp's box becomes the upright one around its four corners. With an array of rows, there is
        a box for each.
        """
        rows = np.arange(len(self))[index, None]  # the new axis is that of a box's corners
        if self.matrices is not None:
            corners = self.points_to_source(rows, geometry.corners_of(xyxy))
            return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)
        return geometry.boxes_to_source(
            xyxy, self.shift[rows], self.scale[rows], self.source_size[rows]
        )

    def points_to_source(self, index: Row, xy: ArrayLike, clip: bool = True) -> NDArray[np.float32]:
        """Map points [..., 2] of row `index` from canvas to source pixels.

        Use this for the corners of a polygon, or for key points. Those may be [..., 3], with a
        confidence that is returned as it is. With `clip`, a point outside the source moves to its
        edge.
        """
        if self.matrices is not None:
            points = geometry.unwarped(xy, self.matrices[index])
            return geometry.points_to_source(points, 0, 1, self.source_size[index], clip)
        return geometry.points_to_source(
            xy, self.shift[index], self.scale[index], self.source_size[index], clip
        )


def require_many(files: object) -> None:
    """Raise TypeError if `files` is a single file, string or frame instead of a collection."""
    if isinstance(files, bytes | bytearray | memoryview | str):
        raise TypeError(
            f"expected a list of encoded files or frames, not one {type(files).__name__}"
        )
    if getattr(files, "ndim", None) == 3:
        raise TypeError("expected a list of encoded files or frames, not one frame: give [frame]")


def may_refill(files: object) -> bool:
    """Return whether taking an image from `files` could change the one before it."""
    return not (isinstance(files, list | tuple) or hasattr(files, "__dlpack_device__"))


def byte_views(files: Iterable[ImageInput]) -> list[Source]:
    """Check each image of a call with `source_of`, in the caller's thread. Raises TypeError."""
    require_many(files)
    may_change = may_refill(files)
    return [  # bytes need none of the checks
        memoryview(file) if type(file) is bytes else source_of(file, index, may_change)
        for index, file in enumerate(files)
    ]
