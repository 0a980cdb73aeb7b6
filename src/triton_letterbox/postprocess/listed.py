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
from triton_letterbox.postprocess.reading import Reading
from triton_letterbox.postprocess.shapes import FormatMismatch, Outputs


def end_to_end(tensor: Any, reading: Reading) -> Candidates:
    """Read a YOLO tensor [N, K, 6 + extras] of a box in pixels, a score and a class."""
    rows = _final_rows(tensor, reading.canvas)
    if values.mostly_within(rows[..., :4], values.LARGEST_FRACTION):
        raise FormatMismatch("the boxes are not in pixels", "ultralytics_rtdetr")
    found = _above(rows[..., :4], rows[..., 4], rows[..., 5], reading)
    if rows.shape[2] == 6:
        return found
    return found._replace(extras=rows[found.images, found.places, 6:])


def ultralytics_rtdetr(outputs: Outputs, reading: Reading) -> Candidates:
    """Read a tensor [N, K, 6] of centre and size in canvas fractions, score and class."""
    tensor = shapes.single_tensor(outputs)
    if tensor.shape[2] != 6:
        raise FormatMismatch("the last dimension is not 6")
    rows = _final_rows(tensor, reading.canvas)
    if values.mostly_beyond(rows[..., :4], values.LARGEST_FRACTION):
        raise FormatMismatch("the boxes are not fractions of the canvas", "yolo")
    found = _above(rows[..., :4], rows[..., 4], rows[..., 5], reading)
    return found._replace(boxes=corners_on_canvas(found.boxes, reading.canvas))


def rtdetr(outputs: Outputs, reading: Reading) -> Candidates:
    """Read `labels` [N, K], `scores` [N, K], and `boxes` [N, K, 4] as corners in pixels."""
    labels, boxes, scores = shapes.named(outputs, ("labels", "boxes", "scores"))
    _require_lists(boxes, scores, labels)
    return _in_pixels(to_host(boxes), to_host(scores), to_host(labels), reading)


def efficient_nms(outputs: Outputs, reading: Reading) -> Candidates:
    """Read a count [N, 1], corners in pixels [N, K, 4], scores [N, K] and classes [N, K].

    The rows after an image's count may hold anything.
    """
    count, boxes, scores, classes = shapes.named(outputs, *shapes.EFFICIENT_NMS)
    _require_lists(boxes, scores, classes)
    if count.shape not in (scores.shape[:1], (len(scores), 1)):
        raise FormatMismatch("the shapes do not fit")
    count = to_host(count).reshape(-1, 1)
    if len(wrong := count[~((count >= 0) & (count <= scores.shape[1]))]):
        raise FormatMismatch(f"a count is {wrong[0]:g}, and there are {scores.shape[1]} rows")
    valid = np.arange(scores.shape[1]) < count
    boxes = np.where(valid[..., None], to_host(boxes), 0)
    scores, classes = (np.where(valid, to_host(each), 0) for each in (scores, classes))
    return _in_pixels(boxes, scores, classes, reading)


def mmdeploy(outputs: Outputs, reading: Reading) -> Candidates:
    """Read `dets` [N, K, 5] as corners in pixels and a score, and `labels` [N, K]."""
    dets, labels = shapes.named(outputs, ("dets", "labels"))
    if labels.ndim != 2 or dets.shape != (*labels.shape, 5):
        raise FormatMismatch("the shapes do not fit")
    shapes.require_floats(dets)
    dets = to_host(dets)
    return _in_pixels(dets[..., :4], dets[..., 4], to_host(labels), reading)


def _require_lists(boxes: Any, scores: Any, classes: Any) -> None:
    if scores.ndim != 2 or classes.shape != scores.shape or boxes.shape != (*scores.shape, 4):
        raise FormatMismatch("the shapes do not fit")
    shapes.require_floats(boxes, scores)


def _in_pixels(
    boxes: NDArray[Any], scores: NDArray[Any], classes: NDArray[Any], reading: Reading
) -> Candidates:
    values.require_whole(classes)
    if values.mostly_within(boxes, values.LARGEST_FRACTION) or values.all_fractions(boxes):
        raise FormatMismatch("the boxes are not in pixels")
    return _above(boxes, as_float32(scores), classes, reading)


def _final_rows(tensor: Any, canvas_wh: tuple[int, int]) -> NDArray[np.float32]:
    if shapes.anchors_per_cell(tensor.shape[1], canvas_wh) == 3:
        raise FormatMismatch("there is a row for every anchor", "yolov5")
    rows: NDArray[np.float32] = as_float32(to_host(tensor))
    values.require_whole(
        rows[..., 5], "yolov5 or yolox" + ", with one class" * (rows.shape[2] == 6)
    )
    return rows


def _above(
    boxes: NDArray[Any], scores: NDArray[np.float32], classes: NDArray[Any], reading: Reading
) -> Candidates:
    passes = (scores > reading.confidence[:, None]) & (scores < np.inf)
    at = (passes & np.isfinite(classes)).nonzero()
    scores, classes = scores[at], classes[at].astype(np.float64)
    values.require_scores(scores)
    if len(wrong := classes[(classes < 0) | (classes >= 2**31)]):
        raise FormatMismatch(f"a class is {wrong[0]:g}, which is no index")
    return Candidates(at[0], at[1], as_float32(boxes[at]), scores, classes.astype(np.intp))
