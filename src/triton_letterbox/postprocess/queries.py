"""Readers for the DETR formats that give logits for every query.

The logits are filtered on their own device, and only those that may pass the threshold become
scores on the host.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess import shapes, values
from triton_letterbox.postprocess.candidates import (
    Candidates,
    as_float32,
    corners_on_canvas,
    no_candidates,
    to_host,
)
from triton_letterbox.postprocess.reading import Reading
from triton_letterbox.postprocess.shapes import FormatMismatch, Outputs

_TRANSFORMERS, _RF_DETR = ("logits", "pred_boxes"), ("labels", "dets")


def detr(outputs: Outputs, reading: Reading) -> Candidates:
    """Read softmax logits [N, Q, classes + 1], whose last class means no object.

    The boxes [N, Q, 4] are centre and size in canvas fractions. A query gives at most one box.
    """
    logits, boxes = _checked(shapes.named(outputs, _TRANSFORMERS), least_logits=2)
    if not logits.size:
        return no_candidates()
    # A class scores no more than it would with no-object as its only rival.
    lead = logits[..., :-1].max(axis=2) - logits[..., -1]
    image, query = (lead > _lowest_logit(reading)).nonzero()
    if not len(image):
        return no_candidates()
    rows = to_host(logits[image, query])
    classes = rows[:, :-1].argmax(axis=1)
    best = rows[np.arange(len(rows)), classes]
    scores = 1 / np.exp(rows - best[:, None]).sum(axis=1)
    return _candidates(boxes, image, query, scores, classes, reading.canvas)


def detr_sigmoid(outputs: Outputs, reading: Reading) -> Candidates:
    """Read sigmoid logits [N, Q, classes], where a query gives a box for each class that passes.

    The boxes [N, Q, 4] are centre and size in canvas fractions.
    """
    logits, boxes = _checked(shapes.named(outputs, _TRANSFORMERS, _RF_DETR), least_logits=1)
    flat = logits.ravel()
    (passed,) = (flat > _lowest_logit(reading)).nonzero()
    if not len(passed):
        return no_candidates()
    chosen = to_host(flat[passed]).astype(np.float64)
    scores = np.where(chosen < np.inf, 1 / (1 + np.exp(-chosen)), np.nan)
    image, query, classes = np.unravel_index(to_host(passed), logits.shape)
    return _candidates(boxes, image, query, scores, classes, reading.canvas)


def _checked(tensors: list[Any], least_logits: int) -> tuple[Any, NDArray[Any]]:
    logits, boxes = tensors
    if logits.ndim != 3 or logits.shape[2] < least_logits or boxes.shape != (*logits.shape[:2], 4):
        raise FormatMismatch("the shapes do not fit")
    shapes.require_floats(logits, boxes)
    boxes = to_host(boxes)
    if values.mostly_beyond(boxes, values.LARGEST_FRACTION):
        raise FormatMismatch("the boxes are not fractions of the canvas")
    return as_float32(logits), boxes


def _lowest_logit(reading: Reading) -> float:
    """Return a logit a little below the one that scores the lowest `confidence` of any image.

    The margin keeps rounding here from dropping a box that its score would keep.
    """
    lower = float(reading.confidence.min(initial=1)) * 0.999
    return math.log(lower / (1 - lower)) if lower else -math.inf


def _candidates(
    boxes: NDArray[Any],
    image: Any,
    query: Any,
    scores: NDArray[Any],
    classes: NDArray[np.intp],
    canvas_wh: tuple[int, int],
) -> Candidates:
    images = to_host(image)
    xyxy = corners_on_canvas(as_float32(boxes[images, to_host(query)]), canvas_wh)
    return Candidates(images, np.arange(len(images)), xyxy, as_float32(scores), classes)
