"""Picking a format's tensors by name and shape, and guessing the format of outputs that differ."""

from collections.abc import Mapping
from typing import Any

Outputs = Mapping[str, Any]

STRIDES = (8, 16, 32)
OTHER_TASK = "a segmentation, pose or oriented-box export, which no format reads"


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
    """Return the DETR-family format that the outputs' names and ranks suggest, or None."""
    if {"logits", "pred_boxes"} <= outputs.keys():
        return "detr or detr_sigmoid"
    if {"labels", "boxes", "scores"} <= outputs.keys():
        return "rtdetr"
    if {"dets", "labels"} <= outputs.keys() and outputs["labels"].ndim == 3:
        return "detr_sigmoid"
    return None


def likely_format(outputs: Outputs, canvas_wh: tuple[int, int]) -> str | None:
    """Return words for the format that the outputs' names and shapes suggest, or None."""
    if named_so := by_names(outputs):
        return named_so
    shapes = sorted((tensor.shape for tensor in outputs.values() if tensor.ndim != 5), key=len)
    ranks = [len(shape) for shape in shapes]
    if ranks != [3]:
        return OTHER_TASK if ranks == [3, 4] else None
    _, rows, columns = shapes[0]
    if columns > rows:
        return "yolo"
    if each := anchors_per_cell(rows, canvas_wh):
        return "yolov5" if each == 3 else "yolox or yolov5"
    if columns == 6:
        return "yolo or ultralytics_rtdetr"
    # An end-to-end export has some hundreds of rows, and a grid has thousands.
    return "yolov5" if rows > 1000 else OTHER_TASK if columns > 6 else None
