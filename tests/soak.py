"""Mixed and bad files through a real Triton whose workers are killed: soak [IMAGES] [SEED].

It fails unless every request is answered, every good image is right, and memory levels off.
"""

import collections
import contextlib
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from tests.support import (
    CORPUS,
    HAS_GPU,
    LOSSLESS,
    bad_files,
    encode,
    faulty,
    half,
    jpeg,
    lossless,
    scene,
)
from tests.support.served.harness import add_model, serving
from triton_letterbox import Letterbox
from triton_letterbox.gpu import cuda
from triton_letterbox.pipeline.context_size import Nvml

SETTINGS = {"width": 320, "height": 320, "dtype": "uint8"}
BAD_SHARE = 0.05
INSTANCES, CLIENTS = 4 if HAS_GPU else 2, 40
KILL_EVERY_S = 2
SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT)
PERIODS = 5
MOST_GROWTH = 1.05  # of the last period's peak over the earlier ones'


def good_files(chance):
    """Groups of files, and the share of the traffic that each group gets."""

    def pictures(count, least, most):
        sides = [[chance.randint(least, most) for _ in range(2)] for _ in range(count)]
        return [scene(width, height, seed) for seed, (width, height) in enumerate(sides)]

    def jpegs(*arguments, **options):
        return [
            encode(pixels, orientation=n % 8 + 1, subsampling=n % 3, **options)
            for n, pixels in enumerate(pictures(*arguments))
        ]

    others = [lossless(kind, pixels) for kind in LOSSLESS for pixels in pictures(2, 100, 700)]
    others += [encode(p, name) for name in ("GIF", "PPM", "AVIF") for p in pictures(2, 100, 700)]
    groups = [(jpegs(100, 1, 900), 65), (jpegs(12, 1000, 2200), 12), (jpegs(3, 3000, 4500), 1)]
    groups += [(jpegs(10, 100, 1200, progressive=True), 6), (others, 8)]
    if corpus := [path.read_bytes() for path in sorted(CORPUS.glob("*/*"))]:
        groups.append((corpus, 8))
    return groups


def damaged_files():
    cut = [lossless(kind, scene(300, 200)) for kind in ("png", "jp2")]
    cut += [jpeg(progressive=True), encode(scene(300, 200), "GIF")]
    files = dict(bad_files().values()) | {half(file): "truncated" for file in cut}
    return files | {half(jpeg(1500, 1000)) + b"\xff\xd9": "truncated"}


def check(batch, row, code, expected):
    """What is wrong with one row, if anything."""
    error = batch.errors[row]
    if (error and error.code) != code:
        return f"{error} in place of {code}"
    if code:
        return None if (batch.images[row] == 114).all() else "a failed row that is not padding"
    image, size = expected
    decoder = batch.info[row]["decoder"]
    if not np.array_equal(batch.images[row], image):
        levels = np.abs(batch.images[row].astype(int) - image).max()
        if levels > 3 or decoder != "nvimgcodec":
            return f"{batch.info[row]['format']} {levels} levels off on {decoder}"
    return None if (batch.source_size[row] == size).all() else "a wrong size"


def host_bytes(pid):
    total = 0
    for process in (server := psutil.Process(pid), *server.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def soak(count, seed=0):
    """The counts of outcomes, and for each kind of memory its peak in each period."""
    chance, bad = random.Random(seed), damaged_files()
    groups, shares = zip(*good_files(chance), strict=True)
    with Letterbox(device="cpu", **SETTINGS) as reference:
        good = [file for group in groups for file in group]
        right = reference(good)
    assert not any(right.errors)
    expected = dict(zip(good, zip(right.images, right.source_size, strict=True), strict=True))
    files = [
        chance.choice(list(bad) if chance.random() < BAD_SHARE else group)
        for group in chance.choices(groups, shares, k=count)
    ]
    requests, start = [], 0
    while start < count:
        requests.append(files[start : start + chance.choice((1, 1, 2, 8))])
        start += len(requests[-1])
    outcomes, lock = collections.Counter(), threading.Lock()
    gauges = {"GPU": Nvml(cuda.uuid_of(0)).used} if HAS_GPU else {}

    def send(request):
        batch = triton.infer(np.array(request, object)[:, None], on_error="mark")
        with lock:
            outcomes["images"] += len(request)
            for row, file in enumerate(request):
                fault = check(batch, row, bad.get(file), expected.get(file))
                kind = bad.get(file) or f"by {batch.info[row]['decoder']}"
                outcomes[f"WRONG: {fault}" if fault else kind] += 1

    with tempfile.TemporaryDirectory() as scratch:
        models = Path(scratch, "models")
        as_bytes = [("UINT8 dims: [ -1 ] allow_ragged_batch: true", "STRING dims: [ 1 ]")]
        add_model(models, edits=as_bytes, instances=INSTANCES, **SETTINGS)
        with serving(models) as triton, ThreadPoolExecutor(CLIENTS) as pool:
            gauges["host"] = lambda: host_bytes(triton.pid)
            peaks = {name: [0] * PERIODS for name in gauges}
            calls, next_kill = [pool.submit(send, request) for request in requests], 0
            while not calls[-1].done():
                period = min(outcomes["images"] * PERIODS // count, PERIODS - 1)
                for name, gauge in gauges.items():
                    peaks[name][period] = max(peaks[name][period], gauge() >> 20)
                if time.monotonic() > next_kill and (workers := faulty.workers(triton.pid)):
                    with lock, contextlib.suppress(psutil.NoSuchProcess):
                        chance.choice(workers).send_signal(chance.choice(SIGNALS))
                        outcomes["workers killed"] += 1
                    next_kill = time.monotonic() + KILL_EVERY_S
                time.sleep(0.2)
            for call in calls:
                call.result()
            outcomes["requests"] = len(calls)
            for decoder in ("cpu", "nvimgcodec"):
                restarts = triton.metric("worker_restarts_total", decoder=decoder)
                outcomes[f"{decoder} restarts"] = int(restarts)
    return outcomes, peaks


def main(count=100_000, seed=0):
    start = time.monotonic()
    outcomes, peaks = soak(count, seed)
    print(f"{time.monotonic() - start:.0f} s:", dict(sorted(outcomes.items())))
    print(f"Peak MB in each of {PERIODS} periods:", peaks)
    assert outcomes["images"] == count
    assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")]
    assert all(peak[-1] <= MOST_GROWTH * max(peak[:-2]) for peak in peaks.values())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
