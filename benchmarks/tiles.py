"""Tiled detection of large photographs, by `Detector` and by the server, beside the network alone.

The rates count views. A view is one input of the network: a tile, or the whole picture.
"""

import functools
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import detecting, gauges, model, served, workloads
from benchmarks.library import in_a_new_process
from benchmarks.model import Detect
from benchmarks.report import Cell, Rows, Run, Table, add_row, show_progress
from letterbox_client import Client
from triton_letterbox import Detector
from triton_letterbox.modelspec import repository, templates
from triton_letterbox.networks.inference import Described, describe

LARGE, SMALL = WORKLOADS = ("12mp", "coco")
CROWDED = 200  # boxes in an image, to show what the merge costs
HUGE_SIZE = (16320, 12240)  # 200 megapixels, as a phone's camera gives them

_BATCHES_IN_A_CALL = 6
_IN_FLIGHT = 32
_BUDGETS = {"The default budgets": {}, "gpu_memory_mb=1024": templates.memory_for(1)}
_HUGE_TITLE = "One JPEG of 200 megapixels, in tiles"


def settings_of(run: Run) -> dict[str, Any]:
    return {"tile_size": 640, "device": run.device, **run.settings}


def described_for(run: Run) -> Described:
    return describe(run.models[0], settings_of(run))


def _speeds(detect: Detect, other: Detect, drain: gauges.Drain, run: Run) -> list[Table]:
    """Time `detect` on the large files. `other` is a second caller, who sends the small ones."""
    large, small = run.workloads[LARGE], run.workloads[SMALL]
    files = detecting.long_list(large, _BATCHES_IN_A_CALL * run.batch)
    described = described_for(run)
    network_rate = model.network_alone(described, run)
    views = detecting.views_of(large, described.settings)
    alone = [network_rate()]
    show_progress(model.ALONE, {"Views/s": alone[0], "Views in an image": views})
    rates: Rows = {}
    counters: Rows = {}
    latencies: Rows = {}

    def on_the_list(label: str, confidence: float) -> dict[str, Cell]:
        row, counters[label] = detecting.throughput(
            detecting.at(detect, confidence), files, drain, run
        )
        show_progress(f"{label}, for one image", counters[label])
        return {"Views/s": views * row["Images/s"], **row, "Confidence": repr(confidence)}

    usual = model.confidence_for(detect, large)
    send, probe = detecting.at(detect, usual), detecting.at(other, usual)
    detecting.checked(send(files[: len(files) // 2]))  # every thread and instance has now worked
    label = f"{model.BOXES} boxes"
    add_row(rates, label, functools.partial(on_the_list, label, usual))
    singly = functools.partial(detecting.latency, send, large, 2 * run.window_s)
    beside = functools.partial(detecting.latency_beside, detect=probe, files=small)
    add_row(latencies, f"One {LARGE}", singly)
    add_row(latencies, f"One {SMALL}", lambda: detecting.latency(probe, small, run.window_s))
    add_row(latencies, f"One {SMALL}, beside one {LARGE} at a time", lambda: beside(singly))
    add_row(latencies, f"One {SMALL}, beside the long list", lambda: beside(lambda: send(files)))
    label = f"{CROWDED} boxes"
    add_row(rates, label, lambda: on_the_list(label, model.confidence_for(detect, large, CROWDED)))
    best = max(*alone, network_rate())
    for row in rates.values():
        if "Views/s" in row:
            row["Share of the network alone"] = float(row["Views/s"]) / best
    rates[model.ALONE] = {"Views/s": best, "Images/s": best / views}
    return [
        Table(f"One long list of {LARGE} files, with {views:g} views of each", rates),
        Table("Latency, ms", latencies),
        Table("The counters for one image of that list", counters),
    ]


def _huge_row(
    detect: Detect, file: bytes, drain: gauges.Drain, memory: gauges.Memory, run: Run
) -> dict[str, Cell]:
    """Detect twice: first while the memory is watched, and then for the time."""
    row: dict[str, Cell] = {f"{name} MB before": mb for name, mb in memory.now_mb().items()}
    confidence = model.confidence_for(detect, run.workloads[LARGE])
    call = functools.partial(detect, [file], confidence=confidence)
    start = time.perf_counter()
    row |= {f"{name} MB at most": mb for name, mb in memory.peak_mb(call).items()}
    row["First call, s"] = time.perf_counter() - start
    drain()
    start = time.perf_counter()
    found = call()
    row["Second call, s"] = time.perf_counter() - start
    row |= {"Boxes": str(len(found.boxes[0])), "Error": str(found.errors[0] or "none")}
    return row | gauges.per_image(drain(), 1)


def _huge_file(run: Run) -> bytes:
    return workloads.repeated(run.workloads[LARGE][0], *HUGE_SIZE)


def in_process(run: Run) -> list[Table]:
    with Detector(run.models[0], **settings_of(run)) as detector:
        return _speeds(detector, detector, gauges.counters_of(detector), run)


def through_triton(run: Run) -> list[Table]:
    """Serve what `init` writes, and also send it the picture of the part `huge`."""
    huge, rows = _huge_file(run), Rows()
    memory = gauges.Memory(run.on_gpu)
    with tempfile.TemporaryDirectory() as scratch:
        repository.write_onnx(Path(scratch, "models"), described_for(run))
        with (
            served.started(Path(scratch, "models")) as address,
            Client(address.url("grpc"), in_flight=_IN_FLIGHT) as client,
            Client(address.url("grpc")) as other,
        ):
            drain = gauges.metrics_at(address)
            measure = functools.partial(_huge_row, client.detect, huge, drain, memory, run)
            add_row(rows, "Served", measure)
            tables = _speeds(client.detect, other.detect, drain, run)
    return [*tables, Table(_HUGE_TITLE, rows)]


def _huge_in_process(file: bytes, budget: dict[str, int], run: Run) -> dict[str, Cell]:
    memory = gauges.Memory(run.on_gpu)
    with Detector(run.models[0], **settings_of(run) | budget) as detector:
        return _huge_row(detector, file, gauges.counters_of(detector), memory, run)


def of_a_huge_picture(run: Run) -> list[Table]:
    """Run `Detector` at its own budget on the GPU, and at that of one instance of the server."""
    file, rows = _huge_file(run), Rows()
    for label, budget in _BUDGETS.items():
        add_row(
            rows, label, functools.partial(in_a_new_process, _huge_in_process, file, budget, run)
        )
    return [Table(_HUGE_TITLE, rows)]
