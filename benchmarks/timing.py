"""The one clock by which every contender is timed."""

import importlib
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from numpy.typing import NDArray

from triton_letterbox import Letterbox

_WINDOWS = 3
_WARM_UP_S = 0.3


class Trial(NamedTuple):
    """A batch of files, and the tensor that the CPU path makes of it."""

    files: list[bytes]
    expected: NDArray[Any]
    on_gpu: bool
    window_s: float


class Result(NamedTuple):
    contender: str
    settings: str
    images_per_s: float


def images_per_second(trial: Trial, step: Callable[[], object], callers: int = 1) -> float:
    """The median of three windows. `step` returns once a batch's tensor is finished."""

    def count_steps(deadline: float) -> int:
        steps = 0
        while steps < 2 or time.perf_counter() < deadline:
            step()
            steps += 1
        return steps

    def window(seconds: float) -> float:
        start = time.perf_counter()
        steps = sum(pool.map(count_steps, [start + seconds] * callers))
        return steps * len(trial.files) / (time.perf_counter() - start)

    with ThreadPoolExecutor(callers) as pool:
        window(_WARM_UP_S)
        return statistics.median(window(trial.window_s) for _ in range(_WINDOWS))


def measure(module: str, files: list[bytes], on_gpu: bool, window_s: float) -> list[Result]:
    """Time one batch in every way that a module of this package knows."""
    with Letterbox(device="cpu") as reference:
        trial = Trial(files, reference(files).images, on_gpu, window_s)
    return list(importlib.import_module(f"benchmarks.{module}").measure(trial))
