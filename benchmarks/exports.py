"""`Detector` on several ONNX files: its rate, its start, and its GPU memory beside the estimate."""

import functools
import statistics
import time
from pathlib import Path

from benchmarks import model, timing
from benchmarks.library import in_a_new_process
from benchmarks.report import Cell, Run, Table, show_progress
from triton_letterbox import Detector
from triton_letterbox.core.settings import MB
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec.templates import MAX_BATCH_SIZE
from triton_letterbox.networks import footprint
from triton_letterbox.networks.inference import describe
from triton_letterbox.pipeline import context_size, memory_split

_BATCHES_IN_A_CALL = 16
_TENSORS = 3  # a Detector keeps as many batches under way


def _estimate(path: Path, run: Run) -> int:
    described = describe(path, run.settings)
    tensor = memory_split.output_bytes(described.settings, MAX_BATCH_SIZE, frozenset({"images"}))
    return footprint.gpu_bytes(described, MAX_BATCH_SIZE) + _TENSORS * tensor


def measure(path: Path, run: Run) -> dict[str, Cell]:
    """Return the row of one file. This process must not have used the GPU yet."""
    context_size.measure(0)  # makes the context, which is not counted
    nvml, windows = context_size.Nvml(cuda.uuid_of(0)), [run.window_s] * timing.WINDOWS
    before, start = nvml.used(), time.perf_counter()
    with Detector(path, device="cuda", **run.settings) as detector:
        row: dict[str, Cell] = {"Start, s": time.perf_counter() - start}
        for name, files in run.batches().items():
            call = functools.partial(detector, confidence=model.confidence_for(detector, files))
            step = functools.partial(call, files * _BATCHES_IN_A_CALL)
            row[name] = len(files) * _BATCHES_IN_A_CALL * timing.steps_per_second(step, 1, windows)
            row[f"{name} boxes"] = statistics.mean(map(len, call(files).boxes))
        row["GPU memory, MB"] = (nvml.used() - before) / MB
    row["Estimated, MB"] = _estimate(path, run) / MB
    show_progress(path.name, row)
    return row


def side_by_side(run: Run) -> list[Table]:
    rows = {path.name: in_a_new_process(measure, path, run) for path in run.models}
    return [Table("Detector on one long list: images per second", rows)]
