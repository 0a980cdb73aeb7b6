"""The `detect` model: from files to boxes. Imports only inside a Triton server."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from triton_letterbox import boxes, geometry
from triton_letterbox.report import Report
from triton_letterbox.settings import DetectSettings
from triton_letterbox.triton import config, detector, detector_calls
from triton_letterbox.triton.answers import Answers
from triton_letterbox.triton.detector_calls import Answer, DetectorError
from triton_letterbox.triton.model import LetterboxModel
from triton_letterbox.triton.outputs import Frames
from triton_letterbox.triton.responses import Source

log = logging.getLogger(__name__)

_IMAGES = frozenset({"images"})
_LARGE_OUTPUTS = ("yolo", "yolov5", "yolox")  # megabytes an image, so they are sifted on the GPU


class _Boxes:
    """A batch's boxes in source pixels. A failed image has none."""

    names = ("boxes", "scores", "classes", "count")

    def __init__(self, answers: Iterable[Answer], report: Report, settings: DetectSettings) -> None:
        shape = len(report.errors), settings.max_detections
        xyxy, scores = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32)
        classes, count = np.zeros(shape, np.int32), np.zeros((shape[0], 1), np.int32)
        for rows, canvas, outputs in answers:
            found = _read(outputs, canvas, settings)
            xyxy[rows], scores[rows], classes[rows], count[rows, 0] = found
        used = np.nonzero(np.arange(count.max(initial=0)) < count)
        facts = (each[used[0], None] for each in (report.shift, report.scale, report.source_size))
        xyxy[used] = geometry.boxes_to_source(xyxy[used], *facts)
        self._arrays = dict(zip(self.names, (xyxy, scores, classes, count), strict=True))

    def tensor(self, name: str, rows: slice, frames: Frames) -> Any:
        return pb_utils.Tensor(name, self._arrays[name][rows])


def _read(outputs: dict[str, Any], canvas: geometry.Size, settings: DetectSettings) -> boxes.Found:
    try:
        return boxes.read(
            settings.detector_format,
            outputs,
            canvas,
            confidence=settings.confidence,
            iou=settings.iou,
            max_detections=settings.max_detections,
        )
    except ValueError as error:
        raise DetectorError(f"the detector {settings.detector!r}: {error}") from None


class _Raw:
    """The detector's own outputs. A failed image has zeros."""

    def __init__(self, answers: Iterable[Answer], declared: config.Tensors) -> None:
        self._declared = declared
        self._rows: dict[tuple[str, int], NDArray[Any]] = {
            (name, row): array[index : index + 1]
            for rows, _, outputs in answers
            for name, array in outputs.items()
            for index, row in enumerate(rows)
        }

    @property
    def names(self) -> Collection[str]:
        return self._declared

    def tensor(self, name: str, rows: slice, frames: Frames) -> Any:
        parts = [self._rows.get((name, row)) for row in range(rows.start, rows.stop)]
        known = [np.atleast_2d(part) for part in parts if part is not None]
        data_type, dims = self._declared[name]
        shapes = [part.shape[1:] for part in known] or [np.maximum(dims, 0)]
        dtype = known[0].dtype if known else pb_utils.triton_string_to_numpy(data_type)
        # Rows from different calls may differ in length, as with NMS in the detector.
        array = np.zeros((len(parts), *np.max(shapes, axis=0)), dtype)
        for index, part in enumerate(parts):
            if part is not None:
                (values,) = np.atleast_2d(part)
                array[(index, *map(slice, values.shape))] = values
        return pb_utils.Tensor(name, array)


class DetectModel(LetterboxModel):
    _SETTINGS = DetectSettings

    def _configure(self, args: dict[str, str]) -> frozenset[str]:
        assert isinstance(self._config.settings, DetectSettings)
        self._settings = settings = self._config.settings
        if settings.detector == args["model_name"]:
            raise ValueError(f"the model {settings.detector!r} cannot be its own detector")
        # Triton tells a model nothing of the others. The path that it gives is our own folder.
        folder = Path(args["model_repository"]).parent / settings.detector
        self._detector = detector.check(detector.declared(folder), settings)
        return _IMAGES

    def _may_lend_gpu(self) -> bool:
        """The input of a call from a model never falls back to pinned memory."""
        return self._settings.output_memory != "host"

    def _warm_up(self, on_gpu: bool, kinds: frozenset[str]) -> None:
        """CuPy builds its kernels on first use, which takes seconds and needs CUDA's headers."""
        super()._warm_up(on_gpu, kinds)
        gpu, format = self._engine.gpu, self._settings.detector_format
        self._sifts_on_gpu = self._lends_gpu and format in _LARGE_OUTPUTS
        if not (gpu and self._sifts_on_gpu):
            return
        sample = np.full((2, 1344, 8), 0.5, np.float32)  # the anchors of 256 x 256
        sample[..., :4] = 1 if format == "yolox" else 100
        sample = sample.transpose(0, 2, 1).copy() if format == "yolo" else sample
        try:
            for dtype in np.float32, np.float16:
                outputs = {"sample": gpu.cupy.asarray(sample.astype(dtype))}
                boxes.read(format, outputs, (256, 256), confidence=0, iou=0, max_detections=1)
        except Exception as error:
            log.warning("the detector's outputs are sifted on the host, which is slow: %r", error)
            self._sifts_on_gpu = False

    def _serve(self, answers: Answers, on_gpu: bool) -> Report:
        report = self._render(answers, on_gpu, _IMAGES)
        try:
            answers.build(self._detect(answers, on_gpu, report), report)
        except DetectorError as error:
            log.error("%s", error)
            answers.refuse(str(error), error.code)
        return report

    def _detect(self, answers: Answers, on_gpu: bool, report: Report) -> Source:
        settings, declared = self._settings, self._config.outputs
        own = {name: declared[name] for name in answers.wanted - config.FACTS.keys()}
        calls = detector_calls.answers(
            self._detector,
            self._outputs_for(answers, on_gpu),
            report,
            (settings.width, settings.height),
            own if settings.is_raw else (),
            self._engine.gpu if on_gpu and self._sifts_on_gpu else None,
        )
        with self._engine.tally.timing("detector"):
            if not own:  # the detector is not needed to tell which images are bad
                return _Raw((), {})
            return _Raw(calls, own) if settings.is_raw else _Boxes(calls, report, settings)
