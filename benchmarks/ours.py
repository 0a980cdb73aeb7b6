"""`Letterbox`, from one calling thread and from several."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cv2

from benchmarks.timing import Setting, Trial
from triton_letterbox import Letterbox

ENGINES = "nvimgcodec,cpu"
_MOST_LEVELS_OFF = {ENGINES: 3}  # and none for our own decoder


@contextmanager
def running(trial: Trial, **settings: Any) -> Iterator[Callable[[], object]]:
    with Letterbox(
        device="cuda" if trial.on_gpu else "cpu", **trial.settings, **settings
    ) as letterbox:
        yield functools.partial(letterbox, trial.files)
        batch = letterbox(trial.files)
    images = batch.images.get() if trial.on_gpu else batch.images
    levels = round(255 * cv2.norm(images.ravel(), trial.expected.ravel(), cv2.NORM_INF))
    if any(batch.errors) or levels > _MOST_LEVELS_OFF.get(settings.get("decoders", ""), 0):
        raise RuntimeError(f"our output is {levels} levels off, with the errors {batch.errors}")


def contenders(trial: Trial) -> dict[str, list[Setting]]:
    on_the_cpu = not trial.on_gpu or not trial.files[0].startswith(b"\xff\xd8")
    options = {"decoder_threads": 14} if on_the_cpu else {}
    found = {f"ours, {n} at once": [Setting(running, options, n)] for n in (1, 2, 4)}
    if not on_the_cpu and not trial.settings:
        found["nvimgcodec"] = [Setting(running, {"decoders": ENGINES}, n) for n in (2, 4)]
    return found
