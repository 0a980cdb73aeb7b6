"""From a segmentation model's prototypes to masks at the source's size, as COCO's RLE.

A mask is where a weighted sum of the prototypes is positive once it is enlarged to the source. As
in Ultralytics, it is enlarged in two bilinear steps: first to a grid on which the padding ends at a
whole cell, and from there to the source.

No mask is ever made at the source's size. COCO's runs go down the columns, so the sums are enlarged
only across, and each change of sign down a column is then traced to its row of the source.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Size
from triton_letterbox.core.masks import encode
from triton_letterbox.postprocess import kernels
from triton_letterbox.postprocess.candidates import Candidates, to_host
from triton_letterbox.postprocess.reading import Sources

_CELLS_AT_ONCE = 1 << 22  # bounds the memory for the sums, on the GPU and on the host


class _Axis(NamedTuple):
    """How one image's columns, or its rows, sample the prototypes by way of the grid.

    Attributes:
        shown: the first pixel of the source that is on the canvas, and the one after the last.
        positions: where each pixel of the source lies on the grid.
        cells, weights: for each line of the grid and one more, the cell at or before it, and the
            share of the cell after that.
        factor: the lines of the grid for each cell.
        length: the number of cells.
    """

    shown: tuple[int, int]
    positions: NDArray[np.float64]
    cells: NDArray[np.intp]
    weights: NDArray[np.float32]
    factor: int
    length: int

    def pixels(self, start: float, stop: float) -> range:
        """Return the pixels on the canvas from `start` up to `stop`."""
        return range(max(math.ceil(start), self.shown[0]), min(math.ceil(stop), self.shown[1]))

    def lines(self, pixels: range) -> slice:
        """Return the lines of the grid that these pixels sample."""
        return slice(int(self.positions[pixels[0]]), int(self.positions[pixels[-1]]) + 2)

    def window(self, pixels: range) -> tuple[int, int]:
        """Return the first cell that these pixels sample, and the one after the last."""
        lines = self.lines(pixels)
        return self.cells[lines.start], min(self.cells[lines.stop - 1] + 2, self.length)


class _Part(NamedTuple):
    """The pixels of one box, and the cells that they sample: left, top, right and bottom."""

    place: int  # among the boxes
    image: int
    columns: range
    rows: range
    window: tuple[int, int, int, int]

    @property
    def shape(self) -> tuple[int, int]:
        left, top, right, bottom = self.window
        return bottom - top, right - left


def masks_of(
    found: Candidates, xyxy: NDArray[np.float32], prototypes: Any, canvas: Size, sources: Sources
) -> list[str | None]:
    """Return the RLE of each box's mask, or None if that is empty.

    `xyxy` has the boxes in source pixels, and `prototypes` is [N, E, height, width].
    """
    cells = prototypes.shape[3], prototypes.shape[2]
    axes = {
        image: _axes(canvas, cells, *(each[image].tolist() for each in sources))
        for image in np.unique(found.images).tolist()
    }
    rles: list[str | None] = [None] * len(xyxy)
    groups: list[list[_Part]] = []
    room = 0
    for place, (image, (x1, y1, x2, y2)) in enumerate(
        zip(found.images.tolist(), xyxy.tolist(), strict=True)
    ):
        across, down = axes[image]
        if (columns := across.pixels(x1, x2)) and (rows := down.pixels(y1, y2)):
            (left, right), (top, bottom) = across.window(columns), down.window(rows)
            if room <= 0:
                groups.append([])
                room = _CELLS_AT_ONCE
            groups[-1].append(_Part(place, image, columns, rows, (left, top, right, bottom)))
            room -= (right - left) * (bottom - top)
    on_gpu = kernels.can_read(prototypes)
    combine, prototypes = (_on_gpu, prototypes) if on_gpu else (_on_host, to_host(prototypes))
    for parts in groups:
        assert found.extras is not None
        coefficients = found.extras[[part.place for part in parts]]
        for part, logits in zip(parts, combine(prototypes, coefficients, parts), strict=True):
            across, down = axes[part.image]
            edges = _edges(logits, part, across, down)
            if len(edges):
                pixels = len(across.positions) * len(down.positions)
                rles[part.place] = encode(edges[: len(edges) - (edges[-1] == pixels)], pixels)
    return rles


def _axes(
    canvas: Size, cells: Size, shift: list[float], scale: list[float], size: list[int]
) -> tuple[_Axis, _Axis]:
    """Return how an image samples the prototypes across and down."""
    extents = [each * side for each, side in zip(scale, size, strict=True)]
    # An extent is a whole number of pixels, but for the float32 rounding of its scale.
    extents = [round(each) if abs(each - round(each)) < 0.01 else each for each in extents]
    cell = max(canvas[0] // cells[0], 1)
    factor = cell // math.gcd(cell, *map(round, (*shift, *extents)))
    across, down = (
        _axis(*each, factor) for each in zip(canvas, cells, shift, extents, size, strict=True)
    )
    return across, down


def _axis(side: int, length: int, shift: float, extent: float, pixels: int, factor: int) -> _Axis:
    centres = shift + (np.arange(pixels) + 0.5) * (extent / pixels)  # on the canvas
    first, stop = centres.searchsorted((0, side)).tolist()
    lines = length * factor
    density = lines / side
    lowest = min(max(round(shift * density), 0), lines - 1)
    highest = max(min(round((shift + extent) * density), lines) - 1, lowest)
    positions = (centres * density - 0.5).clip(lowest, highest)
    weights, cells = np.modf(((np.arange(lines + 1) + 0.5) / factor - 0.5).clip(0, length - 1))
    return _Axis(
        (first, stop), positions, cells.astype(np.intp), weights.astype(np.float32), factor, length
    )


def _on_host(
    prototypes: NDArray[Any], coefficients: NDArray[np.float32], parts: list[_Part]
) -> list[NDArray[np.float32]]:
    """Return each part's weighted sum of the prototypes in its window. Parts come by image."""
    sums, image = [], None
    for part, weights in zip(parts, coefficients.astype(np.float64), strict=True):
        if part.image != image:
            image, planes = part.image, prototypes[part.image].astype(np.float64)
        left, top, right, bottom = part.window
        window = planes[:, top:bottom, left:right]
        sums.append(np.einsum("c,chw->hw", weights, window).astype(np.float32))
    return sums


def _on_gpu(
    prototypes: Any, coefficients: NDArray[np.float32], parts: list[_Part]
) -> list[NDArray[np.float32]]:
    """Return what `_on_host` does. Only the sums leave the GPU."""
    sizes = np.array([math.prod(part.shape) for part in parts], np.int64)
    starts = sizes.cumsum() - sizes
    windows = np.array([(part.image, *part.window) for part in parts], np.int32)
    exchange = kernels.Exchange(
        prototypes,
        up={"windows": windows, "starts": starts, "coefficients": coefficients},
        down={"logits": ((int(sizes.sum()),), np.float32)},
    )
    image, channel, row, column = prototypes.strides
    parameter = kernels.COMBINE.pack(
        **exchange.addresses,
        prototypes=prototypes.data.ptr,
        image_stride=image,
        channel_stride=channel,
        row_stride=row,
        column_stride=column,
        channels=prototypes.shape[1],
        is_half=prototypes.dtype == np.float16,
    )
    exchange.launch("combine", int(sizes.max()), len(parts), parameter)
    (logits,) = exchange.fetch("logits")
    sums = np.split(logits, starts[1:])
    return [each.reshape(part.shape) for each, part in zip(sums, parts, strict=True)]


def _between(lines: NDArray[np.float32], before: NDArray[np.intp], weights: NDArray[Any]) -> Any:
    """Interpolate from each of `lines[before]` towards the next line. The last has no next."""
    first, result = lines.take(before, axis=0), lines.take(before + 1, axis=0, mode="clip")
    result -= first
    result *= weights[:, None]
    result += first
    return result


def _edges(
    logits: NDArray[np.float32], part: _Part, across: _Axis, down: _Axis
) -> NDArray[np.int64]:
    """Return where a mask changes, as `encode` takes that. The last may be the image's end."""
    left, top, _, _ = part.window
    if not np.isfinite(logits).all():
        return np.empty(0, np.int64)
    lines = across.lines(part.columns)
    on_grid = _between(logits.T, across.cells[lines] - left, across.weights[lines])
    weights, before = np.modf(across.positions[part.columns.start : part.columns.stop])
    columns = _between(on_grid, before.astype(np.intp) - lines.start, weights.astype(np.float32))

    # There is background above and below each column, so its changes come in pairs.
    count, length = columns.shape
    inside = np.zeros((count, length + 2), bool)
    np.greater(columns, 0, out=inside[:, 1:-1])
    column, below = np.divmod(np.flatnonzero(inside[:, 1:] != inside[:, :-1]), length + 1)
    if not len(column):
        return np.empty(0, np.int64)
    row = np.where(below, part.rows.stop, part.rows.start)
    (inner,) = ((below > 0) & (below < length)).nonzero()
    row[inner] = _rows_of_changes(columns, column[inner], below[inner], top, down, part.rows)

    # Changes at the same pixel cancel, as do a column's end and the next column's start.
    edges = (column + part.columns.start) * len(down.positions) + row
    np.maximum.accumulate(edges, out=edges)  # rounding must not turn two close changes round
    (firsts,) = np.concatenate([[True], edges[1:] != edges[:-1], [True]]).nonzero()
    return np.asarray(edges[firsts[:-1][(firsts[1:] - firsts[:-1]) % 2 == 1]], np.int64)


def _rows_of_changes(
    columns: NDArray[np.float32],
    column: NDArray[np.intp],
    below: NDArray[np.intp],
    top: int,
    down: _Axis,
    rows: range,
) -> NDArray[np.intp]:
    """Return the first row of the source after each change of sign, within `rows`.

    A change lies between the cells `below - 1` and `below` of one of `columns`, which begin at the
    cell `top`. It falls between two lines of the grid, where the enlarged sum is linear.
    Where a peak is too thin to reach either line, both of its changes get the same row.
    """
    flat, length = columns.ravel(), columns.shape[1]
    starts = column * length
    above = flat[starts + below - 1].astype(np.float64)
    crossing = top + below - 1 + above / (above - flat[starts + below])
    line = ((crossing + 0.5) * down.factor - 0.5).astype(np.intp)

    def value_at(lines: NDArray[np.intp]) -> NDArray[np.float64]:
        cells = down.cells[lines] - top
        first = flat[starts + cells.clip(0, length - 1)].astype(np.float64)
        second = flat[starts + np.minimum(cells + 1, length - 1)]
        return np.asarray(first + (second - first) * down.weights[lines])

    first, second = value_at(line), value_at(line + 1)
    position = line + np.fmin(np.fmax(first / (first - second), 0), 1)
    # A pixel exactly on the change has a sum of 0, and so is background.
    begins_after = (second > 0) & ((first != 0) | (above <= 0))
    position = np.where(begins_after, np.nextafter(position, np.inf), position)
    return down.positions[rows.start : rows.stop].searchsorted(position) + rows.start
