"""Starting the decoders that the setting `decoders` names, and those for frames."""

import logging
import math
import os
import pkgutil
from pathlib import Path

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import DECODERS, Settings
from triton_letterbox.decode.interface import Decoder, Resources, Unavailable

log = logging.getLogger(__name__)

MOST_THREADS = 16
# These run whatever `decoders` says. They come last, so that a file is never asked about them.
_FOR_FRAMES = (
    "triton_letterbox.decode.cuda_frame:CudaFrames",
    "triton_letterbox.decode.cpu.frames:CpuFrames",
)


def usable_cores() -> int:
    """Count the cores that this process may run on, within its container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no such file, or the quota is "max"
        return cores or 1
    return min(cores or 1, math.ceil(quota / period))


def thread_count(asked: int) -> int:
    """Cut `decoder_threads` to what is of use here, with a warning if the user chose it."""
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


def decoder_classes(settings: Settings) -> list[type[Decoder]]:
    """Import the decoders that `settings` names, in its order, and then those for frames."""
    paths = [path for name in settings.decoders for path in DECODERS[name]]
    return [pkgutil.resolve_name(path) for path in (*paths, *_FOR_FRAMES)]


def start_decoders(resources: Resources) -> list[Decoder]:
    """Start those of the decoders that can run here. Raises SetupError if none for files can."""
    settings, reason = resources.settings, "it needs a GPU"
    decoders: list[Decoder] = []
    for decoder_class in decoder_classes(settings):
        if resources.gpu or not decoder_class.uses_gpu:
            try:
                decoders.append(decoder_class(resources, is_first=not decoders))
            except Unavailable as error:
                reason = str(error)
    if not any(decoder.name in settings.decoders for decoder in decoders):
        raise SetupError(f"decoders={settings.text('decoders')} cannot run ({reason}): add cpu")
    return decoders
