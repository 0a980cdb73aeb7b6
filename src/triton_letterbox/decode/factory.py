"""Starting the decoders that the settings name."""

import logging
import math
import os
from pathlib import Path

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu.decoder import CpuDecoder
from triton_letterbox.decode.cuda_jpeg.decoder import PASSES_AT_ONCE, CudaJpeg
from triton_letterbox.decode.interface import GpuDecoder
from triton_letterbox.decode.nvimgcodec.decoder import NvImageCodec
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.runtime.counters import Tally
from triton_letterbox.runtime.gpu_budget import GpuBudget
from triton_letterbox.runtime.host_budget import HostBudget
from triton_letterbox.runtime.slots import DecoderSlots

log = logging.getLogger(__name__)

Decoder = GpuDecoder | CpuDecoder

MOST_THREADS = 16


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no such file, or the quota is "max"
        return cores or 1
    return min(cores or 1, math.ceil(quota / period))


def thread_count(asked: int) -> int:
    threads = min(asked, MOST_THREADS, usable_cores())
    if threads < asked and asked != Settings.decoder_threads:
        log.warning(
            "decoder_threads=%d is cut to %d: each thread keeps buffers of its own, and more than "
            "%d or than the usable cores cost memory without adding speed",
            asked,
            threads,
            MOST_THREADS,
        )
    return threads


def nvimgcodec_room(settings: Settings, limit: int) -> int:
    """It keeps to what cuda_jpeg leaves, or each would keep evicting the other."""
    names, part = settings.decoders, limit // (PASSES_AT_ONCE + 1)
    if "cuda_jpeg" not in names:
        return limit
    return part if names.index("cuda_jpeg") < names.index("nvimgcodec") else limit - part


def start_decoders(
    settings: Settings,
    gpu: Gpu | None,
    slot_owner_pid: int,
    gpu_budget: GpuBudget,
    host_budget: HostBudget,
    tally: Tally,
) -> list[Decoder]:
    """The decoders of `settings` that can run here, in order. Raises SetupError if none can."""
    threads = thread_count(settings.decoder_threads)
    decoders: list[Decoder] = []
    reason = "it needs a GPU"
    for name in settings.decoders:
        if name == "cpu":
            decoders.append(CpuDecoder(settings, threads, host_budget, tally))
        elif gpu is not None and name == "cuda_jpeg":
            decoders.append(CudaJpeg(gpu, threads, gpu_budget, "cpu" in settings.decoders))
        elif gpu is not None:
            # Behind another decoder it gets only rare files, so it starts when the first comes.
            may_wait = bool(decoders)
            room = nvimgcodec_room(settings, gpu_budget.limit)
            slots = DecoderSlots(slot_owner_pid, gpu.uuid)
            decoder = NvImageCodec(settings, gpu, threads, slots, gpu_budget, room, tally)
            try:
                ready = may_wait or decoder.start()
            except SetupError as error:
                reason = str(error)
                log.warning("nvimgcodec is left out of the decoders: %s", reason)
                continue
            if ready or len(settings.decoders) > 1:
                decoders.append(decoder)
            reason = f"this GPU has its max_decoders_per_gpu={settings.max_decoders_per_gpu}"
    if not decoders:
        raise SetupError(f"decoders={settings.text('decoders')} cannot run ({reason}): add cpu")
    return decoders
