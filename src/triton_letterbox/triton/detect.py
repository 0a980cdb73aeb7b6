"""The `detect` model: from files to boxes. Imports only inside a Triton server."""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from triton_letterbox import postprocess
from triton_letterbox.core.labels import read_labels
from triton_letterbox.core.results import Found
from triton_letterbox.core.selection import IOU_CANNOT_APPLY, Names, Selection, selection_of
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.modelspec import config, declared, detector
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.interface import DetectorError, Network
from triton_letterbox.networks.runtime import OnnxNetwork, open_network
from triton_letterbox.pipeline.detections import read_results
from triton_letterbox.pipeline.detector_calls import call_detector
from triton_letterbox.pipeline.trial import try_network
from triton_letterbox.triton.detections import DetectionTensors
from triton_letterbox.triton.model import Call, LetterboxModel
from triton_letterbox.triton.network import ModelNetwork
from triton_letterbox.triton.onnx_model import own_network, require_outputs
from triton_letterbox.triton.request_batch import RequestBatch

log = logging.getLogger(__name__)

_IMAGES = frozenset({"images"})


class DetectModel(LetterboxModel):
    """Renders as `LetterboxModel` does, and answers with what a detector finds in the tensor."""

    _SETTINGS = DetectSettings
    _names: Names
    _onnx: OnnxNetwork | None = None  # without one, the detector is another model

    def _read_config(self, args: dict[str, str]) -> dict[str, Any]:
        """Add the parameters that config.pbtxt leaves to the metadata of another model."""
        read, own = super()._read_config(args), Path(args["model_repository"])
        parameters = read.get("parameters", {})
        given = {name: value.get("string_value", "") for name, value in parameters.items()}
        name = DetectSettings.parse_one("detector", given.get("detector"))
        if not (own / args["model_version"] / name).is_file():
            # Triton tells a model nothing of the others. The path that it gives is our own folder.
            self._declared = declared.read(own.parent / name)
            for key, value in detector.left_to_metadata(self._declared, given):
                parameters[key] = {"string_value": value}
        return read

    def _configure(self, args: dict[str, str]) -> frozenset[str]:
        assert isinstance(self._config.settings, DetectSettings)
        self._settings = settings = self._config.settings
        if settings.detector == args["model_name"]:
            raise ValueError(f"the model {settings.detector!r} cannot be its own detector")
        version = Path(args["model_repository"], args["model_version"])
        given = json.loads(args["model_config"])["parameters"]
        self._described = own_network(settings, given, version)
        if self._described:
            self._names = self._described.names
            if settings.is_raw:
                require_outputs(self._described, self._config.outputs.keys() - config.FACTS.keys())
        else:
            found, labels = self._declared, settings.labels
            self._detector = detector.check(found, settings)
            self._names = read_labels(version / labels) if labels else found.claims.names
            found.claims.warn_of_labels(f"the detector {settings.detector!r}", self._names)
        return _IMAGES

    def _may_lend_gpu(self) -> bool:
        """The input of a call from a model never falls back to pinned memory."""
        return self._settings.output_memory != "host"

    def _warm_up(self, on_gpu: bool, kinds: frozenset[str]) -> None:
        """Also open any ONNX file, and compile what reads the detector's outputs on the GPU."""
        super()._warm_up(on_gpu, kinds)
        settings = self._settings
        self._selection = selection_of(settings, self._names)
        if self._names and not settings.is_raw and "labels" not in self._config.outputs:
            log.warning("clients get no names unless config.pbtxt declares the output 'labels'")
        if self._described:
            self._open(self._described, on_gpu)
            return
        is_wanted = postprocess.wants_gpu_outputs(settings.detector_format)
        self._filters_on_gpu = self._lends_gpu and is_wanted
        postprocess.warm_up(settings, self._engine.gpu if self._filters_on_gpu else None)

    def _open(self, described: Described, on_gpu: bool) -> None:
        config, outputs = self._config, self._gpu_outputs if on_gpu else self._host_outputs
        self._onnx = network = open_network(
            described, self._engine.gpu, config.max_batch_size, len(config.placements)
        )
        self._detector = network.spec
        try_network(self._engine, network, outputs.buffers(1, _IMAGES), self._names)
        log.info("%s", network.summary)

    def _network(self, call: Call, wanted: Collection[str]) -> Network:
        """Return the network for one call of `execute`. `raw` needs only the `wanted` outputs."""
        if self._onnx:
            return self._onnx
        gpu = self._engine.gpu if call.on_gpu and self._filters_on_gpu else None
        return ModelNetwork(
            self._detector, call.outputs, wanted if self._settings.is_raw else (), gpu
        )

    def _select(self, overrides: Mapping[str, object]) -> Selection:
        selection = selection_of(self._settings, self._names, overrides)
        if selection.max_detections > (most := self._settings.max_detections):
            raise ValueError(
                f"max_detections must be at most the model's own, {most}, not "
                f"{selection.max_detections}"
            )
        return selection

    def _kinds_for(self, batch: RequestBatch) -> frozenset[str]:
        return _IMAGES

    def _respond_in_advance(self, call: Call) -> None:
        call.submission.metadata()  # nothing else can be ready before the detector has answered

    def _respond(self, call: Call, indices: Collection[int]) -> None:
        requests = call.batch.valid
        wanted = {name for n in indices for name in requests[n].outputs} - config.FACTS.keys()
        try:
            with self._engine.counters.timing("detector"):
                # The detector is not needed to tell which images are bad.
                found = self._detect(call, indices, wanted) if wanted else []
        except DetectorError as error:
            log.error("%s", error)
            code = "UNAVAILABLE" if error.is_transient else "INTERNAL"
            call.responses.refuse(indices, str(error), code)
        else:
            source = DetectionTensors(found, wanted, self._settings, self._config.outputs)
            self._build_responses(call, indices, source)
            choosers = (n for n in indices if requests[n].selection)
            ignored = [n for n in choosers if any(f.ignored_iou for f in found[requests[n].rows])]
            call.responses.refuse(ignored, IOU_CANNOT_APPLY, "INVALID_ARG")

    def _detect(self, call: Call, indices: Collection[int], wanted: set[str]) -> list[Found]:
        """Run the detector on the images of these requests, and return a result for every row."""
        settings, requests = self._settings, call.batch.valid
        # Until the batch ends, even a cancelled request's rows may still be rendered into.
        others = () if call.submission.is_finished else requests.keys() - set(indices)
        rows, reserved = (
            {row for index in each for row in requests[index].row_numbers}
            for each in (indices, others)
        )
        selections = [
            request.selection or self._selection
            for request in requests.values()
            for _ in request.row_numbers
        ]
        network = self._network(call, wanted)
        buffers, metadata = call.submission.outputs, call.submission.metadata()
        results = call_detector(network, self._detector, buffers, metadata, rows, reserved)
        return read_results(results, metadata, settings, selections, self._names)

    def finalize(self) -> None:
        if self._onnx:
            self._onnx.close()
        super().finalize()
