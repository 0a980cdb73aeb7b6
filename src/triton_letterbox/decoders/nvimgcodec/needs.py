"""The GPU memory of a pass of nvImageCodec, from the headers."""

from collections.abc import Sequence

from triton_letterbox.cuda import TABLE_BYTES, aligned
from triton_letterbox.decoders import Job
from triton_letterbox.memory.gpu import GRAIN

# Half of a decoder's claim holds the pixels, and the library may allocate the other half.
_LIBRARY_BYTES = 32 << 20
# What the library was seen to take for each pixel, with some to spare. It is refused any more.
_LIBRARY_BYTES_PER_PIXEL = {"JPEG": 3, "TIFF": 6, "JPEG 2000": 24}

PASS_BYTES = 2 * (TABLE_BYTES + GRAIN + _LIBRARY_BYTES)


def pixel_bytes(job: Job) -> int:
    return aligned(3 * job.header.width * job.header.height)


def image_needs(jobs: Sequence[Job]) -> list[int]:
    return [
        2 * aligned(_LIBRARY_BYTES_PER_PIXEL[h.format] * h.width * h.height + h.length)
        for h in (job.header for job in jobs)
    ]


def halves(claim: int) -> tuple[int, int]:
    """The bytes for the pixels, and those for the library."""
    pixels = claim // 2 // GRAIN * GRAIN
    return pixels, claim - pixels
