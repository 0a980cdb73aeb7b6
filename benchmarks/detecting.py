"""The figures that the parts on tiles and on a second model take of a detector."""

import functools
import io
import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from benchmarks import gauges, timing
from benchmarks.model import Detect
from benchmarks.report import Cell, Run
from triton_letterbox.core import tiles
from triton_letterbox.core.results import Detections
from triton_letterbox.core.settings import DetectSettings

_WINDOWS_IN_A_CALL = 4  # about as many as one long list takes
_PAUSE_S = 0.01  # between the calls that are timed beside a load


def size_of(file: bytes) -> tuple[int, int]:
    return Image.open(io.BytesIO(file)).size


def views_of(files: list[bytes], settings: DetectSettings) -> float:
    """Return the network's inputs for an image, on average: its tiles and the whole picture."""
    if not settings.tile_size:
        return 1
    counts = (tiles.count(size_of(f), settings.tile_size, settings.tile_overlap) for f in files)
    return statistics.fmean(count + (settings.tile_whole and count > 1) for count in counts)


def checked(found: Detections) -> Detections:
    if any(found.errors):
        raise RuntimeError(f"an image failed: {next(filter(None, found.errors))}")
    return found


def long_list(files: list[bytes], length: int) -> list[bytes]:
    return list(itertools.islice(itertools.cycle(files), length))


def throughput(
    detect: Detect, files: list[bytes], drain: gauges.Drain, run: Run
) -> tuple[dict[str, float], dict[str, Cell]]:
    """Time whole calls on one list, and return their figures and the counters for one image."""
    results: list[Detections] = []
    drain()
    windows = [_WINDOWS_IN_A_CALL * run.window_s] * timing.WINDOWS
    speed = timing.measure(lambda: results.append(detect(files)), 1, windows, warm_up_s=0)
    boxes = [len(each) for found in results for each in checked(found).boxes]
    row = {
        "Images/s": len(files) * speed.steps_per_second,
        "Boxes in an image": statistics.fmean(boxes),
        "Busy cores": speed.busy_cores,
    }
    return row, gauges.per_image(drain(), len(boxes))


def _latencies(
    detect: Detect, files: Iterable[bytes], goes_on: Callable[[], bool], pause_s: float = 0
) -> dict[str, Cell]:
    times: list[float] = []
    for file in itertools.cycle(files):
        time.sleep(pause_s)
        if times and not goes_on():
            break
        start = time.perf_counter()
        checked(detect([file]))
        times.append(1000 * (time.perf_counter() - start))
    p50, p99 = np.percentile(times, (50, 99))
    return {"p50": p50, "p99": p99, "Longest": max(times), "Calls": str(len(times))}


def latency(detect: Detect, files: list[bytes], seconds: float) -> dict[str, Cell]:
    """Return the milliseconds of calls with one image, which follow each other for a while."""
    checked(detect(files[:1]))
    end = time.perf_counter() + seconds
    return _latencies(detect, files, lambda: time.perf_counter() < end)


def latency_beside(load: timing.Step, detect: Detect, files: list[bytes]) -> dict[str, Cell]:
    """Return the same for as long as `load` lasts in another thread."""
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(load)
        row = _latencies(detect, files, lambda: not job.done(), _PAUSE_S)
        job.result()
    return row


def at(detect: Detect, confidence: float) -> Detect:
    return functools.partial(detect, confidence=confidence)
