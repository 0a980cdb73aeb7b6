"""The GPU memory of a pass of nvImageCodec, from the headers.

The library's figures were measured with version 0.9 on an H200, and are rounded up.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from triton_letterbox.cuda import TABLE_BYTES, aligned
from triton_letterbox.decoders import Job
from triton_letterbox.headers import Header
from triton_letterbox.memory.gpu import GRAIN, rounded
from triton_letterbox.render.descriptors import MOST_PICTURES

# Each of the library's threads keeps this for the largest picture that it has decoded.
_BYTES_PER_SAMPLE = {"JPEG": 3.5, "TIFF": 1.1, "JPEG 2000": 10}
_BYTES_PER_THREAD = 4 * GRAIN
_ENGINES = 7  # of an H100 or H200, which take that many pictures at a time
_MOST_FILE_BYTES = 128 << 20


class Needs(NamedTuple):
    """Bytes for the decoded pixels, for the library's threads, and for the JPEG engines."""

    pixels: int
    threads: int
    engines: int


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


def _on_the_engines(header: Header) -> int:
    """They do not ask our allocator, so this must not be too low."""
    size = 3 * (header.width + 64) * (header.height + 16)
    return size + min(size, 3 * GRAIN)


def of_pass(jobs: Sequence[Job], threads: int, has_engines: bool) -> Needs:
    pixels = engines = 0
    largest: dict[str, float] = {}
    for job in jobs:
        header = job.header
        count, kind = samples(header), header.format
        pixels += aligned(count)
        if has_engines and kind == "JPEG":
            engines += _on_the_engines(header)
        else:
            size = _BYTES_PER_SAMPLE[kind] * count + header.length + _BYTES_PER_THREAD
            largest[kind] = max(largest.get(kind, 0), size)
    at_work = threads if len(jobs) > 1 else 1
    own = int(at_work * sum(largest.values())) + threads * GRAIN
    return Needs(rounded(TABLE_BYTES + pixels), own, engines + GRAIN)


def passes(
    jobs: Sequence[Job], room: int, threads: int, has_engines: bool
) -> Iterator[Sequence[Job]]:
    """The longest runs that fit in `room` and leave no engine idle, or else single images."""
    while jobs:
        part = jobs[:MOST_PICTURES]
        if len(part) < len(jobs):
            part = part[: len(part) // _ENGINES * _ENGINES]
        while len(part) > 1 and (
            sum(of_pass(part, threads, has_engines)) > room
            or sum(len(job.data) for job in part) > _MOST_FILE_BYTES
        ):
            part = part[: (len(part) - 1) // _ENGINES * _ENGINES or len(part) - 1]
        yield part
        jobs = jobs[len(part) :]
