"""Mixed and bad files through a model whose workers are killed: python -m tests.soak 100000

It fails unless every request is answered, every good image is right, and memory levels off.
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

from letterbox_client import Client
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
    onnx_models,
    scene,
)
from tests.support.served.harness import add_model, serving
from triton_letterbox import Detector, Letterbox
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import repository
from triton_letterbox.networks.inference import describe
from triton_letterbox.pipeline.context_size import Nvml

SETTINGS = {"width": 320, "height": 320, "dtype": "uint8"}
VIEW_SETTINGS = {"tile_size": 512, "max_tiles": 128, "max_detections": 20, "confidence": 0.45}
VIEW_SETTINGS |= {"second_preset": "imagenet", "second_classes": "red,blue"}
BAD_SHARE = 0.05
INSTANCES, CLIENTS = 4 if HAS_GPU else 2, 40
KILL_EVERY_S = 2
SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT)
PERIODS = 5
MOST_GROWTH = 1.05  # of the last period's memory over the earlier ones'


def good_files(chance, with_corpus):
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
    if with_corpus and (corpus := [path.read_bytes() for path in sorted(CORPUS.glob("*/*"))]):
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


def restarts_in(triton):
    return {
        f"{decoder} restarts": int(triton.metric("worker_restarts_total", decoder=decoder))
        for decoder in ("cpu", "nvimgcodec")
    }


@contextlib.contextmanager
def served_letterbox(scratch, good, bad):
    """Yield the `pid` to watch, `send`, which gives an outcome for each file, and `totals`."""
    with Letterbox(device="cpu", **SETTINGS) as reference:
        right = reference(good)
    assert not any(right.errors)
    expected = dict(zip(good, zip(right.images, right.source_size, strict=True), strict=True))

    def send(request):
        batch = triton.infer(np.array(request, object)[:, None], on_error="mark")
        for row, file in enumerate(request):
            fault = check(batch, row, bad.get(file), expected.get(file))
            kind = bad.get(file) or f"by {batch.info[row]['decoder']}"
            yield f"WRONG: {fault}" if fault else kind

    as_bytes = [("UINT8 dims: [ -1 ] allow_ragged_batch: true", "STRING dims: [ 1 ]")]
    add_model(scratch / "models", edits=as_bytes, instances=INSTANCES, **SETTINGS)
    with serving(scratch / "models") as triton:
        yield SimpleNamespace(pid=triton.pid, send=send, totals=lambda: restarts_in(triton))


def view_models(scratch):
    """Write a detector and a second model, and return the first's path and all the settings.

    Both add up bytes and multiply no matrices, so a GPU ranks the boxes just as the CPU does.
    """
    graph, corners = onnx_models.Graph(dtype=np.uint8), onnx_models.boxes()
    base, slopes = np.zeros((2, 7, 84), np.float32)
    base[:2, :3] = (corners[:, :2] + corners[:, 2:]).T / 2
    base[2:4, :3] = (corners[:, 2:] - corners[:, :2]).T
    slopes[4:, :3] = np.eye(3)
    means = graph.node("Gather", graph.means, np.array([0, 0, 0, 0, 0, 1, 2])[:, None], axis=1)
    graph.output("output0", graph.node("Add", graph.node("Mul", means, slopes), base), base.shape)
    detector = graph.save(scratch / "detector.onnx", onnx_models.ultralytics_metadata())
    second = onnx_models.classifier(scratch / "second.onnx", dtype=np.uint8)
    return detector, VIEW_SETTINGS | {"second_model": second}


def view_outcomes(detect, detector, settings, good, bad):
    """Return a `send` that holds the results of `detect` to those of an idle `Detector`."""
    with Detector(detector, device="cpu", **settings) as reference:
        right = reference(good)
    assert not any(right.errors)
    places = {file: place for place, file in enumerate(good)}

    def compared(found, row):
        outputs = {"second": found.second[row]["logits"]}
        names = "boxes", "scores", "classes", "has_second"
        return outputs | {name: getattr(found, name)[row] for name in names}

    def outcome(found, row, file):
        error = found.errors[row]
        if (error and error.code) != bad.get(file):
            return f"WRONG: {error} in place of {bad.get(file)}"
        if error:
            return "WRONG: a failed image has boxes" if len(found.boxes[row]) else error.code
        expected = compared(right, places[file])
        for name, values in compared(found, row).items():
            if values.shape != expected[name].shape or not np.allclose(values, expected[name]):
                return f"WRONG: {name}"
        return "with crops" if found.has_second[row].any() else "without crops"

    def send(request):
        found = detect(request)
        return [outcome(found, row, file) for row, file in enumerate(request)]

    return send


@contextlib.contextmanager
def served_views(scratch, good, bad):
    """The model that `init` writes for tiles and a second model."""
    detector, settings = view_models(scratch)
    repository.write_onnx(scratch / "models", describe(detector, settings))
    with (
        serving(scratch / "models") as triton,
        Client(triton.address.url("grpc"), in_flight=2 * CLIENTS) as client,
    ):

        def totals():
            views = {f"{k}s": int(triton.metric("views_total", kind=k)) for k in ("tile", "crop")}
            return views | restarts_in(triton)

        send = view_outcomes(client.detect, detector, settings, good, bad)
        yield SimpleNamespace(pid=triton.pid, send=send, totals=totals)


@contextlib.contextmanager
def views_in_process(scratch, good, bad):
    """One `Detector` with tiles and a second model, which all the clients' threads share."""
    path, settings = view_models(scratch)
    with Detector(path, **settings) as detector:
        send = view_outcomes(detector, path, settings, good, bad)
        yield SimpleNamespace(pid=os.getpid(), send=send, totals=dict)


TARGETS = {"letterbox": served_letterbox, "views": served_views, "detector": views_in_process}


def requests_of(count, chance, groups, shares, bad):
    files = [
        chance.choice(list(bad) if chance.random() < BAD_SHARE else group)
        for group in chance.choices(groups, shares, k=count)
    ]
    requests, start = [], 0
    while start < count:
        requests.append(files[start : start + chance.choice((1, 1, 2, 8))])
        start += len(requests[-1])
    return requests


def soak(count, seed=0, target="letterbox"):
    """The counts of outcomes, and for each kind of memory its readings in each period, in MB."""
    chance, bad, has_views = random.Random(seed), damaged_files(), target != "letterbox"
    # nvImageCodec's pixels may differ from the CPU's in the corpus, and so would the boxes.
    groups, shares = zip(*good_files(chance, with_corpus=not has_views), strict=True)
    if has_views:
        bad[jpeg(60_000, 16)] = "too_large"  # for max_tiles
    good = [file for group in groups for file in group]
    requests = requests_of(count, chance, groups, shares, bad)
    outcomes, lock = collections.Counter(), threading.Lock()
    gauges = {"GPU": Nvml(cuda.uuid_of(0)).used} if HAS_GPU else {}
    of_other_tests = set(faulty.workers())

    def send(request):
        answers = [*model.send(request)]
        with lock:
            outcomes.update(answers, images=len(request))

    with (
        tempfile.TemporaryDirectory() as scratch,
        TARGETS[target](Path(scratch), good, bad) as model,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        gauges["host"] = lambda: host_bytes(model.pid)
        readings = {name: [[] for _ in range(PERIODS)] for name in gauges}
        calls, next_kill = [pool.submit(send, request) for request in requests], 0
        while not calls[-1].done():
            period = min(outcomes["images"] * PERIODS // count, PERIODS - 1)
            is_new = not readings["host"][period]
            for name, gauge in gauges.items():
                readings[name][period].append(gauge() >> 20)
            if is_new:
                now = {name: each[period][0] for name, each in readings.items()}
                print(f"After {outcomes['images']} images, MB:", now, flush=True)
            if time.monotonic() > next_kill and (
                workers := [w for w in faulty.workers(model.pid) if w not in of_other_tests]
            ):
                with lock, contextlib.suppress(psutil.NoSuchProcess):
                    chance.choice(workers).send_signal(chance.choice(SIGNALS))
                    outcomes["workers killed"] += 1
                next_kill = time.monotonic() + KILL_EVERY_S
            time.sleep(0.2)
        for call in calls:
            call.result()
        outcomes.update(model.totals(), requests=len(calls))
    return outcomes, readings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=100_000, help="of images")
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument(
        "--target",
        choices=TARGETS,
        default="letterbox",
        help="the served letterbox, or tiles and a second model: served (views) or in process",
    )
    options, start = parser.parse_args(), time.monotonic()
    outcomes, readings = soak(options.count, options.seed, options.target)
    print(f"{time.monotonic() - start:.0f} s:", dict(sorted(outcomes.items())))
    peaks, medians = (
        {name: [of(period or [0]) for period in periods] for name, periods in readings.items()}
        for of in (max, statistics.median_low)
    )
    print(f"Peak MB in each of {PERIODS} periods:", peaks, "and median MB:", medians)
    assert outcomes["images"] == options.count
    assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")]
    # With held pictures, the host's peak depends on how many large ones happen to meet.
    judged = peaks if options.target == "letterbox" else peaks | {"host": medians["host"]}
    assert all(mb[-1] <= MOST_GROWTH * max(mb[:-2]) for mb in judged.values())


if __name__ == "__main__":
    main()
