"""How an instance's share of `gpu_memory_mb` goes to its outputs, its renderer and its decoders."""

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import DTYPES, MB, Settings
from triton_letterbox.render.uploads import kept_bytes
from triton_letterbox.runtime.gpu_budget import PAGE_BYTES
from triton_letterbox.runtime.share import Share

_LEAST_FOR_DECODING = 4 * PAGE_BYTES
_MAX_CROPS, _MAX_CROP_BYTES = 128, 64 * MB


def _after_the_renderer(settings: Settings, instances: int) -> int:
    return settings.gpu_memory_mb * MB // instances - kept_bytes(settings)


def output_bytes(settings: Settings, rows: int, kinds: frozenset[str]) -> int:
    """Return the GPU memory that `rows` rows of these kinds of `OutputBuffers` take."""
    item_bytes = (DTYPES[settings.dtype].itemsize if kind == "images" else 1 for kind in kinds)
    values = rows * 3 * settings.width * settings.height
    return sum(-(-values * each // PAGE_BYTES) * PAGE_BYTES for each in item_bytes)


def output_rows(settings: Settings, instances: int, batch: int, kinds: frozenset[str]) -> int:
    """Return how many rows of outputs an instance keeps on the GPU.

    That is a whole batch, or else as many as leave a quarter of its share for decoding.
    """
    room = _after_the_renderer(settings, instances) * 3 // 4
    fitting = (n for n in range(batch, 1, -1) if output_bytes(settings, n, kinds) <= room)
    return next(fitting, 1)


def crop_rows(second: Settings) -> int:
    """Return how many crops one call of a second model with these settings gets at most."""
    fitting = (n for n in range(_MAX_CROPS, 1, -1) if crop_bytes(second, n) <= _MAX_CROP_BYTES)
    return next(fitting, 1)


def crop_bytes(second: Settings, rows: int | None = None) -> int:
    """Return the GPU memory of a second model's tensor, which has `crop_rows` rows by default."""
    return output_bytes(second, rows or crop_rows(second), frozenset({"images"}))


def working_bytes(settings: Settings, share: Share) -> int:
    """Return the bytes left for decoding. Raises SetupError, with the fix, if they are too few."""
    left = _after_the_renderer(settings, share.on_this_gpu) - share.output_bytes
    if left < _LEAST_FOR_DECODING:
        least = settings.gpu_memory_mb - (left - _LEAST_FOR_DECODING) // MB * share.on_this_gpu
        raise SetupError(
            f"gpu_memory_mb={settings.gpu_memory_mb} is too little for {share.on_this_gpu} "
            f"instances of {settings.width} x {settings.height}: give at least {least}"
        )
    return left // PAGE_BYTES * PAGE_BYTES
