"""The GPU memory of a pass of nvImageCodec, from the headers.

The library's figures were measured with version 0.9 on an H200, and are rounded up.
"""

import functools
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from triton_letterbox.decode.interface import Job
from triton_letterbox.formats import Header
from triton_letterbox.gpu.cuda import TABLE_BYTES, aligned
from triton_letterbox.runtime.gpu_budget import GRAIN, rounded

# Each of the library's threads keeps this for the largest picture that it has decoded.
_BYTES_PER_SAMPLE = {"JPEG": 3.5, "TIFF": 1.1, "JPEG 2000": 10}
_BYTES_PER_THREAD = 4 * GRAIN
_SMALL_PLANE = GRAIN // 2  # the driver packs these into its pages
# The order in which the library sorts a call's JPEGs, and then by falling area.
_RANKS = {chroma: rank for rank, chroma in enumerate([(1, 1), (2, 1), (2, 2), (1, 2), (0, 0)])}


@functools.lru_cache(maxsize=4096)
def _place_bytes(size_wh: tuple[int, int]) -> int:
    """Three planes of the full size, whatever the sampling."""
    plane = -(-size_wh[0] // 512) * -(-size_wh[1] // 256) * 512 * 256
    return 4 * plane if plane <= _SMALL_PLANE else 3 * -(-plane // GRAIN) * GRAIN


class Needs(NamedTuple):
    """Bytes for the decoded pixels and for the library's threads, and what the JPEG engines take.

    They keep a buffer for each place in a call, as wide as the widest picture that has stood there
    and as high as the highest. They do not ask our allocator, so this must not be too low.
    """

    pixels: int = 0
    threads: int = 0
    places: tuple[tuple[int, int], ...] = ()

    @property
    def engines(self) -> int:
        return sum(map(_place_bytes, self.places))

    @property
    def total(self) -> int:
        return self.pixels + self.threads + self.engines

    def after(self, kept: "Needs") -> "Needs":
        """In a decoder that has kept the pixel buffer and the places of earlier passes."""
        pairs = zip_longest(self.places, kept.places, fillvalue=(0, 0))
        places = tuple((max(w, old_w), max(h, old_h)) for (w, h), (old_w, old_h) in pairs)
        return Needs(max(self.pixels, kept.pixels), self.threads, places)


def chroma_size(width: int, height: int, chroma: tuple[int, int]) -> tuple[int, int]:
    """Of each of a JPEG's other two planes."""
    across, down = chroma
    return (-(-width // across), -(-height // down)) if across else (0, 0)


def samples(header: Header) -> int:
    width, height = header.width, header.height
    if header.chroma is None:
        return 3 * width * height
    columns, rows = chroma_size(width, height, header.chroma)
    return width * height + 2 * columns * rows


def in_groups(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    """Jobs that may share a call.

    Large pictures go by their sampling, or over time they would stand in every place.
    """
    kinds = {job.header.chroma for job in jobs}
    sizes = (_place_bytes((job.header.width, job.header.height)) for job in jobs)
    if len(kinds) == 1 or max(sizes) <= 4 * _SMALL_PLANE:
        return [jobs]
    return [[job for job in jobs if job.header.chroma == kind] for kind in kinds]


def of_pass(jobs: Sequence[Job], threads: int, has_engines: bool) -> Needs:
    pixels = 0
    places: list[tuple[int, int, int, tuple[int, int]]] = []
    largest: dict[str, float] = {}
    for job in jobs:
        header = job.header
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
    at_work = threads if len(jobs) > 1 else 1
    own = int(at_work * sum(largest.values())) + (threads + 1) * GRAIN
    return Needs(rounded(TABLE_BYTES + pixels), own, tuple(place[-1] for place in sorted(places)))
