"""The GPU's time in each kernel, and for baseline JPEG the least that its hardware allows."""

import collections
import contextlib
import functools
import io
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from PIL import JpegImagePlugin

from benchmarks import ours
from benchmarks.report import Run, Table, show_progress
from benchmarks.timing import steps_per_second
from triton_letterbox import Letterbox
from triton_letterbox.gpu import cuda
from triton_letterbox.gpu.driver import Kernel, Stream
from triton_letterbox.gpu.workspace import DeviceBuffer, PinnedBuffer

_REPEATS, _LEAST_REPEATS, _ENOUGH_S = 15, 3, 1.0
_COPIES = "all copies"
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


@contextlib.contextmanager
def _recording(cupy: Any) -> Iterator[list[tuple[str, tuple[Any, Any]]]]:
    """Put events around every launch and copy, and make each wait for the one before it.

    Without that wait, work on other streams would be counted in a kernel's time.
    """
    recorded: list[tuple[str, tuple[Any, Any]]] = []
    lock, launch, copy = threading.Lock(), Stream.launch, Stream.copy

    def record(name: str, queue: Stream, work: Callable[[], object]) -> None:
        with lock:
            if recorded:
                _, (_, previous_end) = recorded[-1]
                queue.cupy_stream.wait_event(previous_end)
            recorded.append((name, _timed(cupy, queue, work)))

    def timed_launch(queue: Stream, kernel: Kernel, *rest: Any, **options: Any) -> None:
        record(kernel.name, queue, functools.partial(launch, queue, kernel, *rest, **options))

    def timed_copy(queue: Stream, *rest: Any) -> None:
        record(_COPIES, queue, functools.partial(copy, queue, *rest))

    with mock.patch.multiple(Stream, launch=timed_launch, copy=timed_copy):
        yield recorded


def kernel_seconds(letterbox: Letterbox, files: list[bytes]) -> dict[str, float]:
    """Return the GPU's time for one batch in each kernel and in copies, whichever decoders run."""
    cupy, deadline = cuda.load_cupy(), time.perf_counter() + _ENOUGH_S
    runs: list[dict[str, float]] = []
    while len(runs) < (_REPEATS if time.perf_counter() < deadline else _LEAST_REPEATS):
        with _recording(cupy) as recorded:
            letterbox(files)
        runs.append(collections.defaultdict(float))
        for name, events in recorded:
            runs[-1][name] += _seconds(cupy, events)
    return {name: statistics.median(run[name] for run in runs) for name in list(runs[-1])}


def _block_count(jpeg: bytes) -> int:
    """Count the blocks of 8 x 8 samples in a JPEG file."""
    picture = JpegImagePlugin.JpegImageFile(io.BytesIO(jpeg))
    across, down = (max(component[axis] for component in picture.layer) for axis in (1, 2))
    units = -(-picture.width // (8 * across)) * -(-picture.height // (8 * down))
    return int(units * sum(component[1] * component[2] for component in picture.layer))


def least_bytes(files: list[bytes]) -> dict[str, int]:
    """What each stage must read and write, if it touched its input and its output once each."""
    stream, blocks = sum(map(len, files)), sum(map(_block_count, files))
    return {
        "unstuff": 2 * stream,
        "synchronise": stream,
        "index": stream + 8 * blocks,
        "blocks": stream + 72 * blocks,
        "render": len(files) * 3 * 640 * 640 * 4,  # it need not read every sample
    }


def _in_kernels(seconds: dict[str, float]) -> float:
    return sum(each for name, each in seconds.items() if name != _COPIES)


def _beside_the_limits(run: Run, kernels: dict[str, dict[str, float]]) -> Table:
    """Group the kernels' seconds of each baseline JPEG workload into its stages."""
    over_pcie, in_memory = bandwidths()
    rows: dict[str, dict[str, float]] = {name: {} for name in ("upload", *STAGES, "all kernels")}
    for workload, files in run.jpeg_batches().items():
        size, seconds, least = sum(map(len, files)), kernels[workload], least_bytes(files)
        taken = {stage: sum(seconds.get(k, 0) for k in names) for stage, names in STAGES.items()}
        times = {stage: (taken[stage], least[stage] / in_memory) for stage in STAGES}
        times["all kernels"] = _in_kernels(seconds), sum(least.values()) / in_memory
        times["upload"] = copy_seconds(size, from_host=True), size / over_pcie
        for stage, (measured, limit) in times.items():
            rows[stage][workload] = 1e6 * measured / len(files)
            rows[stage][f"{workload} limit"] = 1e6 * limit / len(files)
    links = f"PCIe {over_pcie / 1e9:.0f} GB/s, memory {in_memory / 1e9:,.0f} GB/s"
    return Table(f"Microseconds per image at batch {run.batch} ({links})", rows)


def by_stage(run: Run) -> list[Table]:
    kernels: dict[str, dict[str, float]] = {}
    rows: dict[str, dict[str, float]] = {}
    with ours.opened(on_gpu=True) as letterbox:
        for workload, files in run.batches().items():
            call_s = 1 / steps_per_second(functools.partial(letterbox, files), 1, [run.window_s])
            seconds = kernels[workload] = kernel_seconds(letterbox, files)
            totals = {"all kernels": _in_kernels(seconds), "a whole call, from 1 thread": call_s}
            column = {name: 1e6 * each / len(files) for name, each in (seconds | totals).items()}
            show_progress(f"{workload}, microseconds per image", column)
            for name, microseconds in column.items():
                rows.setdefault(name, {})[workload] = microseconds
    in_order = sorted(rows, key=lambda name: name in (_COPIES, *totals))
    title = f"Microseconds per image at batch {run.batch}, with each kernel timed alone"
    tables = [Table(title, {name: rows[name] for name in in_order})]
    return tables + ([_beside_the_limits(run, kernels)] if run.jpeg_batches() else [])
