"""The `detect` model: from files to boxes. Imports only inside a Triton server."""

import contextlib
import json
import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from triton_letterbox import postprocess
from triton_letterbox.core.labels import read_labels
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.results import Found
from triton_letterbox.core.selection import IOU_CANNOT_APPLY, Names, Selection, selection_of
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.modelspec import config, declared, detector
from triton_letterbox.modelspec.second import stored_second
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.interface import DetectorError, Network
from triton_letterbox.networks.runtime import OnnxNetwork, open_network
from triton_letterbox.networks.second import Second
from triton_letterbox.pipeline import memory_split
from triton_letterbox.pipeline.detections import read_results
from triton_letterbox.pipeline.detector_calls import call_detector
from triton_letterbox.pipeline.second_model import SecondModel
from triton_letterbox.pipeline.stage import Stage
from triton_letterbox.pipeline.trial import try_network
from triton_letterbox.pipeline.view_detector import ViewDetector
from triton_letterbox.render.outputs import OutputBuffers
from triton_letterbox.triton.detections import DetectionTensors
from triton_letterbox.triton.held_requests import HeldRequests
from triton_letterbox.triton.model import Call, LetterboxModel
from triton_letterbox.triton.network import ModelNetwork
from triton_letterbox.triton.onnx_model import own_network, require_outputs
from triton_letterbox.triton.outputs import Outputs
from triton_letterbox.triton.request_batch import RequestBatch
from triton_letterbox.triton.response_batch import ResponseBatch
from triton_letterbox.triton.responses import build_response
from triton_letterbox.triton.second_network import SecondNetwork

log = logging.getLogger(__name__)

_IMAGES = frozenset({"images"})


class DetectModel(LetterboxModel):
    """Renders as `LetterboxModel` does, and answers with what a detector finds in the tensor."""

    _SETTINGS = DetectSettings
    _names: Names
    _onnx: OnnxNetwork | None = None  # without one, the detector is another model
    _second: Second | None = None
    _second_network: SecondNetwork | None = None
    _view_detector: ViewDetector | None = None  # for tiles or a second model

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
        if settings.second_model:
            self._second = stored_second(settings, version)
            config.check_second_outputs(self._config.outputs, self._second)
        return _IMAGES

    def _more_gpu_bytes(self) -> int:
        return memory_split.crop_bytes(self._second.settings) if self._second else 0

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
        else:
            is_wanted = postprocess.wants_gpu_outputs(settings.detector_format)
            self._filters_on_gpu = self._lends_gpu and is_wanted
            postprocess.warm_up(settings, self._engine.gpu if self._filters_on_gpu else None)
        if settings.holds_pictures:
            self._start_views(on_gpu)

    def _start_views(self, on_gpu: bool) -> None:
        engine, names, second = self._engine, self._names, None
        if self._second:
            instances = len(self._config.placements)
            self._second_network = own = SecondNetwork(
                engine, self._second, self._lends_gpu, instances
            )
            second = SecondModel(engine, self._second, own.style, own.spec, own.lend, names)
        rows = self._gpu_outputs.rows if on_gpu else self._config.max_batch_size
        first = Stage("detector", engine, engine.style, self._detector, rows, self._lend)
        self._view_detector = ViewDetector(engine, first, names, second)
        # Another model of the server may not be loaded yet.
        self._view_detector.warm_up(tries_second=bool(self._second and self._second.described))

    @contextlib.contextmanager
    def _lend(self, count: int, on_gpu: bool) -> Iterator[tuple[OutputBuffers, Network]]:
        outputs = self._gpu_outputs if on_gpu else self._host_outputs
        yield outputs.buffers(count, _IMAGES), self._network(outputs, on_gpu, ())

    def _open(self, described: Described, on_gpu: bool) -> None:
        config, outputs = self._config, self._gpu_outputs if on_gpu else self._host_outputs
        self._onnx = network = open_network(
            described, self._engine.gpu, config.max_batch_size, len(config.placements)
        )
        self._detector = network.spec
        try_network(self._engine, network, outputs.buffers(1, _IMAGES), self._names)
        log.info("%s", network.summary)

    def _network(self, outputs: Outputs, on_gpu: bool, wanted: Collection[str]) -> Network:
        """Return the network for a batch in `outputs`. `raw` needs only its `wanted` outputs."""
        if self._onnx:
            return self._onnx
        gpu = self._engine.gpu if on_gpu and self._filters_on_gpu else None
        return ModelNetwork(self._detector, outputs, wanted if self._settings.is_raw else (), gpu)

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

    def _serve(self, batch: RequestBatch, responses: ResponseBatch, on_gpu: bool) -> BatchMetadata:
        if not self._view_detector:
            return super()._serve(batch, responses, on_gpu)
        held = HeldRequests(self._engine, self._view_detector, batch, responses)
        try:
            with contextlib.closing(held.finished(self._selections(batch))) as steps:
                for ready in steps:
                    self._answer(batch, responses, ready, held.found(), held.metadata())
        except DetectorError as error:
            _refuse(responses, responses.open, error)
        return held.of_finished_files()

    def _respond(self, call: Call, indices: Collection[int]) -> None:
        wanted = _results_wanted(call.batch, indices)
        try:
            with self._engine.counters.timing("detector"):
                # The detector is not needed to tell which images are bad.
                found = self._detect(call, indices, wanted) if wanted else []
        except DetectorError as error:
            _refuse(call.responses, indices, error)
        else:
            self._answer(call.batch, call.responses, indices, found, call.submission.metadata())

    def _answer(
        self,
        batch: RequestBatch,
        responses: ResponseBatch,
        indices: Collection[int],
        found: list[Found],
        metadata: BatchMetadata,
    ) -> None:
        """Build the responses of these requests from what was found in each row."""
        requests, wanted = batch.valid, _results_wanted(batch, indices)
        source = DetectionTensors(found, wanted, self._settings, self._config.outputs)
        for index in indices:
            response = build_response(requests[index], source, metadata, self._engine.geometry)
            responses.put(index, response)
        choosers = (n for n in indices if requests[n].selection)
        ignored = [n for n in choosers if any(f.ignored_iou for f in found[requests[n].rows])]
        responses.refuse(ignored, IOU_CANNOT_APPLY, "INVALID_ARG")

    def _selections(self, batch: RequestBatch) -> list[Selection]:
        """Return the selection of each row."""
        requests = batch.valid.values()
        return [each.selection or self._selection for each in requests for _ in each.row_numbers]

    def _detect(self, call: Call, indices: Collection[int], wanted: set[str]) -> list[Found]:
        """Run the detector on the images of these requests, and return a result for every row."""
        settings, requests = self._settings, call.batch.valid
        # Until the batch ends, even a cancelled request's rows may still be rendered into.
        others = () if call.submission.is_finished else requests.keys() - set(indices)
        rows, reserved = (
            {row for index in each for row in requests[index].row_numbers}
            for each in (indices, others)
        )
        network = self._network(call.outputs, call.on_gpu, wanted)
        buffers, metadata = call.submission.outputs, call.submission.metadata()
        results = call_detector(network, self._detector, buffers, metadata, rows, reserved)
        return read_results(results, metadata, settings, self._selections(call.batch), self._names)

    def finalize(self) -> None:
        if self._onnx:
            self._onnx.close()
        if self._second_network:
            self._second_network.close()
        super().finalize()


def _results_wanted(batch: RequestBatch, indices: Collection[int]) -> set[str]:
    """Return the outputs that these requests ask for, and that only the detector can give."""
    return {name for n in indices for name in batch.valid[n].outputs} - config.FACTS.keys()


def _refuse(responses: ResponseBatch, indices: Collection[int], error: DetectorError) -> None:
    log.error("%s", error)
    responses.refuse(indices, str(error), "UNAVAILABLE" if error.is_transient else "INTERNAL")
