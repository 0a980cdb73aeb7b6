"""Each decoder beside a busy detector: in another process, as under Triton, and in the same."""

import multiprocessing
import threading
import time
from typing import Any

from benchmarks.ours import ENGINES
from benchmarks.report import Run, Table
from triton_letterbox import Letterbox
from triton_letterbox.gpu import cuda

_PACED_PER_S = {"coco": 2000, "1080p": 2000, "12mp": 500}
_SPAWN = multiprocessing.get_context("spawn")
_LAYERS = 20
_LAYER = """
extern "C" __global__ void layer(float* out) {
  float a = threadIdx.x, b = blockIdx.x;
  for (int i = 0; i < 1500; i++) a = a * 0.999f + b, b = b * 0.998f + a * 1e-6f;
  out[blockIdx.x * blockDim.x + threadIdx.x] = a + b;
}
"""


def _detect(batches: Any, stop: Any) -> None:
    """Keeps every SM busy with arithmetic, and waits once in each of its batches."""
    cupy = cuda.load_cupy()
    layer = cupy.RawKernel(_LAYER, "layer")
    blocks = 32 * cupy.cuda.Device().attributes["MultiProcessorCount"]
    out = cupy.empty((blocks, 256), "f4")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        while not stop.value:
            for _ in range(_LAYERS):
                layer((blocks,), (256,), (out,))
            stream.synchronize()
            batches.value += 1


def _share(
    letterbox: Letterbox, files: list[bytes], limit: float, batches: Any, seconds: float
) -> tuple[float, float]:
    """Our images and the detector's batches per second, if we are sent `limit` at most."""
    letterbox(files)
    start, before, images = time.perf_counter(), batches.value, 0
    while (spent := time.perf_counter() - start) < seconds:
        if images > spent * limit:
            time.sleep(images / limit - spent)
        else:
            images += len(letterbox(files))
    return images / spent, (batches.value - before) / spent


def beside_a_detector(run: Run) -> list[Table]:
    places = {"another process": _SPAWN.Process, "the same process": threading.Thread}
    return [_table(run, place, kind) for place, kind in places.items()]


def _table(run: Run, place: str, kind: Any) -> Table:
    batches, stop = _SPAWN.RawValue("q"), _SPAWN.RawValue("b")
    detector = kind(target=_detect, args=(batches, stop), daemon=True)
    detector.start()
    rows: dict[str, dict[str, float]] = {}
    seconds = 3 * run.window_s
    try:
        while batches.value < 100:
            detector.join(0.05)
            if not detector.is_alive():
                raise RuntimeError("the stand-in detector has ended")
        before = batches.value
        time.sleep(seconds)
        alone = (batches.value - before) / seconds
        for decoders in ("cuda_jpeg,cpu", ENGINES):
            with Letterbox(device="cuda", decoders=decoders) as letterbox:
                for name, files in run.jpeg_batches().items():
                    for pace, limit in (("paced", _PACED_PER_S[name]), ("flat out", 1e9)):
                        ours, theirs = _share(letterbox, files, limit, batches, seconds)
                        label = f"{decoders}, {pace}"
                        rows.setdefault(f"{label}: images per second", {})[name] = ours
                        rows.setdefault(f"{label}: detector, %", {})[name] = 100 * theirs / alone
    finally:
        stop.value = 1
        detector.join()
    return Table(f"Beside a detector in {place}, which alone takes {1e3 / alone:.1f} ms", rows)
