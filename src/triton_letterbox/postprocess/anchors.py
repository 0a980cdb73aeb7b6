"""Readers for the YOLO formats that score every anchor.

Their tensors are large, so they are filtered on their own device before a copy to the host.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess import listed, shapes, values
from triton_letterbox.postprocess.candidates import (
    Candidates,
    as_float32,
    corners,
    no_candidates,
    to_host,
)
from triton_letterbox.postprocess.shapes import FormatMismatch, Outputs

_LARGEST_UNDECODED = 8  # YOLOX's offsets are in cells, and its sizes are logarithms


def yolo(outputs: Outputs, canvas_wh: tuple[int, int], confidence: float) -> Candidates:
    """Read a tensor [N, 4 + classes, anchors] with boxes as centre and size in pixels.

    A tensor [N, K, 6] is read as an end-to-end export.
    """
    tensor = shapes.single_tensor(outputs)
    _, channels, anchors = tensor.shape
    if anchors == 6:
        return listed.end_to_end(tensor, canvas_wh, confidence)
    if channels < 5 or not shapes.holds_anchors(anchors, channels, canvas_wh):
        raise FormatMismatch("the shape does not fit")
    if not len(tensor):
        return no_candidates(len(tensor))
    if values.mostly_within(tensor[:, :4].transpose(0, 2, 1), values.LARGEST_FRACTION):
        raise FormatMismatch("the boxes are not in pixels")
    image, anchor = (_max_class_score(tensor[:, 4:]) > confidence).nonzero()
    if not len(image):
        return no_candidates(len(tensor))
    rows = as_float32(tensor[image, :, anchor])
    scores, classes = _best_score(rows[:, 4:]), to_host(rows[:, 4:].argmax(axis=1))
    xyxy = corners(to_host(rows[:, :4]))
    return Candidates(len(tensor), to_host(image), xyxy, scores, classes, need_nms=True)


def yolov5(outputs: Outputs, canvas_wh: tuple[int, int], confidence: float) -> Candidates:
    """Read a tensor [N, anchors, 5 + classes] with boxes as centre and size in pixels."""
    tensor = _with_objectness(outputs, canvas_wh)
    if tensor.shape[2] == 6 and not shapes.anchors_per_cell(tensor.shape[1], canvas_wh):
        _refuse_class_numbers(to_host(tensor[..., 5]))
    if values.mostly_within(tensor[..., :4], _LARGEST_UNDECODED):
        raise FormatMismatch("the boxes are not in pixels", "yolox")
    return _objectness_candidates(tensor, confidence, None)


def yolox(outputs: Outputs, canvas_wh: tuple[int, int], confidence: float) -> Candidates:
    """Read a tensor [N, anchors, 5 + classes] with boxes still relative to their grid cells."""
    tensor = _with_objectness(outputs, canvas_wh)
    if tensor.shape[1] != (anchors := shapes.cells(canvas_wh)):
        raise FormatMismatch(f"a canvas of {canvas_wh[0]} x {canvas_wh[1]} has {anchors} anchors")
    if values.mostly_beyond(tensor[..., :4], _LARGEST_UNDECODED):
        raise FormatMismatch("the boxes are already in pixels", "yolov5")
    return _objectness_candidates(tensor, confidence, canvas_wh)


def _max_class_score(scores: Any) -> Any:
    """Reduce scores [N, classes, anchors] to each anchor's highest, as float32 [N, anchors]."""
    if scores.dtype == np.float16:
        # NumPy is slow to compare halves, and positive ones are in the order of their bits.
        return as_float32(scores.view(np.int16).max(axis=1).view(np.float16))
    return as_float32(scores.max(axis=1))


def _with_objectness(outputs: Outputs, canvas_wh: tuple[int, int]) -> Any:
    tensor = shapes.single_tensor(outputs)
    _, anchors, channels = tensor.shape
    if channels < 6 or not shapes.holds_anchors(anchors, channels, canvas_wh):
        raise FormatMismatch("the shape does not fit")
    return tensor


def _refuse_class_numbers(column: NDArray[Any]) -> None:
    if (column == np.rint(column)).all() and np.isfinite(column).any():
        raise FormatMismatch("the last column holds class numbers")


def _objectness_candidates(
    tensor: Any, confidence: float, grid_wh: tuple[int, int] | None
) -> Candidates:
    """Return the anchors of [N, anchors, 5 + classes] whose objectness is above `confidence`.

    A score is objectness times class score, so that one column rules out most anchors. `grid_wh` is
    the canvas size if the boxes are YOLOX's offsets, and otherwise None.
    """
    image, anchor = (as_float32(tensor[..., 4]) > confidence).nonzero()
    if not len(image):
        return no_candidates(len(tensor))
    rows = as_float32(tensor[image, anchor])
    scores = _best_score(rows[:, 5:])
    # The product can tie two classes that differ in the last bit, and YOLOv5 takes the first.
    classes = to_host((rows[:, 5:] * rows[:, 4:5]).argmax(axis=1))
    fetched = to_host(rows[:, :5])
    cxcywh, objectness = fetched[:, :4], fetched[:, 4]
    values.require_scores(objectness)
    if grid_wh:
        cxcywh = _decoded(cxcywh, to_host(anchor), grid_wh)
    xyxy, scores = corners(cxcywh), scores * objectness
    return Candidates(len(tensor), to_host(image), xyxy, scores, classes, need_nms=True)


def _best_score(scores: Any) -> NDArray[np.float32]:
    """Return the highest of each row of class scores [K, classes], on the host.

    Raises FormatMismatch for a value outside 0 to 1, which reveals key points, angles or mask
    coefficients.
    """
    highest = to_host(scores.max(axis=1))
    values.require_scores(highest, shapes.OTHER_TASK)
    values.require_scores(to_host(scores.min(axis=1)), shapes.OTHER_TASK)
    return highest


def _decoded(
    offsets: NDArray[np.float32], anchors: NDArray[np.intp], canvas_wh: tuple[int, int]
) -> NDArray[np.float32]:
    """Convert YOLOX's offsets [K, 4] at these anchor indices to centre and size in pixels.

    Anchors are numbered along the rows of each grid, the finest grid first.
    """
    starts = np.cumsum([0] + [shapes.cells(canvas_wh, (stride,)) for stride in shapes.STRIDES])
    levels = starts.searchsorted(anchors, side="right") - 1
    strides = np.take(shapes.STRIDES, levels)
    row, column = np.divmod(anchors - starts[levels], canvas_wh[0] // strides)
    x, y, log_width, log_height = offsets.T.astype(np.float64)
    in_cells = np.stack([x + column, y + row, np.exp(log_width), np.exp(log_height)])
    return np.asarray(in_cells * strides, np.float32).T
