"""SAHI's sliced prediction, with the model, the tiles and the confidence of the part `tiles`."""

import functools
import importlib
import itertools
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import detecting, model, tiles, timing
from benchmarks.report import Cell, Rows, Run, Table, add_row, show_progress
from triton_letterbox import Detector
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.networks.inference import Described

_SLICES_IN_A_BATCH = (48, 16, 1)  # a 12mp picture has 48
_WINDOWS_IN_A_CALL = 2


class _Yolos:
    """Stands for Ultralytics' `YOLO` before SAHI, and keeps ONNX Runtime from planning again.

    That takes over a second whenever the input's shape changes, as it would twice for each picture.
    So each batch size has a `YOLO` of its own, and the whole picture is padded to the full canvas.
    """

    task = "detect"

    def __init__(self, path: Path) -> None:
        yolo = importlib.import_module("ultralytics").YOLO
        self.for_size = functools.cache(lambda size: yolo(path, task=self.task))

    def __call__(self, images: list[Any], **options: Any) -> Any:
        return self.for_size(len(images))(images, rect=False, **options)


def _our_confidence(run: Run, rows: Rows) -> float:
    """Return the threshold of the part `tiles`, from a `Detector` that is quick to open."""
    files = run.workloads[tiles.LARGE]
    with Detector(run.models[0], detector_batch_sizes=8, **tiles.settings_of(run)) as detector:
        confidence = model.confidence_for(detector, files)
        found = detecting.checked(detector(files, confidence=confidence))
    rows["Ours"] = {"Boxes in an image": statistics.fmean(map(len, found.boxes))}
    show_progress("Ours", rows["Ours"] | {"Confidence": repr(confidence)})
    return confidence


def _predictor(yolos: _Yolos, described: Described, confidence: float, on_gpu: bool) -> Any:
    """Return `get_sliced_prediction` with everything but the picture and the batch size."""
    settings: DetectSettings = described.settings
    assert settings.tile_size
    detection_model = importlib.import_module("sahi").AutoDetectionModel.from_pretrained(
        "ultralytics",
        model=yolos,
        device="cuda:0" if on_gpu else "cpu",
        confidence_threshold=confidence,
        category_mapping={str(number): name for number, name in described.names.items()},
        image_size=settings.width,
    )
    return functools.partial(
        importlib.import_module("sahi.predict").get_sliced_prediction,
        detection_model=detection_model,
        slice_width=settings.tile_size[0],
        slice_height=settings.tile_size[1],
        overlap_width_ratio=settings.tile_overlap,
        overlap_height_ratio=settings.tile_overlap,
        perform_standard_pred=settings.tile_whole,
        force_postprocess_type=True,
        verbose=0,
    )


def sliced_prediction(run: Run) -> list[Table]:
    """Time SAHI from one thread. If the settings give `confidence`, no `Detector` opens."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    files, described, rows = run.workloads[tiles.LARGE], tiles.described_for(run), Rows()
    is_given = "confidence" in run.settings
    confidence = described.settings.confidence if is_given else _our_confidence(run, rows)
    views, yolos = detecting.views_of(files, described.settings), _Yolos(run.models[0])
    predict = _predictor(yolos, described, confidence, run.on_gpu)

    def measure(paths: list[Path], batch_size: int) -> dict[str, Cell]:
        turns, results = itertools.cycle(paths), dict[Path, Any]()

        def step() -> None:
            path = next(turns)
            results[path] = predict(str(path), batch_size=batch_size)

        step()  # opens the sessions
        provider = yolos.for_size(1).predictor.model.session.get_providers()[0]
        if run.on_gpu and provider != "CUDAExecutionProvider":
            raise RuntimeError(f"Ultralytics runs the model with {provider}")
        windows = [_WINDOWS_IN_A_CALL * run.window_s] * timing.WINDOWS
        speed = timing.measure(step, 1, windows, run.window_s / 100)
        last = results[paths[1 % len(paths)]].durations_in_seconds
        return {
            "Views/s": views * speed.steps_per_second,
            "Images/s": speed.steps_per_second,
            "Boxes in an image": statistics.fmean(
                len(each.object_prediction_list) for each in results.values()
            ),
            "Busy cores": speed.busy_cores,
            **{f"{stage}, ms": 1000 * seconds for stage, seconds in last.items()},
        }

    with tempfile.TemporaryDirectory() as scratch:  # SAHI decodes only from a path
        paths = [Path(scratch, f"{index}.jpg") for index in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        for size in _SLICES_IN_A_BATCH:
            add_row(rows, f"SAHI, batch_size={size}", functools.partial(measure, paths, size))
    return [Table(f"SAHI on {tiles.LARGE} files, with {views:g} views of each", rows)]
