"""The `detect` model: from files to boxes. Imports only inside a Triton server."""

import logging
from pathlib import Path

import numpy as np

from triton_letterbox import postprocess
from triton_letterbox.core.metadata import Report
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.modelspec import config, detector
from triton_letterbox.pipeline import detector_calls
from triton_letterbox.pipeline.detections import Boxes, Raw
from triton_letterbox.pipeline.detector_calls import DetectorError
from triton_letterbox.triton.model import LetterboxModel
from triton_letterbox.triton.response_batch import Answers
from triton_letterbox.triton.responses import Source

log = logging.getLogger(__name__)

_IMAGES = frozenset({"images"})
_LARGE_OUTPUTS = ("yolo", "yolov5", "yolox")  # megabytes an image, so they are sifted on the GPU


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
                postprocess.read(format, outputs, (256, 256), confidence=0, iou=0, max_detections=1)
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
                return Raw((), {})
            return Raw(calls, own) if settings.is_raw else Boxes(calls, report, settings)
