"""`Letterbox` beside DALI and beside nvImageCodec, each in one process."""

import ctypes
import importlib
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import cv2
import numpy as np

from benchmarks import ours
from benchmarks.patterns import PATTERNS
from benchmarks.report import Run, Table
from benchmarks.timing import Setting, Trial, best_rate, steps_per_second
from triton_letterbox.gpu.driver import DRIVER

T = TypeVar("T")
Results = dict[str, dict[str, tuple[Setting, float]]]  # by contender, then by workload

_MEMORY_WORKLOAD = "12mp"
_ANTIALIASED: list[dict[str, Any]] = [
    {"preset": "dali"},
    {"preset": "rtdetr"},
    {"preset": "imagenet", "width": 224, "height": 224},
]
_ENCODINGS = {
    "quality 90": [cv2.IMWRITE_JPEG_QUALITY, 90],
    "quality 100, optimised tables": [cv2.IMWRITE_JPEG_QUALITY, 100, cv2.IMWRITE_JPEG_OPTIMIZE, 1],
}


def in_a_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that no contender inherits another's libraries, threads or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _trial(files: list[bytes], run: Run) -> Trial:
    return ours.trials({"the files": run.batch_from(files)}, run)["the files"]


def _time_module(module: str, run: Run) -> Results:
    results: Results = {}
    for workload, files in run.workloads.items():
        trial = _trial(files, run)
        for name, settings in importlib.import_module(module).contenders(trial).items():
            best, rate = results.setdefault(name, {})[workload] = best_rate(trial, settings)
            print(f"{workload}: {name}: {rate:,.0f}", best.options, best.callers, file=sys.stderr)
    return results


def _free_bytes() -> int:
    """On GPU 0, where this makes the context if there is none."""
    driver, context = ctypes.CDLL(DRIVER), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    ):
        raise RuntimeError("the driver does not tell the free memory")
    return free.value


def _megabytes(setting: Setting, run: Run) -> float:
    """The most GPU memory in use after any step, beyond the context."""
    trial = _trial(run.workloads[_MEMORY_WORKLOAD], run)
    free = [_free_bytes()]
    with setting.start(trial, **setting.options) as step:

        def watched() -> None:
            step()
            free.append(_free_bytes())

        steps_per_second(watched, setting.callers, [run.window_s])
    return (free[0] - min(free)) / 1e6


def against_dali(run: Run) -> list[Table]:
    results: Results = {}
    for module in ("benchmarks.dali", "benchmarks.ours"):
        results |= in_a_new_process(_time_module, module, run)

    def best(prefix: str, workload: str) -> tuple[Setting, float]:
        found = (row[workload] for name, row in results.items() if name.startswith(prefix))
        return max(found, key=lambda result: result[1])

    rows = {name: {w: rate for w, (_, rate) in row.items()} for name, row in results.items()}
    rows["Our best, times DALI's best"] = {
        workload: best("ours", workload)[1] / best("DALI", workload)[1]
        for workload in run.workloads
    }
    tables = [Table(f"Images per second at batch {run.batch}", rows)]
    if run.on_gpu and run.batch > 1 and not run.settings and _MEMORY_WORKLOAD in run.workloads:
        sizes = {
            name: in_a_new_process(_megabytes, best(name, _MEMORY_WORKLOAD)[0], run)
            for name in ("DALI", "ours")
        }
        sizes["Ours, as a share of DALI's"] = sizes["ours"] / sizes["DALI"]
        memory = {name: {_MEMORY_WORKLOAD: size} for name, size in sizes.items()}
        tables.append(Table("MB of GPU memory beyond the context, at the fastest setting", memory))
    return tables


def one_at_a_time(run: Run) -> list[Table]:
    return against_dali(run._replace(batch=1))


def antialiased(run: Run) -> list[Table]:
    return [
        table._replace(title=f"{table.title}, {settings}")
        for settings in _ANTIALIASED
        for table in against_dali(run._replace(settings=settings))
    ]


def on_patterns(run: Run) -> list[Table]:
    tables = []
    for encoding, options in _ENCODINGS.items():
        rows: dict[str, dict[str, float]] = {"cuda_jpeg": {}, "nvimgcodec": {}, "Ratio": {}}
        for name, draw in PATTERNS.items():
            pictures = (draw(1920, 1080, np.random.default_rng(seed)) for seed in range(16))
            trial = _trial([cv2.imencode(".jpg", p, options)[1].tobytes() for p in pictures], run)
            for row, settings in (("cuda_jpeg", {}), ("nvimgcodec", {"decoders": ours.ENGINES})):
                rows[row][name] = best_rate(trial, [Setting(ours.running, settings, 2)])[1]
            rows["Ratio"][name] = rows["cuda_jpeg"][name] / rows["nvimgcodec"][name]
        tables.append(Table(f"Images per second from 2 threads: 1080p, {encoding}", rows))
    return tables
