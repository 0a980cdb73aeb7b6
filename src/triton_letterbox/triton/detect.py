"""The `detect` model: from files to boxes. Imports only inside a Triton server."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_letterbox import postprocess
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.core.views import Frame
from triton_letterbox.modelspec import config, detector
from triton_letterbox.networks.interface import DetectorError
from triton_letterbox.pipeline.detections import Boxes, RawOutputs
from triton_letterbox.pipeline.detector_calls import call_detector
from triton_letterbox.triton.model import Call, LetterboxModel
from triton_letterbox.triton.network import ModelNetwork
from triton_letterbox.triton.request_batch import RequestBatch

log = logging.getLogger(__name__)

_IMAGES = frozenset({"images"})
_LARGE_OUTPUTS = ("yolo", "yolov5", "yolox")  # megabytes an image, so they are filtered on the GPU


class _DetectionTensors:
    """A detector's results as a `TensorSource`."""

    def __init__(self, results: Boxes | RawOutputs) -> None:
        self._results, self.names = results, results.names

    def tensor(self, name: str, rows: slice, frames: Sequence[Frame] | None) -> Any:
        return pb_utils.Tensor(name, self._results.array(name, rows))


class DetectModel(LetterboxModel):
    """Renders as `LetterboxModel` does, and answers with what a detector finds in the tensor."""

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
        """Also have CuPy build its kernels, which takes seconds and needs CUDA's headers."""
        super()._warm_up(on_gpu, kinds)
        gpu, format = self._engine.gpu, self._settings.detector_format
        self._filters_on_gpu = self._lends_gpu and format in _LARGE_OUTPUTS
        if not (gpu and self._filters_on_gpu):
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
            self._filters_on_gpu = False

    def _kinds_for(self, batch: RequestBatch) -> frozenset[str]:
        return _IMAGES

    def _respond_in_advance(self, call: Call) -> None:
        call.submission.metadata()  # nothing else can be ready before the detector has answered

    def _respond(self, call: Call, indices: Collection[int]) -> None:
        try:
            with self._engine.counters.timing("detector"):
                results = self._detect(call, indices)
        except DetectorError as error:
            log.error("%s", error)
            code = "UNAVAILABLE" if error.is_transient else "INTERNAL"
            call.responses.refuse(indices, str(error), code)
        else:
            self._build_responses(call, indices, _DetectionTensors(results))

    def _detect(self, call: Call, indices: Collection[int]) -> Boxes | RawOutputs:
        """Run the detector on the images of these requests."""
        settings, requests = self._settings, call.batch.valid
        wanted = {
            name for index in indices for name in requests[index].outputs
        } - config.FACTS.keys()
        if not wanted:  # the detector is not needed to tell which images are bad
            return RawOutputs((), {})
        rows, reserved = (
            {row for index in each for row in requests[index].row_numbers}
            for each in (indices, call.responses.open.difference(indices))
        )
        gpu = self._engine.gpu if call.on_gpu and self._filters_on_gpu else None
        network = ModelNetwork(self._detector, call.outputs, wanted if settings.is_raw else (), gpu)
        buffers, metadata = call.submission.outputs, call.submission.metadata()
        results = call_detector(network, self._detector, buffers, metadata, rows, reserved)
        if not settings.is_raw:
            return Boxes(results, metadata, settings)
        declared = ((name, *self._config.outputs[name]) for name in wanted)
        to_numpy = pb_utils.TRITON_STRING_TO_NUMPY.get
        return RawOutputs(results, {name: (to_numpy(kind), dims) for name, kind, dims in declared})
