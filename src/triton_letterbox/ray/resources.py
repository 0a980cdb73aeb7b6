"""Keeping an actor to the GPU and the cores that Ray gave it."""

import contextlib
import math
import os
import random
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import ray

from triton_letterbox.core.settings import Settings


@contextlib.contextmanager
def _seeing_only(count: int) -> Iterator[None]:
    """Have the thread pools that start in the block size themselves for `count` cores.

    They count the cores that their maker may run on. Afterwards they may run on any, since Ray
    grants a number of cores and no particular ones.
    """
    if not hasattr(os, "sched_setaffinity") or count >= len(allowed := os.sched_getaffinity(0)):
        yield
        return
    os.sched_setaffinity(0, random.SystemRandom().sample(sorted(allowed), count))
    try:
        yield
    finally:
        for process in psutil.Process(), *psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                for thread in process.threads():
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, allowed)


@contextlib.contextmanager
def within_the_grant(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Give the settings with which to start an engine in the block. Outside an actor they stand.

    Ray does not hide a node's GPUs from an actor that asked for none, so `auto` would take one.
    Raises ValueError if `device` asks for a GPU that Ray did not give.
    """
    if not (ray.is_initialized() and ray.get_runtime_context().get_actor_id()) or ray.get_gpu_ids():
        yield dict(settings)
        return
    if (device := Settings.parse_one("device", settings.get("device", "auto"))).startswith("cuda"):
        raise ValueError(f"device={device}, but Ray gave this actor no GPU: give num_gpus too")
    cores = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
    with _seeing_only(max(math.ceil(cores), 1)):
        yield {**settings, "device": "cpu"}
