"""The formats of detectors' outputs, and the detections on the canvas that each gives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Size
from triton_letterbox.core.selection import Selection
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.postprocess import (
    anchors,
    classifier,
    faces,
    kernels,
    listed,
    nms,
    oriented,
    queries,
    shapes,
)
from triton_letterbox.postprocess.candidates import Candidates
from triton_letterbox.postprocess.reading import Reading
from triton_letterbox.postprocess.shapes import Outputs


class Format(NamedTuple):
    """How to read one family of detectors.

    Attributes:
        candidates: returns the boxes that may be wanted, or raises FormatMismatch.
        expects: describes the format's tensors for error messages.
        is_large: whether its tensors take megabytes, so that our kernels sift them on the GPU.
        suppression: its kind of NMS, where the detector leaves duplicates.
        is_inclusive: whether a score that equals `confidence` passes.
    """

    candidates: Callable[[Outputs, Reading], Candidates]
    expects: str
    is_large: bool = False
    suppression: nms.Method = nms.greedy
    is_inclusive: bool = False


FORMATS = {
    "yolo": Format(
        anchors.yolo, "one tensor [N, 4 + classes, anchors] or [N, K, 6] in pixels", is_large=True
    ),
    "yolov5": Format(
        anchors.yolov5, "one tensor [N, anchors, 5 + classes] in pixels", is_large=True
    ),
    "yolox": Format(
        anchors.yolox, "one tensor [N, anchors, 5 + classes], not decoded", is_large=True
    ),
    "detr": Format(queries.detr, "'logits' [N, Q, classes + 1] and 'pred_boxes' [N, Q, 4]"),
    "detr_sigmoid": Format(
        queries.detr_sigmoid,
        "'logits' [N, Q, classes] and 'pred_boxes' [N, Q, 4], or the same as 'labels' and 'dets'",
    ),
    "rtdetr": Format(listed.rtdetr, "'labels' [N, K], 'boxes' [N, K, 4] and 'scores' [N, K]"),
    "ultralytics_rtdetr": Format(listed.ultralytics_rtdetr, "one tensor [N, K, 6] in fractions"),
    "yolo_segment": Format(
        anchors.yolo_segment,
        "[N, 4 + classes + M, anchors] or [N, K, 6 + M], and prototypes [N, M, height, width]",
        is_large=True,
    ),
    "yolo_pose": Format(
        anchors.yolo_pose,
        "one tensor [N, 4 + classes + key points, anchors] or [N, K, 6 + key points]",
        is_large=True,
    ),
    "yolo_obb": Format(
        anchors.yolo_obb,
        "one tensor [N, 4 + classes + 1, anchors] or [N, K, 7]",
        is_large=True,
        suppression=oriented.suppress,
    ),
    "classify": Format(classifier.classify, "one tensor [N, classes]", is_inclusive=True),
    "efficient_nms": Format(
        listed.efficient_nms,
        "a count [N, 1], boxes [N, K, 4], scores [N, K] and classes [N, K], named "
        + " or ".join("/".join(names) for names in shapes.EFFICIENT_NMS),
    ),
    "mmdeploy": Format(listed.mmdeploy, "'dets' [N, K, 5] and 'labels' [N, K]"),
    "scrfd": Format(
        faces.scrfd,
        "[N, anchors, 1], [N, anchors, 4] and perhaps [N, anchors, 10] for each of 3 or 5 strides",
        is_large=True,
        suppression=nms.greedy_inclusive,
        is_inclusive=True,
    ),
}


def wants_gpu_outputs(format: str) -> bool:
    """Return whether a format's outputs are large, and so are best left on the GPU for `read`."""
    return format in FORMATS and FORMATS[format].is_large


def warm_up(settings: DetectSettings, gpu: Gpu | None) -> None:
    """Compile what `read` needs for outputs on `gpu`. Raises SetupError if that fails."""
    if gpu and wants_gpu_outputs(settings.detector_format):
        with gpu.selected():
            kernels.build(gpu.cupy.empty(1, np.uint8))


def require_settings(settings: DetectSettings) -> None:
    """Raise ValueError if the format lacks a setting that its tensors cannot reveal."""
    if settings.detector_format == "yolo_pose" and not settings.keypoint_shape:
        raise ValueError("format yolo_pose needs keypoint_shape, which is 17,3 for COCO's people")


def detections(
    outputs: Outputs,
    canvas: Size,
    scale: NDArray[np.float32],
    settings: DetectSettings,
    selections: Sequence[Selection],
) -> Candidates:
    """Return what each image's selection keeps, in canvas pixels, by image and then best first.

    Equal scores keep the detector's order, and a box with a NaN or an infinity is left out. Raises
    ValueError if the outputs do not fit.
    """
    require_settings(settings)
    format = FORMATS[settings.detector_format]
    confidence = np.array([each.confidence for each in selections], np.float32)
    if format.is_inclusive:
        confidence = np.nextafter(confidence, np.float32(-1))
    reading = Reading(settings, canvas, confidence, [each.classes for each in selections])
    try:
        found = format.candidates(outputs, reading).ranked(reading)
    except shapes.FormatMismatch as mismatch:
        raise ValueError(_explain(mismatch, settings.detector_format, outputs, canvas)) from None
    limits = np.array([each.max_detections for each in selections], np.intp)
    if found.need_nms and len(found.images):
        iou = np.array([each.iou for each in selections], np.float32)
        rules = nms.Rules(iou, limits, settings.agnostic_nms, scale)
        found = nms.suppress(found, rules, format.suppression)
    return found.first(limits)


def _explain(mismatch: shapes.FormatMismatch, format: str, outputs: Outputs, canvas: Size) -> str:
    likely = mismatch.likely or shapes.likely_format(outputs, canvas) or ""
    if format in ("yolo_pose", "yolo_obb"):  # their tensors differ from yolo's only in width
        likely = " or ".join(each for each in likely.split(" or ") if each != format)
    hint = f"; this looks like {likely}" if likely and format not in likely.split() else ""
    return (
        f"format {format} expects {FORMATS[format].expects}, "
        f"but got {shapes.describe(outputs)}: {mismatch}{hint}"
    )
