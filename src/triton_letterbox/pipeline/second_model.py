"""Running a second model on a crop of each detection, from the full-resolution picture."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import regions, warping
from triton_letterbox.core.errors import SERVER_FAULTS, ImageError, SetupError
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.result_tensors import stacked
from triton_letterbox.core.results import Found
from triton_letterbox.core.selection import Names
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.networks.inference import second_classes
from triton_letterbox.networks.interface import DetectorError, DetectorSpec, fits
from triton_letterbox.networks.second import Second
from triton_letterbox.pipeline import memory_split
from triton_letterbox.pipeline.detector_calls import DetectorResult
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.held import HeldPictures
from triton_letterbox.pipeline.stage import Lend, Stage
from triton_letterbox.pipeline.styles import Style
from triton_letterbox.postprocess import classifier
from triton_letterbox.postprocess.candidates import to_host

_FACE_POINTS = 5


class _Answer(NamedTuple):
    """The second model's outputs for one crop, and a classifier's best class and its score."""

    outputs: dict[str, NDArray[Any]]
    label: str = ""
    score: float = 0


def crop_style(engine: Engine, second: Second) -> Style:
    """Return how the crops of the engine's detector are rendered for its second model."""
    assert isinstance(engine.settings, DetectSettings)
    if engine.settings.second_crop == "face":  # a warp has no other filter
        return Style(dataclasses.replace(second.settings, filter="linear"), engine.gpu)
    return Style(second.settings, engine.gpu)


class SecondModel:
    """The second model of the engine's detector. Safe to call from several threads."""

    def __init__(
        self,
        engine: Engine,
        second: Second,
        style: Style,
        spec: DetectorSpec,
        lend: Lend,
        detector_names: Names,
    ) -> None:
        """Raises ValueError if `second_classes` has a class that is not in `detector_names`."""
        settings = engine.settings
        assert isinstance(settings, DetectSettings)
        self._second, self._counters = second, engine.counters
        rows = memory_split.crop_rows(second.settings)
        self._stage = Stage("second_model", engine, style, spec, rows, lend)
        self._is_face = settings.second_crop == "face"
        self._classes = second_classes(settings, detector_names)
        self._forms = {
            name: (np.dtype(kind.removeprefix("TYPE_").replace("FP", "FLOAT").lower()), dims)
            for name, (kind, dims) in second.outputs.items()
        }

    def with_results(
        self, held: HeldPictures, found: Mapping[int, Found]
    ) -> dict[int, Found | ImageError]:
        """Return each image's detections with the second model's results. Raises DetectorError."""
        owners: list[tuple[int, int]] = []  # the image and the detection of each crop
        crops: list[tuple[int, Any]] = []
        for index, each in found.items():
            chosen = np.arange(len(each.scores))
            if self._classes is not None:
                chosen = chosen[np.isin(each.classes, [*self._classes])]
            its_own = self._regions(each, chosen, held.sizes[index])
            for detection, region in zip(chosen.tolist(), its_own, strict=True):
                owners.append((index, detection))
                crops.append((index, region))
        answers: dict[int, list[_Answer | None]] = {
            index: [None] * len(each.scores) for index, each in found.items()
        }
        failed: dict[int, ImageError] = {}
        for start in range(0, len(crops), self._stage.rows):
            some = slice(start, start + self._stage.rows)
            answered, errors = self._run(held, crops[some])
            self._counters.add(("views", "crop"), len(answered))
            for row, (index, detection) in enumerate(owners[some]):
                answers[index][detection] = answered.get(row)
                if (error := errors[row]) and error.code in SERVER_FAULTS:
                    failed[index] = error
        return {n: failed.get(n) or self.joined(each, answers[n]) for n, each in found.items()}

    def _regions(
        self, found: Found, chosen: NDArray[np.intp], source_wh: tuple[int, int]
    ) -> list[Any]:
        """Return the rectangles of some detections, or their faces' matrices as six values."""
        if not self._is_face:
            return regions.rectangles_in(found.boxes[chosen], source_wh)
        if not len(chosen):
            return []
        if found.keypoints is None or found.keypoints.shape[1] != _FACE_POINTS:
            raise DetectorError("second_crop=face needs five key points, and the detector has none")
        side = self._second.settings.width
        matrices = warping.face_matrices(found.keypoints[chosen, :, :2], side)
        return list(matrices.reshape(-1, 6).tolist())

    def _run(
        self, held: HeldPictures, crops: list[tuple[int, Any]]
    ) -> tuple[dict[int, _Answer], list[ImageError | None]]:
        geometry = self._stage.style.geometry
        rows = (
            regions.warp_rows(crops) if self._is_face else regions.rectangle_rows(crops, geometry)
        )
        return self._stage.run(held, rows, self._read)

    def _read(self, results: Iterator[DetectorResult], _: BatchMetadata) -> dict[int, _Answer]:
        """Return the answer for each row that the network has seen."""
        second, answers = self._second, {}
        for rows, _canvas, _unmasked, outputs in results:
            arrays = {name: self._checked(name, to_host(outputs[name])) for name in self._forms}
            best: list[tuple[str, float]] = [("", 0)] * len(rows)
            if second.is_classifier:
                try:
                    classes, scores = classifier.best(arrays, second.settings.score_activation)
                except ValueError as error:
                    raise DetectorError(f"{second.spec.who} is no classifier: {error}") from None
                labels = (second.names.get(each, str(each)) for each in classes.tolist())
                best = [*zip(labels, scores.tolist(), strict=True)]
            for place, row in enumerate(rows):
                own = {name: array[place, ...] for name, array in arrays.items()}
                answers[row] = _Answer(own, *best[place])
        return answers

    def _checked(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """Return an output [crops, ...] if it has its known sizes. Raises DetectorError."""
        (_, dims), shape = self._forms[name], list(array.shape[1:])
        if not fits(dims, shape):
            raise DetectorError(
                f"{self._second.spec.who} gave {name!r} as {shape} for a crop, and not as {dims}: "
                "its outputs must have one size"
            )
        return array

    def joined(self, found: Found, answers: list[_Answer | None]) -> Found:
        """Return an image's detections with an answer for each, or None if it had no crop."""
        outputs = {
            name: stacked([each.outputs[name] if each else None for each in answers], *form)
            for name, form in self._forms.items()
        }
        has_second = np.array([each is not None for each in answers], bool)
        found = found._replace(second=outputs, has_second=has_second)
        if not self._second.is_classifier:
            return found
        return found._replace(
            second_labels=[each.label if each else "" for each in answers],
            second_scores=np.array([each.score if each else 0 for each in answers], np.float32),
        )

    def warm_up(self, held: HeldPictures | None) -> None:
        """Compile its kernels, and run it on the first of any pictures. Raises SetupError."""
        style = self._stage.style
        if style.gpu and self._is_face:
            with style.gpu.selected():
                _ = style.launcher.warping
        if not held:
            return
        region = [1, 0, 0, 0, 1, 0] if self._is_face else (0, 0, *held.sizes[0])
        try:
            self._run(held, [(0, region)])
        except DetectorError as error:
            raise SetupError(str(error)) from None
