"""The most memory that an instance's decoders and held pictures can take, for `plan`."""

from collections.abc import Sequence
from typing import NamedTuple

from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.cpu.decoder import need_of
from triton_letterbox.decode.factory import decoder_classes
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.decode.interface import Forecast
from triton_letterbox.render.keeping import held_bytes
from triton_letterbox.runtime.gpu_budget import GpuBudget, rounded, rounded_down
from triton_letterbox.runtime.host_budget import HostBudget
from triton_letterbox.runtime.share import Share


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


def held_size(image: EncodedImage) -> int:
    """Return the bytes that an image's picture takes while it is held."""
    return held_bytes(*image.header.upright_size)


class HeldLimits(NamedTuple):
    """The limits, in bytes, of each instance of a model that holds its pictures.

    Attributes:
        on_gpu, on_host: the most that it holds there. The first is 0 without a GPU.
        for_the_cpu: the most that one decode on the CPU may take.
        kept: the part of its GPU memory that is neither for decoding nor for holding.
    """

    instances: int
    on_gpu: int
    on_host: int
    for_the_cpu: int
    kept: int

    @classmethod
    def of(cls, settings: Settings, instances: int, working: int, kept: int) -> "HeldLimits":
        """Return the limits of instances that each have `working` bytes for decoding on a GPU."""
        host = HostBudget(settings.host_memory_mb * MB, 0, Share(in_all=instances), True)
        on_gpu = rounded_down(GpuBudget(working).max_held) if working else 0
        return cls(instances, on_gpu, host.max_held, host.limit, kept)

    def gpu_memory_mb_for(self, size: int) -> int:
        """Return a `gpu_memory_mb` under which a picture of `size` bytes is held on the GPU."""
        return -(-self.instances * (self.kept + 2 * rounded(size)) // MB)


def held(images: Sequence[EncodedImage], batch: int, limit: int) -> int:
    """Return the most bytes, within `limit`, that a `batch` of these images, or of any, holds."""
    return min(rounded(batch * max(map(held_size, images))), limit) if images else limit
