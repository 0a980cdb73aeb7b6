"""From a segmentation model's prototypes to masks at the source's size, as COCO's RLE.

A mask is where its logits, a weighted sum of the prototypes, are positive once they are enlarged to
the source. No mask is ever made at that size. COCO's runs go down the columns, so the logits are
enlarged only across, and each change of sign down a column is then traced to its row of the source.

NumPy's arrays are traced here, and CuPy's by the kernels in trace.cu, with the same result.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Size
from triton_letterbox.core.masks import encode
from triton_letterbox.postprocess import gpu_masks, kernels
from triton_letterbox.postprocess.candidates import Candidates, to_host
from triton_letterbox.postprocess.reading import Sources
from triton_letterbox.postprocess.spans import Span, spans_of

_MASKS_AT_ONCE = 64


def masks_of(
    found: Candidates, xyxy: NDArray[np.float32], prototypes: Any, canvas: Size, sources: Sources
) -> tuple[NDArray[np.intp], list[str]]:
    """Return the indices of the boxes whose masks are not empty, and the RLE of those masks.

    `xyxy` has the boxes in source pixels, and `prototypes` is [N, E, height, width].
    """
    cells = prototypes.shape[3], prototypes.shape[2]
    spans = spans_of(xyxy, found.images, canvas, cells, sources)
    (places,) = (spans.start < spans.stop).all(axis=1).nonzero()
    if not len(places):
        return places, []
    if len(places) < len(xyxy):
        found, spans = found.take(places), spans.take(places)
    assert found.extras is not None
    trace = gpu_masks.trace if kernels.can_read(prototypes) else _trace
    rles = [*trace(prototypes, found.images, found.extras, spans)]
    return places[np.fromiter(map(bool, rles), bool)], [*filter(None, rles)]


def _trace(
    prototypes: Any, images: NDArray[np.intp], coefficients: NDArray[np.float32], spans: Span
) -> Iterator[str]:
    """Yield the RLE of each mask, or "" for an empty one. The masks come by image."""
    logits = _logits(to_host(prototypes), images, coefficients, spans)
    across, down = (map(Span, *(field[:, axis].tolist() for field in spans)) for axis in range(2))
    masks = zip(logits, across, down, strict=True)
    # Making several masks' logits in a row keeps the prototypes in the processor's cache.
    while some := [*itertools.islice(masks, _MASKS_AT_ONCE)]:
        yield from itertools.starmap(_rle, some)


def _logits(
    prototypes: NDArray[Any],
    images: NDArray[np.intp],
    coefficients: NDArray[np.float32],
    spans: Span,
) -> Iterator[NDArray[np.float32]]:
    """Yield each mask's weighted sum of the prototypes, in the cells that its box samples."""
    windows, current = np.column_stack([images, spans.first_cell, spans.stop_cell]).tolist(), None
    for (image, left, top, right, bottom), weights in zip(windows, coefficients, strict=True):
        if image != current:
            current, planes = image, prototypes[image].astype(np.float64)
        window = planes[:, top:bottom, left:right]
        yield np.einsum("c,chw->hw", weights.astype(np.float64), window).astype(np.float32)


def _rle(logits: NDArray[np.float32], across: Span, down: Span) -> str:
    edges, pixels = _edges(logits, across, down), across.pixels * down.pixels
    return encode(edges[: len(edges) - (edges[-1] == pixels)], pixels) if len(edges) else ""


def _between(lines: NDArray[np.float32], before: NDArray[np.intp], weights: NDArray[Any]) -> Any:
    """Interpolate from each of `lines[before]` towards the next line. The last has no next."""
    first, result = lines.take(before, axis=0), lines.take(before + 1, axis=0, mode="clip")
    result -= first
    result *= weights[:, None]
    result += first
    return result


def _edges(logits: NDArray[np.float32], across: Span, down: Span) -> NDArray[np.int64]:
    """Return where a mask changes, as `encode` takes that. The last may be the image's end."""
    if not float(abs(logits).max()) < kernels.LARGEST_LOGIT:
        return np.empty(0, np.int64)
    positions = across.positions(np.arange(across.start, across.stop))
    before = positions.astype(np.intp)
    cells, weights = across.cells_at(np.arange(before[0], before[-1] + 2))
    on_grid = _between(logits.T, cells - across.first_cell, weights)
    columns = _between(on_grid, before - before[0], (positions - before).astype(np.float32))

    # There is background above and below each column, so its changes come in pairs.
    count, length = columns.shape
    inside = np.zeros((count, length + 2), bool)
    np.greater(columns, 0, out=inside[:, 1:-1])
    column, below = np.divmod(np.flatnonzero(inside[:, 1:] != inside[:, :-1]), length + 1)
    if not len(column):
        return np.empty(0, np.int64)
    row = np.where(below, down.stop, down.start)
    (inner,) = ((below > 0) & (below < length)).nonzero()
    row[inner] = _rows_of_changes(columns, column[inner], below[inner], down)

    # Changes at the same pixel cancel, as do a column's end and the next column's start.
    edges = (column + across.start) * down.pixels + row
    np.maximum.accumulate(edges, out=edges)  # rounding must not turn two close changes round
    (firsts,) = np.concatenate([[True], edges[1:] != edges[:-1], [True]]).nonzero()
    return np.asarray(edges[firsts[:-1][(firsts[1:] - firsts[:-1]) % 2 == 1]], np.int64)


def _rows_of_changes(
    columns: NDArray[np.float32], column: NDArray[np.intp], below: NDArray[np.intp], down: Span
) -> NDArray[np.intp]:
    """Return the first row of the source after each change of sign, within the box.

    A change lies between the cells `below - 1` and `below` of one of `columns`, which begin at the
    box's first cell. It falls between two lines of the grid, where the enlarged logits are linear.
    Where a peak is too thin to reach either line, both of its changes get the same row.
    """
    flat, length = columns.ravel(), columns.shape[1]
    starts = column * length
    above = flat[starts + below - 1].astype(np.float64)
    crossing = down.first_cell + below - 1 + above / (above - flat[starts + below])
    line = ((crossing + 0.5) * down.factor - 0.5).astype(np.intp)
    all_cells, weights = down.cells_at(np.arange(down.stop_cell * down.factor + 1))

    def value_at(lines: NDArray[np.intp]) -> NDArray[np.float64]:
        cells = all_cells[lines] - down.first_cell
        first = flat[starts + cells.clip(0, length - 1)].astype(np.float64)
        second = flat[starts + np.minimum(cells + 1, length - 1)]
        return np.asarray(first + (second - first) * weights[lines])

    first, second = value_at(line), value_at(line + 1)
    position = line + np.fmin(np.fmax(first / (first - second), 0), 1)
    # A pixel exactly on the change has a logit of 0, and so is background.
    begins_after = (second > 0) & ((first != 0) | (above <= 0))
    position = np.where(begins_after, np.nextafter(position, np.inf), position)
    rows = down.positions(np.arange(down.start, down.stop))
    return np.asarray(rows.searchsorted(position) + down.start)
