"""Through Triton: `detect` beside the ensemble, and what the flag for GPU outputs is worth."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import served
from benchmarks.report import Run, Table
from benchmarks.timing import steps_per_second
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import templates
from triton_letterbox.networks.interface import DetectorSpec

_YOLO = """
backend: "python"
max_batch_size: 32
dynamic_batching { }
input { name: "x" data_type: TYPE_FP32 dims: [ 3, 640, 640 ] }
output { name: "y" data_type: TYPE_FP32 dims: [ 84, 8400 ] }
parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }
"""
_FACTS = ("shift", "scale")
_BOXES = ("boxes", "scores", "classes", "count")


def _add_detect(models: Path, name: str, run: Run, count: int, with_boxes: bool) -> None:
    chosen = served.placed(run) | {"detector": "yolo"}
    if with_boxes:
        outputs = templates.ours(DetectSettings.parse(chosen), _BOXES)
    else:
        chosen |= {"detector": "sink", "detector_format": "raw"}
        outputs = {"y": ("TYPE_FP32", [1])} | templates.ours(DetectSettings.parse(chosen), _FACTS)
    served.add_python_model(models, name, "Detect", templates.config_text(chosen, count, outputs))


def _add_ensemble(models: Path, name: str, run: Run, count: int, with_boxes: bool) -> None:
    config = templates.config_text(served.placed(run), count)
    if not with_boxes:
        served.add_ensemble(models, name, "Ours", config)
        return
    served.add_python_model(models, f"{name}_step", "Ours", config)
    facts = templates.ours(DetectSettings(detector="yolo"), _FACTS)
    detector, outputs = DetectorSpec("yolo", "x", {}, 32), {"y": ("TYPE_FP32", [84, 8400])}
    text = templates.ensemble_text(f"{name}_step", facts, detector, outputs)
    served.add_model(models, name, text)


def beside_the_ensemble(run: Run) -> list[Table]:
    contenders = {
        "Ensemble": (_add_ensemble, False, served.INSTANCES),
        "detect": (_add_detect, False, served.INSTANCES),
        "Ensemble that returns YOLO's tensor": (_add_ensemble, True, (2,)),
        "detect that returns YOLO's boxes": (_add_detect, True, (2, 4)),
    }
    rows = {}
    with served.prepared(run) as (scratch, inputs):
        for index, (label, (add, with_boxes, counts)) in enumerate(contenders.items()):
            models = scratch / str(index)
            if with_boxes:
                served.add_python_model(models, "yolo", "Yolo", _YOLO)
            else:
                served.add_sink(models)
            for count in counts:
                add(models, f"of{count}", run, count, with_boxes)
            with served.serving(models) as url:
                for count in counts:
                    rows[f"{label}, {count}"] = served.timed_row(url, f"of{count}", inputs, run)
    return [Table(served.TITLE, rows)]


def _copy_rates(run: Run) -> Table:
    """Any model's copies use ordinary memory under the flag, where they used pinned memory."""
    cupy = cuda.load_cupy()
    on_gpu = cupy.zeros((8, 3, 640, 640), np.float32)
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(on_gpu.nbytes), np.float32, on_gpu.size)
    hosts = {"Pinned": pinned.reshape(on_gpu.shape), "Ordinary": on_gpu.get()}

    def rate(copy: Callable[[], object]) -> float:
        def step() -> None:
            copy()
            cupy.cuda.runtime.deviceSynchronize()

        return float(steps_per_second(step, 1, [run.window_s] * 3) * on_gpu.nbytes / 1e9)

    rows = {
        name: {
            "To the GPU": rate(functools.partial(on_gpu.set, host)),
            "From it": rate(functools.partial(on_gpu.get, out=host)),
        }
        for name, host in hosts.items()
    }
    return Table("GB/s of copies of 8 tensors", rows)


def with_and_without_the_flag(run: Run) -> list[Table]:
    """The preset `dali` in an ensemble, under the flags of `serve` and under Triton's defaults."""
    rows = {}
    with served.prepared(run) as (scratch, inputs):
        for label, safe in ("GPU outputs", True), ("Host outputs", False):
            models = scratch / str(safe)
            served.add_sink(models)
            served.add_ensemble(models, "dali", "Ours", templates.config_text({"preset": "dali"}))
            with served.serving(models, safe=safe) as url:
                rows[f"{label}, 2"] = served.timed_row(url, "dali", inputs, run)
    return [Table(served.TITLE, rows), _copy_rates(run)]
