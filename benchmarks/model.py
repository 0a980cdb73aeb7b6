"""From files to boxes with an ONNX model: `Detector` and the server, beside the network alone."""

import functools
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import served, timing
from benchmarks.report import Cell, Rows, Run, Table, show_progress
from triton_letterbox import Detector
from triton_letterbox.core.results import Detections
from triton_letterbox.core.settings import MB
from triton_letterbox.deploy import perf_analyzer
from triton_letterbox.gpu import cuda
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.modelspec import repository, templates
from triton_letterbox.networks import gpu_session, session
from triton_letterbox.networks.inference import Described, describe
from triton_letterbox.networks.runtime import open_network
from triton_letterbox.pipeline.context_size import Nvml

WORKLOADS = ("coco", "1080p", "mixed-coco")
BOXES = 20  # for an image, on average
_IN_FLIGHT = (1, 16, 128)
_BATCHES_IN_A_CALL = 64
_CALLERS = 3
_REPLAYS = 8
ALONE = "The network alone"

Detect = Callable[..., Detections]  # a `Detector`, or `Client.detect`


@functools.cache
def _gpu_and_stream() -> tuple[cuda.Gpu, Stream]:
    """Return a stream that outlives every session, since a session uses it as it is destroyed."""
    gpu = cuda.Gpu(None)
    with gpu.selected():
        return gpu, Stream(gpu.cupy)


def _replays(described: Described, batch: int) -> timing.Step:
    """Return a step that runs the network's CUDA graph `_REPLAYS` times, and waits for it."""
    gpu, stream = _gpu_and_stream()
    with gpu.selected(), stream.cupy_stream:
        shapes = session.input_shapes(described, batch)
        inputs = {n: gpu.cupy.ones(s, described.file.inputs[n].dtype) for n, s in shapes.items()}
        graph = gpu_session.as_graph(described, gpu, stream, inputs)
        if not graph:
            raise RuntimeError(
                "the model cannot be a CUDA graph, so it has no rate to compare with"
            )

    def step(kept: object = inputs) -> None:  # the graph reads them, and does not keep them alive
        for _ in range(_REPLAYS):
            graph.replay()
        stream.wait()

    return step


def network_alone(described: Described, run: Run) -> Callable[[], float]:
    """Return a function that gives the network's images per second, on a tensor that is ready."""
    step: timing.Step
    if run.on_gpu:
        step, images = _replays(described, run.batch), _REPLAYS * run.batch
    else:
        shapes, images = session.input_shapes(described, run.batch), run.batch
        inputs = {name: np.ones(shape, np.uint8) for name, shape in shapes.items()}
        step = functools.partial(open_network(described, None, run.batch), inputs)

    def rate() -> float:
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < run.window_s:
            step()
            steps += 1
        return steps * images / (time.perf_counter() - start)

    return lambda: statistics.median(rate() for _ in range(timing.WINDOWS))


def confidence_for(detect: Detect, files: list[bytes], boxes: int = BOXES) -> float:
    """Return the threshold at which these files have this many boxes each, on average."""
    scores = np.sort(np.concatenate(detect(files, confidence=0.001).scores))[::-1]
    return float(scores[min(boxes * len(files), len(scores) - 1)])


def _slowest_new_size_ms(detector: Detector, files: list[bytes], confidence: float) -> float:
    """Return the longest call among the first of each batch size."""
    times = []
    for count in np.random.default_rng(0).permutation(len(files)) + 1:
        start = time.perf_counter()
        detector(files[:count], confidence=confidence)
        times.append(time.perf_counter() - start)
    return 1000 * max(times)


def _in_process(run: Run, rows: Rows) -> dict[str, float]:
    """Add the rates of `Detector` to `rows`, and return each workload's confidence."""
    confidences, windows = {}, [run.window_s] * timing.WINDOWS
    with Detector(run.models[0], device="cuda", **run.settings) as detector:
        for name, files in run.batches().items():
            confidences[name] = confidence = confidence_for(detector, files)
            found = detector(files, confidence=confidence)
            if any(found.errors):
                raise RuntimeError(f"{name} has the errors {found.errors}")
            row: dict[str, Cell] = {
                "Boxes in an image": statistics.mean(map(len, found.boxes)),
                "Slowest new batch size, ms": _slowest_new_size_ms(detector, files, confidence),
            }
            for label, given, callers in (
                ("Detector, one long list", files * _BATCHES_IN_A_CALL, 1),
                (f"Detector, batches from {_CALLERS} threads", files, _CALLERS),
                ("Detector, batches from 1 thread", files, 1),
                ("Detector, single images", files[:1], 1),
            ):
                step = functools.partial(detector, given, confidence=confidence)
                row[label] = len(given) * timing.steps_per_second(step, callers, windows)
            show_progress(name, row)
            for label, value in row.items():
                rows.setdefault(label, {})[name] = value
    return confidences


def _through_triton(run: Run, confidences: dict[str, float], rows: Rows, latencies: Rows) -> None:
    """Serve what `init` writes, with each count of instances, one image to a request."""
    nvml = Nvml(cuda.uuid_of(0))
    before = nvml.used()
    for count in run.instances or (templates.ONNX_INSTANCES,):
        with tempfile.TemporaryDirectory() as scratch:
            models, analyzer = Path(scratch, "models"), perf_analyzer.find(Path(scratch))
            described = describe(run.models[0], {**templates.memory_for(count), **run.settings})
            config = repository.write_onnx(models, described) / "config.pbtxt"
            config.write_text(re.sub(r"count: \d+", f"count: {count}", config.read_text()))
            with served.serving(models) as url:
                for name, files in run.batches().items():
                    inputs = Path(scratch, f"{name}.json")
                    perf_analyzer.write_inputs(inputs, "image_bytes", "TYPE_UINT8", files)
                    arguments = ["-i", "grpc", "-u", url, "-m", repository.DETECT]
                    arguments.append(f"--request-parameter=confidence:{confidences[name]}:string")
                    measure = functools.partial(analyzer.measure, arguments, inputs)
                    measure(_IN_FLIGHT[-1], 3 * run.window_s)  # starts the decoders' workers
                    for level in _IN_FLIGHT[-1:] if len(run.instances) > 1 else _IN_FLIGHT:
                        _, rate, p50, p99 = measure(level, 6 * run.window_s)
                        row: dict[str, Cell] = {name: rate, f"{name} p50": p50, f"{name} p99": p99}
                        label = f"{count} instances, {level} in flight"
                        latencies.setdefault(label, {}).update(row)
                        show_progress(label, row)
                    rows.setdefault(f"Served, {count} instances", {})[name] = rate
                    memory = rows.setdefault(f"GPU memory of {count} instances, MB", {})
                    memory[name] = (nvml.used() - before) / MB


def _shares(rows: Rows, alone: float) -> Rows:
    timed = (label for label in rows if label.startswith(("Detector", "Served")))
    return {label: {name: float(x) / alone for name, x in rows[label].items()} for label in timed}


def beside_the_network(run: Run) -> list[Table]:
    rows: Rows = {}
    latencies: Rows = {}
    network_rate = network_alone(describe(run.models[0], run.settings), run)
    rates = [network_rate()]
    show_progress(ALONE, {"rate": rates[0]})
    confidences = _in_process(run, rows)
    rates.append(network_rate())
    _through_triton(run, confidences, rows, latencies)
    rates.append(network_rate())
    rows[ALONE] = dict.fromkeys(run.workloads, alone := max(rates))
    return [
        Table("Images per second, from files to boxes", rows),
        Table("As a share of the network alone", _shares(rows, alone)),
        Table("Served: images per second, and ms", latencies),
    ]


def with_ultralytics(run: Run) -> list[Table]:
    """Time Ultralytics' `predict` on the same file, with OpenCV's decoding, as its guides do it."""
    import cv2
    from ultralytics import YOLO

    with Detector(run.models[0], device="cuda") as detector:
        confidences = {name: confidence_for(detector, f) for name, f in run.batches().items()}
    rows: Rows = {}
    for count in run.batch, 1:
        yolo = YOLO(run.models[0], task="detect")

        def predict(files: list[bytes], confidence: float, yolo: Any = yolo) -> None:
            images = [cv2.imdecode(np.frombuffer(f, np.uint8), cv2.IMREAD_COLOR) for f in files]
            # With `rect`, each new shape of picture would make ONNX Runtime plan again.
            yolo.predict(images, conf=confidence, device=0, rect=False, verbose=False)

        for name, files in run.batches().items():
            batches = [files[start : start + count] for start in range(0, len(files), count)]
            predict(batches[0], confidences[name])
            times: list[float] = []
            while sum(times) < timing.WINDOWS * run.window_s:
                for batch in batches:
                    start = time.perf_counter()
                    predict(batch, confidences[name])
                    times.append(time.perf_counter() - start)
            p50, p99 = 1000 * np.percentile(times, (50, 99))
            row = {name: count / statistics.mean(times), f"{name} p50": p50, f"{name} p99": p99}
            rows.setdefault(f"predict, batches of {count}", {}).update(row)
    return [Table("Ultralytics: images per second, and ms", rows)]
