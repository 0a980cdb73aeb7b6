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
    parts = [Forecast(0 if images else limit)]
    for decoder_class in decoder_classes(settings):
        own, images = decoder_class.forecast(settings, images, batch, limit)
        parts.append(own)
    if shared := [each for each in parts if each.workspaces]:
        # Any decoder may get any workspace, so each of them can grow to the largest.
        count = sum(each.workspaces for each in shared)
        gpu_bytes = count * max(each.gpu_bytes for each in shared)
        parts = [each for each in parts if not each.workspaces]
        parts.append(Forecast(gpu_bytes, count * max(each.pinned_bytes for each in shared)))
    return Forecast(
        min(sum(each.gpu_bytes for each in parts), limit),
        min(sum(each.pinned_bytes for each in parts), limit),  # none stages more than it holds
        any(each.has_gpu_worker for each in parts),
    )


def for_the_cpu(settings: Settings, images: Sequence[EncodedImage], at_once: int) -> int:
    """Return the host memory of `at_once` decodes in bytes. Any image may end up on the CPU."""
    return at_once * max(need_of(image, settings) for image in images)
