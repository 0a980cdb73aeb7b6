"""The most memory that an instance's passes can take, for batches made of known images."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu import decoder as cpu
from triton_letterbox.decode.cuda_jpeg import decoder as cuda_jpeg
from triton_letterbox.decode.cuda_jpeg.layout import PASS_BYTES
from triton_letterbox.decode.factory import nvimgcodec_room
from triton_letterbox.decode.interface import Job
from triton_letterbox.decode.nvimgcodec import decoder as nvimgcodec
from triton_letterbox.decode.nvimgcodec.needs import of_pass
from triton_letterbox.render.descriptors import MOST_PICTURES
from triton_letterbox.runtime.gpu_budget import rounded


class Forecast(NamedTuple):
    gpu_bytes: int
    pinned_bytes: int
    uses_nvimgcodec: bool


def _cuda_jpeg(jobs: Sequence[Job], batch: int, limit: int) -> tuple[int, int]:
    needs = [need for need in cuda_jpeg.image_needs(jobs) if PASS_BYTES + need <= limit]
    if not needs:
        return 0, 0
    room, need, length = cuda_jpeg.pass_room(limit), max(needs), max(len(job.data) for job in jobs)
    length += PASS_BYTES // MOST_PICTURES  # its row of the pass's tables
    each = max(min(room.gpu_bytes // need, room.file_bytes // length, MOST_PICTURES), 1)
    if batch <= each:
        return rounded(PASS_BYTES + batch * need), rounded(batch * length + PASS_BYTES)
    lanes = min(-(-batch // each), cuda_jpeg.PASSES_AT_ONCE)
    claims = {min(rounded(PASS_BYTES + max(need, room.gpu_bytes)), limit) for need in needs}
    if len(claims) == 1:  # otherwise a smaller pass may fit beside the large ones
        lanes = min(lanes, limit // max(claims))
    files = min(batch * length, max(room.file_bytes, length))
    return lanes * max(claims), lanes * rounded(files + PASS_BYTES)


def _nvimgcodec(jobs: Sequence[Job], room: int, threads: int) -> int:
    """Its decoder may fill its room, and go beyond for a single image."""
    kinds = itertools.product(jobs, (True, False))
    return max([room, *(of_pass([job], threads, has_engines).total for job, has_engines in kinds)])


def for_passes(settings: Settings, jobs: Sequence[Job], batch: int, limit: int) -> Forecast:
    """For one call at a time with any `batch` of these jobs, repeats included."""
    gpu = pinned = 0
    uses_nvimgcodec = False
    for position, name in enumerate(settings.decoders):
        if name == "cpu":  # it may pass on any image
            continue
        if name == "cuda_jpeg":
            on_gpu, pinned = _cuda_jpeg([job for job in jobs if job.header.scan], batch, limit)
            gpu += on_gpu
            jobs = [job for job in jobs if not job.header.scan]
            continue
        ours = [job for job in jobs if nvimgcodec.takes(job)]
        if settings.max_decoders_per_gpu and (ours or position == 0):
            gpu += _nvimgcodec(ours, nvimgcodec_room(settings, limit), settings.decoder_threads)
            uses_nvimgcodec = True
    return Forecast(min(gpu, limit), pinned, uses_nvimgcodec)


def for_any_images(settings: Settings, limit: int) -> Forecast:
    room = cuda_jpeg.pass_room(limit)
    files = cuda_jpeg.PASSES_AT_ONCE * rounded(max(room.file_bytes, settings.max_bytes))
    pinned = min(files, limit) if "cuda_jpeg" in settings.decoders else 0
    may_start = "nvimgcodec" in settings.decoders and settings.max_decoders_per_gpu > 0
    return Forecast(limit, pinned, may_start)


def for_the_cpu(settings: Settings, jobs: Sequence[Job], at_once: int) -> int:
    """Of `at_once` decodes. Any image may end up there."""
    return at_once * max(cpu.need_of(job, settings) for job in jobs)
