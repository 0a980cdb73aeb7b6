"""What to render: which part of which picture goes where in the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triton_letterbox.core.geometry import Placement, Size
from triton_letterbox.core.warping import Inverse


@dataclass(slots=True)
class View:
    """A rectangle of one picture, resized onto the canvas of one output row.

    A letterbox is one view of a whole picture. The filter sees nothing outside the rectangle.

    Attributes:
        image: the index of the picture's file in the batch.
        placement: the rectangle's size in source pixels, and where it lands on the canvas.
        row: the row of the outputs to fill.
        source_left, source_top: the rectangle's corner in the upright picture. The rectangle must
            lie inside the picture.
    """

    image: int
    placement: Placement
    row: int
    source_left: int = 0
    source_top: int = 0


@dataclass(slots=True)
class Warp:
    """An affine map of one picture onto the whole canvas of one output row.

    Attributes:
        image, row: as in `View`.
        inverse: the map from the canvas to the upright picture, or None for a row of padding.
    """

    image: int
    inverse: Inverse | None
    row: int


class Frame(NamedTuple):
    """The canvas of one output row under `stride`, where rows differ in size.

    `start` is the number of canvas pixels that come before this row in each output array.
    """

    width: int
    height: int
    start: int

    @property
    def size(self) -> Size:
        return self.width, self.height


def frames_of(sizes: Sequence[Size]) -> list[Frame]:
    """Lay out one frame for each canvas size.

    Rows of the same size lie together and in order, so that any run of them is one tensor.
    """
    frames, start = {}, 0
    for row in sorted(range(len(sizes)), key=sizes.__getitem__):
        width, height = sizes[row]
        frames[row] = Frame(width, height, start)
        start += width * height
    return [frames[row] for row in range(len(sizes))]
