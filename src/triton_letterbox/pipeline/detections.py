"""From a detector's results to the outputs for each image of a batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox import postprocess
from triton_letterbox.core import geometry
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.results import Found
from triton_letterbox.core.selection import Names, Selection
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.networks.interface import DetectorError
from triton_letterbox.pipeline.detector_calls import DetectorResult

_IN_FRACTIONS = ("detr", "detr_sigmoid")  # formats whose boxes follow the mask, if there is one


def read_results(
    results: Iterable[DetectorResult],
    metadata: BatchMetadata,
    settings: DetectSettings,
    selections: Sequence[Selection],
    names: Names,
) -> list[Found]:
    """Return what was found in each row of the batch, in source pixels. Raises DetectorError."""
    if settings.is_raw:
        nothing = np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32)
        found = [Found(*nothing, [], outputs={}) for _ in selections]
        for result in results:
            for index, row in enumerate(result.rows):
                own = {name: np.asarray(each[index]) for name, each in result.outputs.items()}
                found[row] = Found(*nothing, [], outputs=own)
        return found
    arrays = Boxes(results, metadata, settings)._arrays
    return [
        Found(xyxy[:n], scores[:n], classes[:n], [names.get(c, str(c)) for c in classes[:n]])
        for xyxy, scores, classes, (n,) in zip(*arrays.values(), strict=True)
    ]


class Boxes:
    """A batch's detections in source pixels. An image that the detector has not seen has none."""

    names = ("boxes", "scores", "classes", "count")

    def __init__(
        self, results: Iterable[DetectorResult], metadata: BatchMetadata, settings: DetectSettings
    ) -> None:
        """Raises DetectorError if the results are not of the `detector_format`."""
        shape = len(metadata.errors), settings.max_detections
        xyxy, scores = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32)
        classes, count = np.zeros(shape, np.int32), np.zeros((shape[0], 1), np.int32)
        for rows, canvas, unmasked, outputs in results:
            found = _read(outputs, canvas, settings)
            if unmasked is not None and settings.detector_format in _IN_FRACTIONS:
                # Its fractions are then of the picture without the padding.
                found.boxes[:] *= np.tile(unmasked / canvas, 2)[:, None]
            xyxy[rows], scores[rows], classes[rows], count[rows, 0] = found
        used = np.nonzero(np.arange(count.max(initial=0)) < count)
        mapping = metadata.shift, metadata.scale, metadata.source_size
        xyxy[used] = geometry.boxes_to_source(
            xyxy[used], *(each[used[0], None] for each in mapping)
        )
        self._arrays = dict(zip(self.names, (xyxy, scores, classes, count), strict=True))

    def array(self, name: str, rows: slice) -> NDArray[Any]:
        """Return one of the outputs for these rows, with zeros after each image's `count`."""
        return self._arrays[name][rows]


def _read(
    outputs: dict[str, Any], canvas: geometry.Size, settings: DetectSettings
) -> postprocess.PaddedDetections:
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


class RawOutputs:
    """The detector's own outputs, in host memory. An image that it has not seen has zeros."""

    def __init__(
        self, results: Iterable[DetectorResult], declared: Mapping[str, tuple[Any, list[int]]]
    ) -> None:
        """`declared` has the NumPy type and the dims of each output, where -1 is any size."""
        self.names, self._declared = declared.keys(), declared
        self._places = {
            row: (result.outputs, index)
            for result in results
            for index, row in enumerate(result.rows)
        }

    def _row(self, name: str, row: int) -> NDArray[Any] | None:
        """Return one image's output with the batch dimension, and at least one more."""
        if row not in self._places:
            return None
        outputs, index = self._places[row]
        values: NDArray[Any] = outputs[name][index : index + 1]
        return values if values.ndim > 1 else values[:, None]

    def array(self, name: str, rows: slice) -> NDArray[Any]:
        """Return one of the outputs for these rows, padded with zeros to the largest of them."""
        parts = [self._row(name, row) for row in range(rows.start, rows.stop)]
        known = [part for part in parts if part is not None]
        if len(known) == len(parts) == 1:
            return known[0]
        dtype, dims = self._declared[name]
        shapes = [part.shape[1:] for part in known] or [tuple(np.maximum(dims, 0))]
        # Rows from different calls may differ in length, as with NMS in the detector.
        array = np.zeros((len(parts), *np.max(shapes, axis=0)), known[0].dtype if known else dtype)
        for index, part in enumerate(parts):
            if part is not None:
                array[(index, *map(slice, part.shape[1:]))] = part[0]
        return array
