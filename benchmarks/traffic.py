"""`Letterbox` beside DALI at its best on each kind of file, with the same cores for both.

`Letterbox` runs in this process and DALI in another. They take turns, one workload at a time.
"""

import contextlib
import functools
import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import crafted, ours, workloads
from benchmarks.report import Cell, Run, Table, show_progress
from benchmarks.timing import SCREENING_SHARE, WINDOWS, Trial, measure
from triton_letterbox import Letterbox

Row = dict[str, Cell]

# Calls that take longer are bound by the CPU's decoding, which two callers already keep busy.
_SLOW_CALL_S = 0.15
_RATIO = "Times DALI"
_COLUMNS = (
    "Ours",
    "DALI",
    _RATIO,
    "Ours, 1 caller",
    "Our busy cores",
    "DALI's busy cores",
    "Our callers",
    "Our decoders",
    "DALI's settings",
)


def confine(cores: list[int]) -> None:
    """Keep every thread of this process, and whatever they start from now on, on these cores."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def _dali_function(name: str) -> Any:
    """Import DALI, which only its own process should do."""
    return pkgutil.resolve_name(f"benchmarks.dali:{name}")


def _load_dali(on_gpu: bool) -> None:
    _dali_function("load")(on_gpu)


def _time_dali(trial: Trial, kind: str, cores: list[int]) -> Row:
    confine(cores)
    options, speed = _dali_function("at_its_best")(trial, kind, len(cores))
    return {
        "DALI": len(trial.files) * speed.steps_per_second,
        "DALI's busy cores": speed.busy_cores,
        "DALI's settings": ", ".join(f"{name}={value}" for name, value in options.items()),
    }


def _time_ours(letterbox: Letterbox, trial: Trial) -> Row:
    step, short_s = functools.partial(letterbox, trial.files), trial.window_s * SCREENING_SHARE
    # The rate of one caller is reported, so it gets a whole window. Every further caller needs
    # buffers of its own, and so another warm-up.
    rates = {1: measure(step, 1, [trial.window_s], short_s).steps_per_second}
    for callers in ours.CALLERS[1:] if rates[1] > 1 / _SLOW_CALL_S else ours.CALLERS[1:2]:
        rates[callers] = measure(step, callers, [short_s], short_s / 2).steps_per_second
    best = max(rates, key=rates.__getitem__)
    speed = measure(step, best, [trial.window_s] * WINDOWS, warm_up_s=0)
    return {
        "Ours": len(trial.files) * speed.steps_per_second,
        "Ours, 1 caller": len(trial.files) * rates[1],
        "Our busy cores": speed.busy_cores,
        "Our callers": str(best),
        "Our decoders": ours.check(letterbox, trial),
    }


def _start_workers(letterbox: Letterbox, count: int) -> None:
    """Start all the CPU's workers now. Each would otherwise start when it is first needed."""
    letterbox([crafted.picture("WEBP")] * 2 * count)


def _for_dali(trial: Trial) -> Trial:
    """Leave out the tensors that DALI's check does not read, since a trial has to be pickled."""
    return trial._replace(expected=trial.expected[-1:])


def _finished(label: str, row: dict[str, Any], cores: int) -> Row:
    """Add the ratio to a row, put its columns in order, and print it."""
    if "DALI" in row:
        row[_RATIO] = row["Ours"] / row["DALI"]
    ordered = {column: row[column] for column in _COLUMNS if column in row}
    show_progress(label, ordered)
    if max(row["Our busy cores"], row.get("DALI's busy cores", 0)) > 1.1 * cores:
        show_progress(label, {"Warning": "this host does not keep a process to its cores"})
    return ordered


def against_dali(run: Run) -> list[Table]:
    available = sorted(os.sched_getaffinity(0))
    kinds = {name: workloads.kind_and_source(name)[0] for name in run.workloads}
    rows: dict[str, Row] = {}
    ratios: dict[str, Row] = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as dali:
        if run.with_dali:  # it loads while the CPU path makes the references
            loading = dali.submit(_load_dali, run.on_gpu)
        trials = ours.trials(run.batches(), run)
        if run.with_dali:
            loading.result()
        for count in run.cores:
            confine(cores := available[:count])
            with ours.opened(run.on_gpu, decoder_threads=count) as letterbox:
                if {"webp", "mixed"} & set(kinds.values()):
                    _start_workers(letterbox, count)
                for name, trial in trials.items():
                    label, row = f"{name}, {count} cores", _time_ours(letterbox, trial)
                    if run.with_dali:
                        row |= dali.submit(
                            _time_dali, _for_dali(trial), kinds[name], cores
                        ).result()
                    rows[label] = _finished(label, row, count)
                    if run.with_dali:
                        kind, source = workloads.kind_and_source(name)
                        ratios.setdefault(f"{kind}, {count} cores", {})[source] = row[_RATIO]
    confine(available)
    tables = [Table(f"Images per second at batch {run.batch}", rows)]
    return tables + [Table(_RATIO, dict(sorted(ratios.items())))] * run.with_dali
