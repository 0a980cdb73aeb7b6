"""Starting the decoders that the settings name, and passing each image along them."""

import functools
import logging
import math
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from triton_letterbox.cuda import Gpu
from triton_letterbox.decoders import Declined, Decoder, Draw, Job
from triton_letterbox.decoders.capped import CappedDecoder
from triton_letterbox.decoders.cpu import CpuDecoder
from triton_letterbox.decoders.cuda_jpeg import CudaJpeg
from triton_letterbox.decoders.nvimgcodec import NvImageCodec
from triton_letterbox.errors import ImageError, SetupError
from triton_letterbox.pictures import Picture
from triton_letterbox.settings import Settings
from triton_letterbox.slots import DecoderSlots

log = logging.getLogger(__name__)

_MOST_THREADS = 16


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no such file, or the quota is "max"
        return cores or 1
    return min(cores or 1, math.ceil(quota / period))


def _thread_count(asked: int) -> int:
    threads = min(asked, _MOST_THREADS, usable_cores())
    if threads < asked and asked != Settings.decoder_threads:
        log.warning(
            "decoder_threads=%d is cut to %d: each thread keeps buffers of its own, and more than "
            "%d or than the usable cores cost memory without adding speed",
            asked,
            threads,
            _MOST_THREADS,
        )
    return threads


def start_decoders(settings: Settings, gpu: Gpu | None, slot_owner_pid: int) -> list[Decoder]:
    """The decoders of `settings` that can run here, in order. Raises SetupError if none can."""
    threads = _thread_count(settings.decoder_threads)
    decoders: list[Decoder] = []
    reason = "it needs a GPU"
    for name in settings.decoders:
        if name == "cpu":
            decoders.append(CpuDecoder(threads, settings.background))
        elif gpu is not None and name == "cuda_jpeg":
            decoders.append(CudaJpeg(gpu, threads))
        elif gpu is not None:
            slots = DecoderSlots(slot_owner_pid, gpu.uuid)
            cap = settings.max_decoders_per_gpu
            start = functools.partial(NvImageCodec, gpu, threads, threading.Lock())
            capped = CappedDecoder(start, slots, cap)
            # Behind cuda_jpeg it gets only rare formats, so it takes a slot when the first comes.
            may_wait = any(isinstance(decoder, CudaJpeg) for decoder in decoders)
            try:
                ready = may_wait or capped.grow()
            except RuntimeError as error:
                reason = str(error)
                log.warning("nvimgcodec is left out of the decoders: %s", reason)
                continue
            if ready or {"cpu", "cuda_jpeg"} & {*settings.decoders}:
                decoders.append(capped)
            reason = f"this GPU has its max_decoders_per_gpu={cap}"
    if not decoders:
        raise SetupError(f"decoders={settings.text('decoders')} cannot run ({reason}): add cpu")
    return decoders


def route(
    decoders: Sequence[Decoder],
    plans: Sequence[Job | ImageError],
    draw: Draw | None,
    held: ExitStack,
) -> tuple[list[str | None], Sequence[Picture | ImageError]]:
    """For each plan, the last decoder to see it and the result. Pictures last as long as `held`."""
    names: list[str | None] = [None] * len(plans)
    results: list[Any] = list(plans)
    rows = [row for row, plan in enumerate(plans) if type(plan) is Job]
    jobs = results.copy() if len(rows) == len(plans) else [results[row] for row in rows]
    for decoder in decoders:
        if not jobs:
            break
        has_all = len(jobs) == len(plans)
        outcomes = held.enter_context(decoder.decode(jobs, draw if has_all else None))
        if has_all and Declined not in map(type, outcomes):
            return [decoder.name] * len(plans), cast("Sequence[Picture | ImageError]", outcomes)
        declined = {}
        for row, job, outcome in zip(rows, jobs, outcomes, strict=True):
            if isinstance(outcome, Declined):
                if outcome.unchecked:
                    job = replace(job, header=replace(job.header, ordinary=False))
                declined[row] = job
                if names[row] and not job.header.ordinary:
                    continue  # it did not look at the file, so the earlier reason says more
                outcome = ImageError(outcome.code, outcome.message)
            names[row], results[row] = decoder.name, outcome
        rows, jobs = list(declined), list(declined.values())
    return names, results
