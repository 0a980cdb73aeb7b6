"""`Letterbox`, from one calling thread and from several, and the check of its output."""

import functools
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.report import Run
from benchmarks.timing import Setting, Step, Trial
from triton_letterbox import Letterbox
from triton_letterbox.core.batch import Batch
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.pipeline.submission import Submission

CALLERS = (1, 2, 4)
ENGINES = "nvimgcodec,cpu"
_MOST_LEVELS_OFF = {ENGINES: 3}  # and none for our own decoders
_MANY_THREADS = 14


def many_threads() -> int:
    """Return the `decoder_threads` of a large host, or as many as this one has cores."""
    return min(_MANY_THREADS, len(os.sched_getaffinity(0)))


def opened(on_gpu: bool, **settings: Any) -> Letterbox:
    return Letterbox(device="cuda" if on_gpu else "cpu", **settings)


def trials(batches: Mapping[str, list[bytes]], run: Run) -> dict[str, Trial]:
    """Pair each batch with what the CPU path makes of it, which decodes each distinct file once."""
    expected: dict[bytes, Any] = {}
    with opened(False, decoder_threads=many_threads(), **run.settings) as reference:
        for name, files in batches.items():
            if new := [file for file in dict.fromkeys(files) if file not in expected]:
                batch = reference(new)
                if any(batch.errors):
                    raise RuntimeError(f"the CPU path fails on {name}: {batch.errors}")
                expected.update(zip(new, batch.images, strict=True))
    return {
        name: Trial(files, [expected[f] for f in files], run.on_gpu, run.window_s, {**run.settings})
        for name, files in batches.items()
    }


def with_decoders(letterbox: Letterbox, files: list[bytes]) -> tuple[Batch, str]:
    """Make one call, and also name the decoders that finished its files, with their counts."""
    reports: list[BatchMetadata] = []
    metadata = Submission.metadata

    def recorded(submission: Submission) -> BatchMetadata:
        reports.append(metadata(submission))
        return reports[-1]

    with mock.patch.object(Submission, "metadata", recorded):
        batch = letterbox(files)
    counts = Counter(name or "none" for name in reports[-1].decoders)
    if len(counts) == 1:
        return batch, next(iter(counts))
    return batch, ", ".join(f"{count} {name}" for name, count in counts.most_common())


def on_host(batch: Batch, on_gpu: bool) -> Any:
    if on_gpu and not hasattr(batch.images, "get"):
        raise RuntimeError("an error of the GPU has moved the batch to the CPU")
    return batch.images.get() if on_gpu else batch.images


def check(letterbox: Letterbox, trial: Trial, most_levels_off: int = 0) -> str:
    """Raise RuntimeError unless a call gives the CPU path's output. Returns the decoders' names."""
    batch, decoders = with_decoders(letterbox, trial.files)
    if any(batch.errors):
        raise RuntimeError(f"our output has the errors {batch.errors}")
    for row, image in enumerate(on_host(batch, trial.on_gpu)):
        if not np.array_equal(image, trial.expected[row]):
            levels = 255 * np.abs(image - trial.expected[row]).max()
            if not (most_levels_off and levels < most_levels_off + 0.5):
                raise RuntimeError(f"our image {row} is {levels:.2g} levels off ({decoders})")
    return decoders


@contextmanager
def running(trial: Trial, **settings: Any) -> Iterator[Step]:
    with opened(trial.on_gpu, **trial.settings, **settings) as letterbox:
        yield functools.partial(letterbox, trial.files)
        check(letterbox, trial, _MOST_LEVELS_OFF.get(settings.get("decoders", ""), 0))


def contenders(trial: Trial) -> dict[str, list[Setting]]:
    options = {} if trial.on_gpu else {"decoder_threads": many_threads()}
    found = {f"ours, {n} at once": [Setting(running, options, n)] for n in CALLERS}
    if trial.on_gpu and not trial.settings:
        found["nvimgcodec"] = [Setting(running, {"decoders": ENGINES}, n) for n in (2, 4)]
    return found
