"""The GPU memory of a pass of nvImageCodec, from the headers.

The library's figures were measured with version 0.9 on an H200, and are rounded up.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from triton_letterbox.cuda import TABLE_BYTES, aligned
from triton_letterbox.decoders import Job
from triton_letterbox.headers import Header
from triton_letterbox.memory.gpu import GRAIN, rounded

# Each of the library's threads keeps this for the largest picture that it has decoded.
_BYTES_PER_SAMPLE = {"JPEG": 3.5, "TIFF": 1.1, "JPEG 2000": 10}
_BYTES_PER_THREAD = 4 * GRAIN
_SMALL_BYTES = 3 * GRAIN // 4
# The order in which the library sorts a call's JPEGs, and then by falling area.
_RANKS = {chroma: rank for rank, chroma in enumerate([(1, 1), (2, 1), (2, 2), (1, 2), (0, 0)])}


class Needs(NamedTuple):
    """Bytes for the decoded pixels, the library's threads, and each place in a call to the engines.

    The JPEG engines keep a buffer for each place, as large as the largest picture that has stood
    there. They do not ask our allocator, so that figure must not be too low.
    """

    pixels: int = 0
    threads: int = 0
    places: tuple[int, ...] = ()

    @property
    def total(self) -> int:
        return self.pixels + self.threads + sum(self.places)

    def after(self, kept: "Needs") -> "Needs":
        """In a decoder that has kept the pixel buffer and the places of earlier passes."""
        places = tuple(map(max, zip_longest(self.places, kept.places, fillvalue=0)))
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


def _place_bytes(header: Header) -> int:
    size = 3 * aligned(header.width) * (-(-header.height // 16) * 16)
    if size <= _SMALL_BYTES:
        return size * 3 // 2
    steps = -(-size // (3 * GRAIN))  # it takes 1, 2, 3, 4, 6, 8, 12 or more of them
    unit = max((1 << steps.bit_length()) // 4, 1)
    return -(-steps // unit) * unit * 3 * GRAIN


def in_groups(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    """Jobs that may share a call.

    Large pictures go by their sampling, or over time they would stand in every place.
    """
    kinds = {job.header.chroma for job in jobs}
    if len(kinds) == 1 or all(_place_bytes(job.header) < 3 * GRAIN for job in jobs):
        return [jobs]
    return [[job for job in jobs if job.header.chroma == kind] for kind in kinds]


def of_pass(jobs: Sequence[Job], threads: int, has_engines: bool) -> Needs:
    pixels, places = 0, []
    largest: dict[str, float] = {}
    for job in jobs:
        header = job.header
        count, kind = samples(header), header.format
        pixels += aligned(count)
        if has_engines and header.chroma:
            area = header.width * header.height
            places.append((_RANKS[header.chroma], -area, _place_bytes(header)))
        else:
            size = _BYTES_PER_SAMPLE[kind] * count + header.length + _BYTES_PER_THREAD
            largest[kind] = max(largest.get(kind, 0), size)
    at_work = threads if len(jobs) > 1 else 1
    own = int(at_work * sum(largest.values())) + (threads + 1) * GRAIN
    return Needs(rounded(TABLE_BYTES + pixels), own, tuple(size for *_, size in sorted(places)))
