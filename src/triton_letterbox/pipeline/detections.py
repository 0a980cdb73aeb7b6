"""From a detector's answers to the outputs of `detect`. Imports only inside a Triton server."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from triton_letterbox import postprocess
from triton_letterbox.core import geometry
from triton_letterbox.core.metadata import Report
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.modelspec import config
from triton_letterbox.pipeline.detector_calls import Answer, DetectorError
from triton_letterbox.triton.outputs import Frames

_IN_FRACTIONS = ("detr", "detr_sigmoid")


class Boxes:
    """A batch's boxes in source pixels. A failed image has none."""

    names = ("boxes", "scores", "classes", "count")

    def __init__(self, answers: Iterable[Answer], report: Report, settings: DetectSettings) -> None:
        shape = len(report.errors), settings.max_detections
        xyxy, scores = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32)
        classes, count = np.zeros(shape, np.int32), np.zeros((shape[0], 1), np.int32)
        for rows, canvas, unmasked, outputs in answers:
            found = _read(outputs, canvas, settings)
            if unmasked is not None and settings.detector_format in _IN_FRACTIONS:
                # Its fractions are then of the picture without the padding.
                found.boxes[:] *= np.tile(unmasked / canvas, 2)[:, None]
            xyxy[rows], scores[rows], classes[rows], count[rows, 0] = found
        used = np.nonzero(np.arange(count.max(initial=0)) < count)
        facts = (each[used[0], None] for each in (report.shift, report.scale, report.source_size))
        xyxy[used] = geometry.boxes_to_source(xyxy[used], *facts)
        self._arrays = dict(zip(self.names, (xyxy, scores, classes, count), strict=True))

    def tensor(self, name: str, rows: slice, frames: Frames) -> Any:
        return pb_utils.Tensor(name, self._arrays[name][rows])


def _read(
    outputs: dict[str, Any], canvas: geometry.Size, settings: DetectSettings
) -> postprocess.Found:
    try:
        return postprocess.read(
            settings.detector_format,
            outputs,
            canvas,
            confidence=settings.confidence,
            iou=settings.iou,
            max_detections=settings.max_detections,
        )
    except ValueError as error:
        raise DetectorError(f"the detector {settings.detector!r}: {error}") from None


class Raw:
    """The detector's own outputs. A failed image has zeros."""

    def __init__(self, answers: Iterable[Answer], declared: config.Tensors) -> None:
        self.names, self._declared = declared.keys(), declared
        self._places = {
            row: (answer.outputs, index)
            for answer in answers
            for index, row in enumerate(answer.rows)
        }

    def _row(self, name: str, row: int) -> NDArray[Any] | None:
        """With the batch dimension, and at least one more."""
        if row not in self._places:
            return None
        outputs, index = self._places[row]
        values: NDArray[Any] = outputs[name][index : index + 1]
        return values if values.ndim > 1 else values[:, None]

    def tensor(self, name: str, rows: slice, frames: Frames) -> Any:
        parts = [self._row(name, row) for row in range(rows.start, rows.stop)]
        known = [part for part in parts if part is not None]
        if len(known) == len(parts) == 1:
            return pb_utils.Tensor(name, known[0])
        data_type, dims = self._declared[name]
        shapes = [part.shape[1:] for part in known] or [tuple(np.maximum(dims, 0))]
        dtype = known[0].dtype if known else pb_utils.triton_string_to_numpy(data_type)
        # Rows from different calls may differ in length, as with NMS in the detector.
        array = np.zeros((len(parts), *np.max(shapes, axis=0)), dtype)
        for index, part in enumerate(parts):
            if part is not None:
                array[(index, *map(slice, part.shape[1:]))] = part[0]
        return pb_utils.Tensor(name, array)
