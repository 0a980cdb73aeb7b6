"""The GPU's time in each stage, beside the least that its links and memory allow."""

import collections
import functools
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks.report import Run, Table
from triton_letterbox import Letterbox
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cuda_jpeg.decoder import CudaJpeg
from triton_letterbox.decode.cuda_jpeg.layout import Layout
from triton_letterbox.gpu import cuda
from triton_letterbox.gpu.driver import Kernel, Stream
from triton_letterbox.gpu.workspace import DeviceBuffer, PinnedBuffer
from triton_letterbox.pipeline.plan import plan_letterbox

_REPEATS = 15
_PROBE_BYTES = 256 << 20
STAGES = {
    "unstuff": ("count_bytes", "unstuff"),
    "synchronise": ("settle_spans", "join_spans", "try_entries", "follow_trials"),
    "index": ("index_blocks", "carry_dc"),
    "blocks": ("decode_blocks",),
    "render": ("letterbox", "antialias"),
}


def _timed(cupy: Any, queue: Stream, work: Callable[[], object]) -> tuple[Any, Any]:
    events = cupy.cuda.Event(), cupy.cuda.Event()
    events[0].record(queue.cupy_stream)
    work()
    events[1].record(queue.cupy_stream)
    return events


def _seconds(cupy: Any, events: tuple[Any, Any]) -> float:
    events[1].synchronize()
    return float(cupy.cuda.get_elapsed_time(*events)) / 1e3


def copy_seconds(size: int, from_host: bool) -> float:
    """Of one copy into GPU memory, from pinned memory or from the GPU itself."""
    gpu = cuda.Gpu(None)
    buffers = DeviceBuffer(gpu), (PinnedBuffer if from_host else DeviceBuffer)(gpu)
    with gpu.selected():
        queue = Stream(gpu.cupy)
        to, source = (buffer.reserve(size) for buffer in buffers)
        copy = functools.partial(queue.copy, to, source, size)
        times = [_seconds(gpu.cupy, _timed(gpu.cupy, queue, copy)) for _ in range(_REPEATS)]
    return statistics.median(times)


def bandwidths() -> tuple[float, float]:
    """Bytes per second over PCIe, and read plus written in the GPU's memory."""
    over_pcie, within = (copy_seconds(_PROBE_BYTES, from_host) for from_host in (True, False))
    return _PROBE_BYTES / over_pcie, 2 * _PROBE_BYTES / within


def kernel_seconds(files: list[bytes], **settings: Any) -> dict[str, float]:
    """Of each kernel for one batch, with its sub-batches run one after another."""
    launches: list[tuple[str, tuple[Any, Any]]] = []
    launch, cupy = Stream.launch, cuda.load_cupy()

    def timed_launch(queue: Stream, kernel: Kernel, *rest: Any) -> None:
        launches.append((kernel.name, _timed(cupy, queue, lambda: launch(queue, kernel, *rest))))

    runs = []
    with (
        mock.patch.object(Stream, "launch", timed_launch),
        mock.patch.object(CudaJpeg, "max_in_flight", 1),
        Letterbox(device="cuda", decoders="cuda_jpeg", **settings) as letterbox,
    ):
        for _ in range(_REPEATS):
            launches.clear()
            letterbox(files)
            runs.append(collections.defaultdict[str, float](float))
            for name, events in launches:
                runs[-1][name] += _seconds(cupy, events)
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def least_bytes(files: list[bytes]) -> dict[str, int]:
    """What each stage must read and write, if it touched its input and its output once each."""
    plan = Layout(plan_letterbox([memoryview(file) for file in files], Settings()).images)
    stream, blocks = sum(map(len, files)), sum(plan.block_counts)
    return {
        "unstuff": 2 * stream,
        "synchronise": stream,
        "index": stream + 8 * blocks,
        "blocks": stream + 72 * blocks,
        "render": len(files) * 3 * 640 * 640 * 4,  # it need not read every sample
    }


def by_stage(run: Run) -> list[Table]:
    over_pcie, in_memory = bandwidths()
    rows: dict[str, dict[str, float]] = {name: {} for name in ("upload", *STAGES, "all kernels")}
    for workload, files in run.jpeg_batches().items():
        size, seconds, least = sum(map(len, files)), kernel_seconds(files), least_bytes(files)
        taken = {stage: sum(seconds.get(k, 0) for k in names) for stage, names in STAGES.items()}
        times = {stage: (taken[stage], least[stage] / in_memory) for stage in STAGES}
        times["all kernels"] = sum(taken.values()), sum(least.values()) / in_memory
        times["upload"] = copy_seconds(size, from_host=True), size / over_pcie
        for stage, (measured, limit) in times.items():
            rows[stage][workload] = 1e6 * measured / len(files)
            rows[stage][f"{workload} limit"] = 1e6 * limit / len(files)
    links = f"PCIe {over_pcie / 1e9:.0f} GB/s, memory {in_memory / 1e9:,.0f} GB/s"
    return [Table(f"Microseconds per image at batch {run.batch} ({links})", rows)]
