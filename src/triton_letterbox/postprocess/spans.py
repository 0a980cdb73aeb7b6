"""Where the pixels of a batch's boxes sample the prototypes of a segmentation model.

As in Ultralytics, the cells of the prototypes are enlarged in two bilinear steps: first to a grid
on which the padding ends at a whole line, and from there to the source's pixels.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Size
from triton_letterbox.postprocess.reading import Sources


class Span(NamedTuple):
    """The columns or the rows of a box. trace.cu has the same, with the same arithmetic.

    Each field is a number for one span, or an array [K, 2] for K boxes, across and then down.

    Attributes:
        shift, step: where the source begins on the canvas, and the size of its pixels there.
        density: the lines of the grid for each pixel of the canvas.
        lowest, highest: the first and the last line of the grid that is not padding.
        factor: the lines of the grid for each cell.
        cells, pixels: the length of the prototypes, and of the source.
        start, stop: the box's first pixel that is on the canvas, and the one after its last.
        first_cell, stop_cell: the first cell that those sample, and the one after the last.
    """

    shift: Any
    step: Any
    density: Any
    lowest: Any
    highest: Any
    factor: Any
    cells: Any
    pixels: Any
    start: Any
    stop: Any
    first_cell: Any
    stop_cell: Any

    def positions(self, pixels: NDArray[Any]) -> Any:
        """Return where these pixels of the source lie on the grid."""
        on_grid = _centres(self.shift, self.step, pixels) * self.density - 0.5
        return np.minimum(np.maximum(on_grid, self.lowest), self.highest)

    def cells_at(self, lines: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Return the cell at or before each line of the grid, and the share of the next cell."""
        position = np.minimum(np.maximum((lines + 0.5) / self.factor - 0.5, 0), self.cells - 1)
        cells = position.astype(np.intp)
        return cells, (position - cells).astype(np.float32)

    def take(self, indices: NDArray[np.intp]) -> "Span":
        """Return the spans of the boxes at `indices`."""
        return Span._make(field.take(indices, axis=0) for field in self)


def spans_of(
    xyxy: NDArray[np.float32], images: NDArray[np.intp], canvas: Size, cells: Size, sources: Sources
) -> Span:
    """Return the spans of boxes [K, 4] in source pixels. One without a pixel has start >= stop."""
    whole = _whole_images(canvas, cells, sources).take(images)
    ends = np.ceil(xyxy).astype(np.intp)
    start, stop = np.maximum(ends[:, :2], whole.start), np.minimum(ends[:, 2:], whole.stop)
    first, _ = whole.cells_at(np.floor(whole.positions(start)))
    last, _ = whole.cells_at(np.floor(whole.positions(stop - 1)) + 1)
    return whole._replace(
        start=start, stop=stop, first_cell=first, stop_cell=np.minimum(last + 2, whole.cells)
    )


def _whole_images(canvas: Size, cells: Size, sources: Sources) -> Span:
    """Return the spans [N, 2] of all that is on the canvas of each image, with all the cells."""
    shift, pixels = sources.shift.astype(np.float64), sources.source_size.astype(np.intp)
    extent = sources.scale.astype(np.float64) * pixels
    # An extent is a whole number of pixels, but for the float32 rounding of its scale.
    extent = np.where(abs(extent - np.rint(extent)) < 0.01, np.rint(extent), extent)
    cell = max(canvas[0] // cells[0], 1)
    whole_numbers = np.rint(np.hstack([shift, extent])).astype(np.intp)
    factor = cell // np.gcd(np.gcd.reduce(whole_numbers, axis=1), cell).repeat(2).reshape(-1, 2)
    counts = np.full_like(pixels, cells)
    lines, step = factor * counts, extent / pixels
    density = lines / canvas
    lowest = np.minimum(np.maximum(np.rint(shift * density), 0), lines - 1)
    highest = np.maximum(np.minimum(np.rint((shift + extent) * density), lines) - 1, lowest)

    # Find the first pixel whose centre is at or past each edge. Rounding may put a guess one off.
    edges = np.array([[(0, 0)], [canvas]])
    guess = np.ceil((edges - shift) / step - 0.5).astype(np.intp)
    guess -= _centres(shift, step, guess - 1) >= edges
    guess += _centres(shift, step, guess) < edges
    start, stop = np.minimum(np.maximum(guess, 0), pixels)
    grid = shift, step, density, lowest, highest, factor
    return Span(*grid, counts, pixels, start, stop, np.zeros_like(counts), counts)


def _centres(shift: Any, step: Any, pixels: NDArray[Any]) -> Any:
    """Return where these pixels of the source lie on the canvas."""
    return shift + (pixels + 0.5) * step
