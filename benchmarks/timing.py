"""The one clock by which every contender is timed."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import psutil
from numpy.typing import NDArray

WINDOWS = 3
SCREENING_SHARE = 0.4  # of a window, for each setting among which the best is chosen

Step = Callable[[], object]


class Trial(NamedTuple):
    """A batch of files, and the tensor that the CPU path makes of each with these settings."""

    files: list[bytes]
    expected: Sequence[NDArray[Any]]
    on_gpu: bool
    window_s: float
    settings: dict[str, Any]


class Setting(NamedTuple):
    """One way to run a contender.

    `start(trial, **options)` gives a step that returns once a batch's tensor is finished, and
    checks the output when it ends. `prefetched` is how many steps it may work ahead.
    """

    start: Callable[..., AbstractContextManager[Step]]
    options: dict[str, Any]
    callers: int = 1
    prefetched: int = 0


class Speed(NamedTuple):
    """The result of `measure`.

    Attributes:
        steps_per_second: the median over the windows.
        busy_cores: the CPU time of this process and its children, over the wall time.
        seconds: how long the windows lasted together.
    """

    steps_per_second: float
    busy_cores: float
    seconds: float


def _cpu_and_wall_seconds(children: Sequence[psutil.Process]) -> tuple[float, float]:
    seconds = time.process_time()
    for child in children:
        with contextlib.suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds, time.perf_counter()


def measure(
    step: Step, callers: int, windows_s: Sequence[float], warm_up_s: float, prefetched: int = 0
) -> Speed:
    """Repeat a step in `callers` threads, and time it in windows that follow without a pause.

    A window lasts until its last step has ended. If slow steps make the windows overrun, there are
    fewer of them. The warm-up's time counts from the end of the first step, which may compile
    kernels or start workers, and 0 means that there is no warm-up.

    A contender that works `prefetched` steps ahead may deliver as many at once. So the warm-up
    empties its queue, and every window has at least that many steps.
    """

    def count_steps(deadline: float, least: int) -> int:
        steps = 0
        while steps < least or time.perf_counter() < deadline:
            step()
            steps += 1
        return steps

    def window(seconds: float, least: int) -> float:
        start = time.perf_counter()
        jobs = [pool.submit(count_steps, start + seconds, max(least, 1)) for _ in range(callers)]
        return sum(job.result() for job in jobs) / (time.perf_counter() - start)

    with ThreadPoolExecutor(callers) as pool:
        if warm_up_s:
            step()
        # Listing them takes a while, and in a pause after the warm-up a prefetch queue would fill.
        children = psutil.Process().children(recursive=True)
        if warm_up_s:
            window(warm_up_s, prefetched - 1)
        (cpu_start, start), rates = _cpu_and_wall_seconds(children), []
        for seconds in windows_s:
            rates.append(window(seconds, prefetched))
            if (spent := time.perf_counter() - start) >= sum(windows_s):
                break
        cpu_end, end = _cpu_and_wall_seconds(children)
    return Speed(statistics.median(rates), (cpu_end - cpu_start) / (end - start), spent)


def steps_per_second(
    step: Step, callers: int, windows_s: list[float], warm_up_s: float = 0
) -> float:
    """Return the median over the windows, after one more, or `warm_up_s`, to warm up."""
    return measure(step, callers, windows_s, warm_up_s or windows_s[0]).steps_per_second


def speed_of(trial: Trial, setting: Setting, windows_s: list[float]) -> Speed:
    """Start a contender, warm it up, time it, and check its output."""
    with setting.start(trial, **setting.options) as step:
        return measure(step, setting.callers, windows_s, windows_s[0], setting.prefetched)


def best_rate(trial: Trial, settings: list[Setting]) -> tuple[Setting, float]:
    """Images per second at the best setting. It is timed afresh, so luck does not choose it."""

    def rate(setting: Setting, windows_s: list[float]) -> float:
        return len(trial.files) * speed_of(trial, setting, windows_s).steps_per_second

    screening = [trial.window_s * SCREENING_SHARE]
    best = max(settings, key=lambda each: len(settings) > 1 and rate(each, screening))
    return best, rate(best, [trial.window_s] * WINDOWS)


def turns(count: int, rounds: int) -> Iterator[int]:
    """Yield each of `count` positions once a round, forwards and backwards in turn."""
    for round in range(rounds):
        yield from range(count)[:: -1 if round % 2 else 1]


def in_turns(
    steps: Mapping[str, Step], callers: int, window_s: float, rounds: int
) -> dict[str, float]:
    """Return the steps per second of each, as the median over alternating windows.

    A change in the host's speed then affects all alike.
    """
    names = list(steps)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for name in (names[turn] for turn in turns(len(names), rounds)):
        warm_up_s = 0 if rates[name] else window_s * SCREENING_SHARE
        rates[name].append(measure(steps[name], callers, [window_s], warm_up_s).steps_per_second)
    return {name: statistics.median(each) for name, each in rates.items()}
