"""Picking a format's tensors by name and shape, and guessing the format of outputs that differ."""

from collections.abc import Mapping
from typing import Any

Outputs = Mapping[str, Any]

STRIDES = (8, 16, 32)
OTHER_TASK = "yolo_pose or yolo_obb"
EFFICIENT_NMS = (  # the usual names of its count, boxes, scores and classes
    ("num_detections", "detection_boxes", "detection_scores", "detection_classes"),
    ("num_dets", "det_boxes", "det_scores", "det_classes"),
    ("num_dets", "bboxes", "scores", "labels"),
    ("num_dets", "boxes", "scores", "labels"),
)


class FormatMismatch(Exception):
    """The detector's outputs are not of the chosen format.

    `likely` names the right format where the values reveal it.
    """

    def __init__(self, reason: str, likely: str | None = None) -> None:
        super().__init__(reason)
        self.likely = likely


def cells(canvas_wh: tuple[int, int], strides: tuple[int, ...] = STRIDES) -> int:
    """Return the total number of grid cells on the canvas, over all `strides`."""
    width, height = canvas_wh
    return sum((width // stride) * (height // stride) for stride in strides)


def anchors_per_cell(anchors: int, canvas_wh: tuple[int, int]) -> int | None:
    """Return 1 or 3 if a usual YOLO head has this many anchors on the canvas, or else None."""
    usual = cells(canvas_wh), cells(canvas_wh, (*STRIDES, 64))
    return next((each for each in (1, 3) for total in usual if anchors == each * total), None)


def holds_anchors(length: int, other_length: int, canvas_wh: tuple[int, int]) -> bool:
    """Return whether an axis of `length` can be the anchors, beside one of `other_length`.

    The anchors are the shorter axis only on a very small canvas.
    """
    return length > other_length or anchors_per_cell(length, canvas_wh) is not None


def single_tensor(outputs: Outputs) -> Any:
    """Return a YOLO's one tensor, of rank 3. Feature maps of rank 5 in an export are ignored."""
    tensors = [tensor for tensor in outputs.values() if tensor.ndim != 5]
    if len(tensors) != 1 or tensors[0].ndim != 3:
        raise FormatMismatch("there must be exactly one tensor, of rank 3")
    require_floats(*tensors)
    return tensors[0]


def with_prototypes(outputs: Outputs) -> tuple[Any, Any]:
    """Return a segmentation model's tensor of boxes, and its prototypes [N, M, height, width]."""
    tensors = sorted(outputs.values(), key=lambda tensor: tensor.ndim)
    if [tensor.ndim for tensor in tensors] != [3, 4] or 0 in tensors[1].shape[1:]:
        raise FormatMismatch("there must be one tensor of rank 3, and one of rank 4")
    require_floats(*tensors)
    return tensors[0], tensors[1]


def has_scrfd_widths(outputs: Outputs) -> bool:
    """Return whether the outputs are scores, distances and any key points, for 3 or 5 strides."""
    widths = sorted(tensor.shape[2] if tensor.ndim == 3 else 0 for tensor in outputs.values())
    return any(widths == sorted(each * n) for each in ([1, 4], [1, 4, 10]) for n in (3, 5))


def named(outputs: Outputs, *choices: tuple[str, ...]) -> list[Any]:
    """Return the tensors of the one set of names in `choices` that `outputs` has in full.

    Further outputs are ignored.
    """
    complete = [names for names in choices if all(name in outputs for name in names)]
    if len(complete) != 1:
        raise FormatMismatch("the names are ambiguous" if complete else "a tensor is missing")
    return [outputs[name] for name in complete[0]]


def require_floats(*tensors: Any) -> None:
    """Raise FormatMismatch unless every tensor is floating point."""
    if any(tensor.dtype.kind != "f" for tensor in tensors):
        raise FormatMismatch("boxes and scores must be floating point")


def describe(outputs: Outputs) -> str:
    """Return the outputs' names, types and shapes, for an error message."""
    parts = (f"{name!r} {tensor.dtype} {list(tensor.shape)}" for name, tensor in outputs.items())
    return ", ".join(parts) or "no outputs"


def by_names(outputs: Outputs) -> str | None:
    """Return the format that the outputs' names and ranks suggest, or None."""
    if any(outputs.keys() >= set(names) for names in EFFICIENT_NMS):
        return "efficient_nms"
    if {"logits", "pred_boxes"} <= outputs.keys():
        return "detr or detr_sigmoid"
    if {"labels", "boxes", "scores"} <= outputs.keys():
        return "rtdetr"
    if {"dets", "labels"} <= outputs.keys():
        return "detr_sigmoid" if outputs["labels"].ndim == 3 else "mmdeploy"
    return None


def likely_format(outputs: Outputs, canvas_wh: tuple[int, int]) -> str | None:
    """Return words for the format that the outputs' names and shapes suggest, or None."""
    if named_so := by_names(outputs):
        return named_so
    if has_scrfd_widths(outputs):
        return "scrfd"
    shapes = sorted((tensor.shape for tensor in outputs.values() if tensor.ndim != 5), key=len)
    ranks = [len(shape) for shape in shapes]
    if ranks != [3]:
        return {(3, 4): "yolo_segment", (2,): "classify"}.get(tuple(ranks))
    _, rows, columns = shapes[0]
    if columns > rows:
        return "yolo or yolo_pose or yolo_obb"
    if each := anchors_per_cell(rows, canvas_wh):
        return "yolov5" if each == 3 else "yolox or yolov5"
    if columns == 6:
        return "yolo or ultralytics_rtdetr"
    # An end-to-end export has some hundreds of rows, and a grid has thousands.
    if rows > 1000:
        return "yolov5"
    return "yolo_obb" if columns == 7 else OTHER_TASK if columns > 7 else None
