"""Turning a detector's output tensors into boxes on the canvas.

`read` is the entry point. In shapes, N is the batch size, Q the number of queries and K a number of
boxes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.postprocess import anchors, listed, nms, queries, shapes
from triton_letterbox.postprocess.candidates import Candidates, PaddedDetections
from triton_letterbox.postprocess.shapes import Outputs

__all__ = ["FORMATS", "PaddedDetections", "read", "wants_gpu_outputs", "warm_up"]


def wants_gpu_outputs(format: str) -> bool:
    """Return whether a format's outputs are large, and so are best left on the GPU for `read`."""
    return format in ("yolo", "yolov5", "yolox")


def warm_up(settings: DetectSettings, gpu: Gpu | None) -> None:
    """Compile what `read` needs for outputs on `gpu`. Raises SetupError."""


class Format(NamedTuple):
    """How to read one family of detectors.

    `candidates(outputs, canvas_wh, confidence)` returns the boxes that may pass the threshold, or
    raises FormatMismatch. `expects` describes the format's tensors for error messages.
    """

    candidates: Callable[[Outputs, tuple[int, int], float], Candidates]
    expects: str


FORMATS = {
    "yolo": Format(anchors.yolo, "one tensor [N, 4 + classes, anchors] or [N, K, 6] in pixels"),
    "yolov5": Format(anchors.yolov5, "one tensor [N, anchors, 5 + classes] in pixels"),
    "yolox": Format(anchors.yolox, "one tensor [N, anchors, 5 + classes], not decoded"),
    "detr": Format(queries.detr, "'logits' [N, Q, classes + 1] and 'pred_boxes' [N, Q, 4]"),
    "detr_sigmoid": Format(
        queries.detr_sigmoid,
        "'logits' [N, Q, classes] and 'pred_boxes' [N, Q, 4], or the same as 'labels' and 'dets'",
    ),
    "rtdetr": Format(listed.rtdetr, "'labels' [N, K], 'boxes' [N, K, 4] and 'scores' [N, K]"),
    "ultralytics_rtdetr": Format(listed.ultralytics_rtdetr, "one tensor [N, K, 6] in fractions"),
}


def read(
    format: str,
    outputs: Outputs,
    canvas_wh: tuple[int, int],
    *,
    confidence: float,
    iou: float,
    max_detections: int,
) -> PaddedDetections:
    """Return each image's detections that score above `confidence`, in canvas pixels.

    `outputs` holds the detector's NumPy or CuPy arrays by name.

    Equal scores keep the detector's order, and a box with a NaN or an infinity is left out.
    `iou` matters only where the format needs NMS. Raises ValueError if the outputs do not fit.
    """
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    for name, value in ("confidence", confidence), ("iou", iou):
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be from 0 to 1, not {value}")
    if max_detections < 1:
        raise ValueError(f"max_detections must be at least 1, not {max_detections}")
    # NumPy 1 and 2 compare an array with one of their own scalars at different precisions.
    confidence, iou = float(confidence), float(iou)
    with np.errstate(all="ignore"):
        try:
            found = FORMATS[format].candidates(outputs, canvas_wh, confidence)
        except shapes.FormatMismatch as mismatch:
            raise ValueError(_explain(mismatch, format, outputs, canvas_wh)) from None
        if len(found.images):
            found = found.ranked(confidence)
            if found.need_nms:
                found = nms.suppress(found, iou, max_detections)
    return found.padded(max_detections)


def _explain(
    mismatch: shapes.FormatMismatch, format: str, outputs: Outputs, canvas_wh: tuple[int, int]
) -> str:
    likely = mismatch.likely or shapes.likely_format(outputs, canvas_wh)
    hint = f"; this looks like {likely}" if likely and format not in likely.split() else ""
    return (
        f"format {format} expects {FORMATS[format].expects}, "
        f"but got {shapes.describe(outputs)}: {mismatch}{hint}"
    )
