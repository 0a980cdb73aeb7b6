"""Readers for the YOLO formats, which score every anchor unless they were exported with NMS."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess import listed, shapes, values
from triton_letterbox.postprocess.candidates import Candidates, corners, to_host
from triton_letterbox.postprocess.reading import Reading
from triton_letterbox.postprocess.shapes import FormatMismatch, Outputs
from triton_letterbox.postprocess.sifting import Level, Sifted, sift

_LARGEST_UNDECODED = 8  # YOLOX's offsets are in cells, and its sizes are logarithms


def yolo(outputs: Outputs, reading: Reading) -> Candidates:
    """Read a tensor [N, 4 + classes, anchors] with boxes as centre and size in pixels.

    A tensor [N, K, 6] is read as an end-to-end export.
    """
    return _ultralytics(shapes.single_tensor(outputs), reading, 0)


def yolo_segment(outputs: Outputs, reading: Reading) -> Candidates:
    """Read what `yolo` does, with a coefficient for each prototype after a box's other values."""
    tensor, prototypes = shapes.with_prototypes(outputs)
    return _ultralytics(tensor, reading, prototypes.shape[1])


def yolo_pose(outputs: Outputs, reading: Reading) -> Candidates:
    """Read what `yolo` does, with key points in pixels after a box's other values."""
    assert reading.settings.keypoint_shape
    points, each = reading.settings.keypoint_shape
    try:
        found = _ultralytics(shapes.single_tensor(outputs), reading, points * each)
        if each == 3 and found.extras is not None:
            values.require_scores(found.extras[:, 2::3])
    except FormatMismatch as mismatch:
        reason = f"with keypoint_shape={points},{each}, {mismatch}"
        raise FormatMismatch(reason, mismatch.likely) from None
    return found


def yolo_obb(outputs: Outputs, reading: Reading) -> Candidates:
    """Read what `yolo` does, with an angle last. Boxes are centre and size in both layouts."""
    return _ultralytics(shapes.single_tensor(outputs), reading, 1, is_oriented=True)


def _ultralytics(
    tensor: Any, reading: Reading, extras: int, is_oriented: bool = False
) -> Candidates:
    """Read [N, 4 + classes + extras, anchors], or else final rows [N, K, 6 + extras]."""
    _, channels, anchors = tensor.shape
    if anchors == 6 + extras and not (extras and anchors == shapes.cells(reading.canvas)):
        return listed.end_to_end(tensor, reading)
    if channels < 5 + extras or not shapes.holds_anchors(anchors, channels, reading.canvas):
        raise FormatMismatch("the shape does not fit")
    rows, end = tensor.transpose(0, 2, 1), channels - extras
    sifted = sift([Level(rows[..., :4], rows[..., 4:end], rows[..., end:])], reading)
    if values.mostly_within(sifted.samples, values.LARGEST_FRACTION):
        raise FormatMismatch("the boxes are not in pixels")
    return candidates_of(sifted, sifted.boxes if is_oriented else corners(sifted.boxes))


def yolov5(outputs: Outputs, reading: Reading) -> Candidates:
    """Read a tensor [N, anchors, 5 + classes] with boxes as centre and size in pixels."""
    tensor = _with_objectness(outputs, reading.canvas)
    if tensor.shape[2] == 6 and not shapes.anchors_per_cell(tensor.shape[1], reading.canvas):
        _refuse_class_numbers(to_host(tensor[..., 5]))
    sifted = _sift_by_objectness(tensor, reading)
    if values.mostly_within(sifted.samples, _LARGEST_UNDECODED):
        raise FormatMismatch("the boxes are not in pixels", "yolox")
    return candidates_of(sifted, corners(sifted.boxes))


def yolox(outputs: Outputs, reading: Reading) -> Candidates:
    """Read a tensor [N, anchors, 5 + classes] with boxes still relative to their grid cells."""
    canvas = reading.canvas
    tensor = _with_objectness(outputs, canvas)
    if tensor.shape[1] != (anchors := shapes.cells(canvas)):
        raise FormatMismatch(f"a canvas of {canvas[0]} x {canvas[1]} has {anchors} anchors")
    sifted = _sift_by_objectness(tensor, reading)
    if values.mostly_beyond(sifted.samples, _LARGEST_UNDECODED):
        raise FormatMismatch("the boxes are already in pixels", "yolov5")
    column, row, strides = cells_of(sifted.anchors, canvas, shapes.STRIDES)
    x, y, log_width, log_height = sifted.boxes.T.astype(np.float64)
    in_cells = np.stack([x + column, y + row, np.exp(log_width), np.exp(log_height)])
    return candidates_of(sifted, corners(np.asarray(in_cells * strides, np.float32).T))


def _with_objectness(outputs: Outputs, canvas_wh: tuple[int, int]) -> Any:
    tensor = shapes.single_tensor(outputs)
    _, anchors, channels = tensor.shape
    if channels < 6 or not shapes.holds_anchors(anchors, channels, canvas_wh):
        raise FormatMismatch("the shape does not fit")
    return tensor


def _refuse_class_numbers(column: NDArray[Any]) -> None:
    if (column == np.rint(column)).all() and np.isfinite(column).any():
        raise FormatMismatch("the last column holds class numbers")


def _sift_by_objectness(tensor: Any, reading: Reading) -> Sifted:
    """A score is objectness times class score, so that one column rules out most anchors."""
    return sift([Level(tensor[..., :4], tensor[..., 5:], tensor[..., :0], tensor[..., 4])], reading)


def candidates_of(sifted: Sifted, boxes: NDArray[np.float32]) -> Candidates:
    """Return the sifted anchors with these boxes.

    Raises FormatMismatch for a score outside 0 to 1, which reveals key points, angles or mask
    coefficients among the classes.
    """
    values.require_scores(sifted.highest, shapes.OTHER_TASK)
    values.require_scores(sifted.lowest, shapes.OTHER_TASK)
    values.require_scores(sifted.objectness)
    scores = sifted.highest * sifted.objectness
    extras = sifted.extras if sifted.extras.shape[1] else None
    return Candidates(sifted.images, sifted.anchors, boxes, scores, sifted.classes, extras, True)


def cells_of(
    cells: NDArray[np.intp], canvas_wh: tuple[int, int], strides: tuple[int, ...]
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
    """Return the column, the row and the stride of each cell.

    Cells are numbered along the rows of each grid, the finest grid first.
    """
    starts = np.cumsum([0] + [shapes.cells(canvas_wh, (stride,)) for stride in strides])
    levels = starts.searchsorted(cells, side="right") - 1
    stride = np.take(strides, levels)
    row, column = np.divmod(cells - starts[levels], canvas_wh[0] // stride)
    return column, row, stride
