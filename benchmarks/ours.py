"""`Letterbox`, from one calling thread and from two."""

import functools
import itertools

import numpy as np

from benchmarks.timing import Result, Trial, images_per_second
from triton_letterbox import Letterbox

_MOST_LEVELS_OFF = 3


def _check(letterbox: Letterbox, trial: Trial) -> None:
    batch = letterbox(trial.files)
    images = batch.images.get() if trial.on_gpu else batch.images
    levels = round(float(np.abs(images - trial.expected).max()) * 255)
    if any(batch.errors) or levels > _MOST_LEVELS_OFF:
        raise RuntimeError(f"our output is {levels} levels off, with the errors {batch.errors}")


def measure(trial: Trial) -> list[Result]:
    results = []
    for callers, threads in itertools.product((1, 2), (4, 14)):
        with Letterbox(device="cuda" if trial.on_gpu else "cpu", decoder_threads=threads) as ours:
            rate = images_per_second(trial, functools.partial(ours, trial.files), callers)
            _check(ours, trial)
        contender = "ours, 1 caller" if callers == 1 else f"ours, {callers} callers"
        results.append(Result(contender, f"decoder_threads={threads}", rate))
    return results
