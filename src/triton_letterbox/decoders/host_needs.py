"""The host memory that the CPU codecs need for one file, from its header. Imports no codec."""

from triton_letterbox.headers import Header
from triton_letterbox.settings import Colour

# A larger picture is resized where it lies, without a transposed copy.
LARGEST_TURNED_COPY = 8 << 20


def host_bytes(header: Header, background: Colour | None) -> int:
    """An upper bound on the rise in a worker's resident memory during `codecs.picture`."""
    pixels = header.width * header.height
    samples = header.channels * -(-header.bits // 8)
    per_pixel = {"JPEG": 3 + samples * (samples != 3), "PNG": 2 * max(samples, 4) + 3}
    working = pixels * per_pixel.get(header.format, 16 + 3 * samples) + 2 * header.scratch
    return (48 << 20) + 3 * header.length + working
