"""This checkout beside another, such as the last release, to show that nothing got slower.

The two take turns in short windows, so that a change in the host's speed affects both alike.
"""

import contextlib
import itertools
import math
import statistics
import sys
from pathlib import Path

from benchmarks import checkout, served
from benchmarks.report import Run, Table
from benchmarks.timing import turns
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.modelspec import templates

_HERE = Path(__file__).resolve().parent.parent
_PROCESSES = 3  # for each side, since a process can be a few percent slower for its whole life
_ROUNDS = 4
_CALLERS, _SINGLE_CALLERS = (1, 2, 4), (1, 2)  # calling threads, for batches and for single images
_SERVED_ROUNDS = 8
_MODEL_PY = """\
import sys
sys.path[:0] = {paths!r}
from triton_letterbox.triton.{module} import {name} as TritonPythonModel
"""


def _sides(run: Run) -> dict[str, Path]:
    assert run.baseline
    return {"baseline": run.baseline, "ours": _HERE}


def _compared(workload: str, figures: dict[str, list[float]]) -> dict[str, float]:
    medians = {side: statistics.median(values) for side, values in figures.items()}
    ratio = medians["ours"] / medians["baseline"] if medians["baseline"] else math.nan
    return {f"{workload} {side}": value for side, value in medians.items()} | {workload: ratio}


def in_process(run: Run) -> list[Table]:
    """Compare the speed, the GPU memory and the bytes of `Letterbox`."""
    sides = [*_sides(run)] * _PROCESSES
    speed: dict[str, dict[str, float]] = {}
    memory: dict[str, dict[str, float]] = {}
    cases = [(run.batch, callers) for callers in _CALLERS] + [(1, each) for each in _SINGLE_CALLERS]
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(checkout.new_process(_sides(run)[s])) for s in sides]
        for (workload, files), (batch, callers) in itertools.product(run.workloads.items(), cases):
            chosen = run._replace(batch=batch).batch_from(files)
            rates: dict[str, list[float]] = {side: [] for side in sides}
            sizes: dict[str, list[float]] = {side: [] for side in sides}
            digests = set()
            for side, process in zip(sides, processes, strict=True):
                digest, size = process.submit(checkout.load, chosen, callers, run.on_gpu).result()
                digests.add(digest)
                sizes[side].append(size)
            if len(digests) > 1:
                raise RuntimeError(f"the two checkouts give different results for {workload}")
            for turn in turns(len(sides), _ROUNDS):
                rate = processes[turn].submit(checkout.rate, run.window_s).result()
                rates[sides[turn]].append(rate)
            row = f"Batch {batch}, {callers} at once"
            speed.setdefault(row, {}).update(_compared(workload, rates))
            memory.setdefault(row, {}).update(_compared(workload, sizes))
            print(row, _compared(workload, rates), file=sys.stderr)
    tables = [Table("Images per second, and ours over the baseline's", speed)]
    return tables + [Table("MB of GPU memory, and ours over the baseline's", memory)] * run.on_gpu


def _add_models(models: Path, side: str, run: Run) -> None:
    """Add an ensemble that ends in the sink, and `detect` in front of the sink, from one side."""
    paths, placed = checkout.import_paths(_sides(run)[side]), served.placed(run)
    served.add_ensemble(models, f"ensemble_{side}", "Ours", templates.config_text(placed))
    program = _MODEL_PY.format(paths=paths, module="model", name="LetterboxModel")
    (models / f"ensemble_{side}_step/1/model.py").write_text(program)
    chosen = placed | {"detector": "sink", "detector_format": "raw"}
    outputs = {"y": ("TYPE_FP32", [1])} | templates.ours(DetectSettings.parse(chosen), ["shift"])
    folder = served.add_model(
        models, f"detect_{side}", templates.config_text(chosen, outputs=outputs)
    )
    program = _MODEL_PY.format(paths=paths, module="detect", name="DetectModel")
    (folder / "model.py").write_text(program)


def through_triton(run: Run) -> list[Table]:
    """Compare the two on one server, with the instances and batching that `init` writes."""
    sides = [*_sides(run)]
    rows: dict[str, dict[str, float]] = {"ensemble": {}, "detect": {}}
    with served.prepared(run) as (scratch, inputs):
        served.add_sink(scratch / "models")
        for side in sides:
            _add_models(scratch / "models", side, run)
        with served.serving(scratch / "models") as url:
            for model, (workload, path) in itertools.product(rows, inputs.items()):
                rates: dict[str, list[float]] = {side: [] for side in sides}
                for turn in turns(len(sides), 1 + _SERVED_ROUNDS):
                    rate, *_ = served.load_test(url, f"{model}_{sides[turn]}", path, run.window_s)
                    rates[sides[turn]] += [] if math.isnan(rate) else [rate]
                print(model, workload, rates, file=sys.stderr)
                rows[model] |= _compared(workload, {side: rates[side][1:] for side in sides})
    title = f"Images per second with {served.IN_FLIGHT} in flight, and ours over the baseline's"
    return [Table(title, rows)]
