"""Readers for detectors that list their final boxes.

The lists are small, so they are copied to the host whole.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess import shapes, values
from triton_letterbox.postprocess.candidates import (
    Candidates,
    as_float32,
    corners_on_canvas,
    to_host,
)
from triton_letterbox.postprocess.shapes import FormatMismatch, Outputs


def end_to_end(tensor: Any, canvas_wh: tuple[int, int], confidence: float) -> Candidates:
    """Read a YOLO tensor [N, K, 6] of x1, y1, x2, y2 in pixels, score and class."""
    rows = _rows_of_six(tensor, canvas_wh)
    if values.mostly_within(rows[..., :4], values.LARGEST_FRACTION):
        raise FormatMismatch("the boxes are not in pixels", "ultralytics_rtdetr")
    return _above(rows[..., :4], rows[..., 4], rows[..., 5], confidence)


def ultralytics_rtdetr(
    outputs: Outputs, canvas_wh: tuple[int, int], confidence: float
) -> Candidates:
    """Read a tensor [N, K, 6] of centre and size in canvas fractions, score and class."""
    rows = _rows_of_six(shapes.single_tensor(outputs), canvas_wh)
    if values.mostly_beyond(rows[..., :4], values.LARGEST_FRACTION):
        raise FormatMismatch("the boxes are not fractions of the canvas", "yolo")
    found = _above(rows[..., :4], rows[..., 4], rows[..., 5], confidence)
    return found._replace(xyxy=corners_on_canvas(found.xyxy, canvas_wh))


def rtdetr(outputs: Outputs, canvas_wh: tuple[int, int], confidence: float) -> Candidates:
    """Read `labels` [N, K], `scores` [N, K], and `boxes` [N, K, 4] as corners in pixels."""
    labels, boxes, scores = shapes.named(outputs, ("labels", "boxes", "scores"))
    if scores.ndim != 2 or labels.shape != scores.shape or boxes.shape != (*scores.shape, 4):
        raise FormatMismatch("the shapes do not fit")
    shapes.require_floats(boxes, scores)
    labels, boxes, scores = to_host(labels), to_host(boxes), to_host(scores)
    values.require_whole(labels)
    if values.mostly_within(boxes, values.LARGEST_FRACTION):
        raise FormatMismatch("the boxes are not in pixels")
    return _above(boxes, as_float32(scores), labels, confidence)


def _rows_of_six(tensor: Any, canvas_wh: tuple[int, int]) -> NDArray[np.float32]:
    if tensor.shape[2] != 6:
        raise FormatMismatch("the last dimension is not 6")
    if shapes.anchors_per_cell(tensor.shape[1], canvas_wh) == 3:
        raise FormatMismatch("there is a row for every anchor", "yolov5")
    rows: NDArray[np.float32] = as_float32(to_host(tensor))
    values.require_whole(rows[..., 5], "yolov5 or yolox, with one class")
    return rows


def _above(
    boxes: NDArray[Any], scores: NDArray[np.float32], classes: NDArray[Any], confidence: float
) -> Candidates:
    at = np.divmod(np.flatnonzero((scores > confidence) & np.isfinite(classes)), scores.shape[1])
    scores, classes = scores[at], classes[at].astype(np.float64)
    values.require_scores(scores)
    if len(wrong := classes[(classes < 0) | (classes >= 2**31)]):
        raise FormatMismatch(f"a class is {wrong[0]:g}, which is no index")
    return Candidates(len(boxes), at[0], as_float32(boxes[at]), scores, classes)
