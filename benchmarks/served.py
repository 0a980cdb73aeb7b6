"""Through Triton: perf_analyzer sends one image per request to an ensemble that ends in a sink."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.report import Run, Table
from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy import perf_analyzer
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.server import Server, safe_flags
from triton_letterbox.modelspec import templates
from triton_letterbox.triton import allocator

IN_FLIGHT = 128
TITLE = f"Images per second and ms, by instances, with {IN_FLIGHT} in flight"
INSTANCES = (1, 2, 4)
_WORKLOADS = ("coco", "1080p")
# Classes of served_models.py. Each gets a server of its own, with few CUDA contexts beside it.
_CONTENDERS = {
    "NoWork": "No work",
    "Ours": "Ours",
    "Dali": "DALI, 4 threads",
    "DaliOnManyThreads": "DALI, 14 threads",
    "NoWorkUntuned": "No work, untuned",
}
_MODEL_PY = """\
import sys
sys.path.append({root!r})
from benchmarks.served_models import {kind} as TritonPythonModel
"""
_SINK = """
backend: "sink"
max_batch_size: 64
dynamic_batching { }
input { name: "x" data_type: TYPE_FP32 dims: [ 3, 640, 640 ] }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""
_ENSEMBLE = """
platform: "ensemble"
max_batch_size: 32
input { name: "image_bytes" data_type: TYPE_UINT8 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
output { name: "shift" data_type: TYPE_FP32 dims: 2 }
output { name: "scale" data_type: TYPE_FP32 dims: 2 }
ensemble_scheduling {
  step {
    model_name: "%s"
    model_version: 1
    input_map { key: "image_bytes" value: "image_bytes" }
    output_map { key: "images" value: "between" }
    output_map { key: "shift" value: "shift" }
    output_map { key: "scale" value: "scale" }
  }
  step {
    model_name: "sink"
    model_version: 1
    input_map { key: "x" value: "between" }
    output_map { key: "y" value: "y" }
  }
}
"""


def add_model(models: Path, name: str, config: str) -> Path:
    (models / name / "1").mkdir(parents=True)
    (models / name / "config.pbtxt").write_text(config)
    return models / name / "1"


def add_sink(models: Path) -> None:
    library = add_model(models, "sink", _SINK) / "libtriton_sink.so"
    source = Path(__file__).with_name("sink_backend.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O2", source, "-o", library], check=True)


def add_python_model(models: Path, name: str, kind: str, config: str) -> None:
    program = _MODEL_PY.format(root=str(Path(__file__).resolve().parent.parent), kind=kind)
    (add_model(models, name, config) / "model.py").write_text(program)


def add_ensemble(models: Path, name: str, kind: str, config: str) -> None:
    add_python_model(models, f"{name}_step", kind, config)
    add_model(models, name, _ENSEMBLE % f"{name}_step")


@contextmanager
def started(models: Path, tuned: bool = True, safe: bool = True) -> Iterator[Address]:
    """Yield the address of a server that is ready."""
    log_path = models.with_suffix(".log")
    with log_path.open("wb") as log:
        with mock.patch.object(allocator, "ENVIRONMENT", allocator.ENVIRONMENT if tuned else {}):
            flags = [*safe_flags(models) * safe, f"--model-load-thread-count={os.cpu_count()}"]
            server = Server(models, Address(), [*flags, "--exit-timeout-secs=0"], log)
        with server:
            if not server.wait_until_ready():
                raise RuntimeError(log_path.read_text(errors="replace")[-3000:])
            yield server.address


@contextmanager
def serving(models: Path, tuned: bool = True, safe: bool = True) -> Iterator[str]:
    """The server's gRPC address."""
    with started(models, tuned, safe) as address:
        yield address.url("grpc").removeprefix("grpc://")


def load_test(url: str, model: str, inputs: Path, window_s: float) -> list[float]:
    """Images per second, p50 and p99 in ms, over three windows."""
    arguments = ["-i", "grpc", "-u", url, "-m", model]
    try:
        analyzer = perf_analyzer.find(inputs.parent)
        return list(analyzer.measure(arguments, inputs, IN_FLIGHT, 3 * window_s)[1:])
    except SetupError as error:
        print(f"{model}: {error}", file=sys.stderr)
        return [math.nan] * 3


@contextmanager
def prepared(run: Run) -> Iterator[tuple[Path, dict[str, Path]]]:
    """A folder to work in, and perf_analyzer's input for each workload."""
    with tempfile.TemporaryDirectory() as scratch:
        perf_analyzer.find(Path(scratch))  # fails before any server is started
        inputs = {w: Path(scratch, f"{w}.json") for w in _WORKLOADS if w in run.workloads}
        for workload, path in inputs.items():
            perf_analyzer.write_inputs(path, "image_bytes", "TYPE_UINT8", run.workloads[workload])
        yield Path(scratch), inputs


def timed_row(url: str, model: str, inputs: dict[str, Path], run: Run) -> dict[str, float]:
    row: dict[str, float] = {}
    for workload, path in inputs.items():
        load_test(url, model, path, run.window_s / 2)  # to warm up
        figures = load_test(url, model, path, 2 * run.window_s)
        row.update(zip((workload, f"{workload} p50", f"{workload} p99"), figures, strict=True))
    print(model, row, file=sys.stderr)
    return row


def placed(run: Run) -> dict[str, str]:
    return {} if run.on_gpu else {"device": "cpu"}


def through_triton(run: Run) -> list[Table]:
    rows: dict[str, dict[str, float]] = {}
    with prepared(run) as (scratch, inputs):
        for kind, label in _CONTENDERS.items():
            models = scratch / kind
            add_sink(models)
            for count in INSTANCES:
                add_ensemble(models, f"of{count}", kind, templates.config_text(placed(run), count))
            with serving(models, tuned=kind != "NoWorkUntuned") as url:
                for count in INSTANCES:
                    rows[f"{label}, {count}"] = timed_row(url, f"of{count}", inputs, run)
    return [Table(TITLE, rows)]
