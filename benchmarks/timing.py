"""The one clock by which every contender is timed."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from numpy.typing import NDArray

_WINDOWS = 3
_SCREENING_SHARE = 0.4  # of a window, for each setting among which the best is chosen


class Trial(NamedTuple):
    """A batch of files, and the tensor that the CPU path makes of it with these settings."""

    files: list[bytes]
    expected: NDArray[Any]
    on_gpu: bool
    window_s: float
    settings: dict[str, Any]


class Setting(NamedTuple):
    """One way to run a contender.

    `start(trial, **options)` gives a step that returns once a batch's tensor is finished, and
    checks the output when it ends.
    """

    start: Callable[..., AbstractContextManager[Callable[[], object]]]
    options: dict[str, Any]
    callers: int = 1


def steps_per_second(
    step: Callable[[], object], callers: int, windows_s: list[float], warm_up_s: float = 0
) -> float:
    """Return the median over the windows, after one more, or `warm_up_s`, to warm up."""

    def count_steps(deadline: float) -> int:
        steps = 0
        while steps < 2 or time.perf_counter() < deadline:
            step()
            steps += 1
        return steps

    def window(seconds: float) -> float:
        start = time.perf_counter()
        steps = sum(pool.map(count_steps, [start + seconds] * callers))
        return steps / (time.perf_counter() - start)

    with ThreadPoolExecutor(callers) as pool:
        window(warm_up_s or windows_s[0])
        return statistics.median(map(window, windows_s))


def _rate(trial: Trial, setting: Setting, windows_s: list[float]) -> float:
    with setting.start(trial, **setting.options) as step:
        return len(trial.files) * steps_per_second(step, setting.callers, windows_s)


def best_rate(trial: Trial, settings: list[Setting]) -> tuple[Setting, float]:
    """Images per second at the best setting. It is timed afresh, so luck does not choose it."""
    screening = [trial.window_s * _SCREENING_SHARE]
    best = max(settings, key=lambda each: len(settings) > 1 and _rate(trial, each, screening))
    return best, _rate(trial, best, [trial.window_s] * _WINDOWS)
