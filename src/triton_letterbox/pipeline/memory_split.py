"""How an instance's share of `gpu_memory_mb` goes to its outputs, its renderer and its passes."""

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import DTYPES, MB, Settings
from triton_letterbox.render.gpu import kept_bytes
from triton_letterbox.runtime.gpu_budget import GRAIN
from triton_letterbox.runtime.share import Share

_LEAST_FOR_PASSES = 4 * GRAIN


def _after_the_renderer(settings: Settings, instances: int) -> int:
    return settings.gpu_memory_mb * MB // instances - kept_bytes(settings)


def output_bytes(settings: Settings, rows: int, kinds: frozenset[str]) -> int:
    """Of these kinds of `Canvases`."""
    item_bytes = (DTYPES[settings.dtype].itemsize if kind == "images" else 1 for kind in kinds)
    values = rows * 3 * settings.width * settings.height
    return sum(-(-values * each // GRAIN) * GRAIN for each in item_bytes)


def output_rows(settings: Settings, instances: int, batch: int, kinds: frozenset[str]) -> int:
    """How many of a batch's outputs an instance keeps on the GPU: all, or what leaves a quarter."""
    room = _after_the_renderer(settings, instances) * 3 // 4
    fitting = (n for n in range(batch, 1, -1) if output_bytes(settings, n, kinds) <= room)
    return next(fitting, 1)


def working_bytes(settings: Settings, share: Share) -> int:
    """What is left for passes. Raises SetupError, with the fix, if that is next to nothing."""
    left = _after_the_renderer(settings, share.on_this_gpu) - share.output_bytes
    if left < _LEAST_FOR_PASSES:
        least = settings.gpu_memory_mb - (left - _LEAST_FOR_PASSES) // MB * share.on_this_gpu
        raise SetupError(
            f"gpu_memory_mb={settings.gpu_memory_mb} is too little for {share.on_this_gpu} "
            f"instances of {settings.width} x {settings.height}: give at least {least}"
        )
    return left // GRAIN * GRAIN
