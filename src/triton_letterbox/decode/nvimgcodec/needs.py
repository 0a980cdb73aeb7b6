"""The GPU memory that one call of nvImageCodec needs, from the headers.

The library's figures were measured with version 0.9 on an H200, and are rounded up.
"""

import functools
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.formats import Header
from triton_letterbox.gpu.workspace import TABLE_BYTES, aligned
from triton_letterbox.runtime.gpu_budget import PAGE_BYTES, rounded

# Each of the library's threads keeps this for the largest picture that it has decoded.
_BYTES_PER_SAMPLE = {"JPEG": 3.5, "TIFF": 1.1, "JPEG 2000": 10}
_BYTES_PER_THREAD = 4 * PAGE_BYTES
_SMALL_PLANE = PAGE_BYTES // 2  # the driver packs these into its pages
# The order in which the library sorts a call's JPEGs, and then by falling area.
_RANKS = {chroma: rank for rank, chroma in enumerate([(1, 1), (2, 1), (2, 2), (1, 2), (0, 0)])}


@functools.lru_cache(maxsize=4096)
def _engine_bytes(size_wh: tuple[int, int]) -> int:
    """Return the engines' buffer for a picture: three full planes, whatever its sampling."""
    plane = -(-size_wh[0] // 512) * -(-size_wh[1] // 256) * 512 * 256
    return 4 * plane if plane <= _SMALL_PLANE else 3 * -(-plane // PAGE_BYTES) * PAGE_BYTES


class Needs(NamedTuple):
    """The GPU memory of a decoder.

    Attributes:
        pixels: the bytes for the decoded pictures.
        threads: the bytes that the library's threads allocate through us.
        places: the width and height of the JPEG engines' buffer for each position in a call. It is
            as wide as the widest picture that has stood there, and as high as the highest. The
            engines do not ask our allocator, so these must not be too low.
    """

    pixels: int = 0
    threads: int = 0
    places: tuple[tuple[int, int], ...] = ()

    @property
    def engines(self) -> int:
        return sum(map(_engine_bytes, self.places))

    @property
    def total(self) -> int:
        return self.pixels + self.threads + self.engines

    def after(self, kept: "Needs") -> "Needs":
        """Return these needs in a decoder that has `kept` its buffers from earlier calls."""
        pairs = zip_longest(self.places, kept.places, fillvalue=(0, 0))
        places = tuple((max(w, old_w), max(h, old_h)) for (w, h), (old_w, old_h) in pairs)
        return Needs(max(self.pixels, kept.pixels), self.threads, places)


def chroma_size(width: int, height: int, chroma: tuple[int, int]) -> tuple[int, int]:
    """Return the width and height of each of a JPEG's two chroma planes, or zeros for grey."""
    across, down = chroma
    return (-(-width // across), -(-height // down)) if across else (0, 0)


def samples(header: Header) -> int:
    """Return the bytes of a decoded picture: its planes for a JPEG, and otherwise packed RGB."""
    width, height = header.width, header.height
    if header.chroma is None:
        return 3 * width * height
    columns, rows = chroma_size(width, height, header.chroma)
    return width * height + 2 * columns * rows


def first_group(images: Sequence[EncodedImage]) -> Sequence[EncodedImage]:
    """Return the first image, and the others that may share a call with it.

    Large pictures share a call only with those of their own sampling. Otherwise they would in time
    stand in every position of a call, and the engines would keep a large buffer for each.
    """
    sampling = images[0].header.chroma
    alike = [image for image in images if image.header.chroma == sampling]
    sizes = (_engine_bytes((image.header.width, image.header.height)) for image in images)
    return alike if len(alike) < len(images) and max(sizes) > 4 * _SMALL_PLANE else images


def of_call(images: Sequence[EncodedImage], threads: int, has_engines: bool) -> Needs:
    """Return the needs of a decoder with this many threads for one call with these images."""
    pixels = 0
    places: list[tuple[int, int, int, tuple[int, int]]] = []
    largest: dict[str, float] = {}
    for image in images:
        header = image.header
        count, kind = samples(header), header.format
        pixels += aligned(count)
        if has_engines and header.chroma:
            area = header.width * header.height
            places.append(
                (_RANKS[header.chroma], -area, len(places), (header.width, header.height))
            )
        else:
            size = _BYTES_PER_SAMPLE[kind] * count + header.length + _BYTES_PER_THREAD
            largest[kind] = max(largest.get(kind, 0), size)
    at_work = threads if len(images) > 1 else 1
    own = int(at_work * sum(largest.values())) + (threads + 1) * PAGE_BYTES
    return Needs(rounded(TABLE_BYTES + pixels), own, tuple(place[-1] for place in sorted(places)))
