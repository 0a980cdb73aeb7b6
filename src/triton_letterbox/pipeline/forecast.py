"""The most memory that an instance's decoders can take, for the command `plan`."""

from collections.abc import Sequence

from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu.decoder import need_of
from triton_letterbox.decode.factory import decoder_classes
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.decode.interface import Forecast


def for_the_gpu(
    settings: Settings, images: Sequence[EncodedImage] | None, batch: int, limit: int
) -> Forecast:
    """Forecast one call at a time with any `batch` of these images, repeats included.

    None stands for any images, which may fill the whole GPU budget of `limit` bytes.
    """
    gpu_bytes, pinned_bytes, has_gpu_worker = 0 if images else limit, 0, False
    for decoder_class in decoder_classes(settings):
        own, images = decoder_class.forecast(settings, images, batch, limit)
        gpu_bytes += own.gpu_bytes
        pinned_bytes += own.pinned_bytes
        has_gpu_worker |= own.has_gpu_worker
    # The decoders share the workspaces, none of which stages more than it holds.
    return Forecast(min(gpu_bytes, limit), min(pinned_bytes, limit), has_gpu_worker)


def for_the_cpu(settings: Settings, images: Sequence[EncodedImage], at_once: int) -> int:
    """Return the host memory of `at_once` decodes in bytes. Any image may end up on the CPU."""
    return at_once * max(need_of(image, settings) for image in images)
