"""From a batch's files to the decoders' jobs, by the headers alone."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from triton_letterbox import formats
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import Geometry, Placement
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.interface import Job
from triton_letterbox.render.outputs import Frame, frames_of

# The CPU resizes the whole of a picture to crop it, so a thin one would take for ever.
_LONGEST_RESIZED = 1 << 20


class Plan(NamedTuple):
    """A job for each file whose header is good, and for every file an error and a format.

    Under `stride`, every file has a frame too.
    """

    jobs: list[Job]
    errors: list[ImageError | None]
    formats: list[str | None]
    frames: list[Frame] | None = None

    def part(self, start: int, stop: int) -> "Plan":
        """These rows as a batch of their own."""
        jobs = [replace(job, row=job.row - start) for job in self.jobs if start <= job.row < stop]
        frames = self.frames and frames_of([frame.size for frame in self.frames[start:stop]])
        return Plan(jobs, self.errors[start:stop], self.formats[start:stop], frames)


def _second_look(
    data: memoryview, error: ImageError, settings: Settings
) -> tuple[memoryview, formats.Header | ImageError]:
    """A file that was sent as text, or else the error that stands."""
    try:
        if error.code == "unknown_format" and (inner := formats.unwrap(data)) is not None:
            data = inner
            return data, formats.peek(data, settings.max_pixels, settings.max_bytes)
    except ImageError as inner_error:
        error = inner_error
    return data, ImageError(error.code, error.message)  # a traceback would keep the file


def _too_thin(at: Placement) -> ImageError:
    return ImageError(
        "too_large",
        f"fit=crop would first resize {at.source_width} x {at.source_height} to {at.width} x "
        f"{at.height}, and the limit is {_LONGEST_RESIZED:,} a side",
    )


def _frames(jobs: list[Job], geometry: Geometry, requests: Sequence[int]) -> list[Frame]:
    placed = {job.row: job.placement for job in jobs}
    sizes = []
    for start, stop in pairwise(accumulate(requests, initial=0)):
        placements = [placed[row] for row in range(start, stop) if row in placed]
        sizes += [geometry.share_a_canvas(placements)] * (stop - start)
    return frames_of(sizes)


def plan(
    files: Sequence[memoryview],
    settings: Settings,
    geometry: Geometry | None = None,
    requests: Sequence[int] = (),
) -> Plan:
    """`requests` has the number of files in each, if there are several."""
    geometry = geometry or Geometry(settings)
    jobs: list[Job] = []
    errors: list[ImageError | None] = [None] * len(files)
    format_names: list[str | None] = []
    header: formats.Header | ImageError
    peek, max_pixels, max_bytes = formats.peek, settings.max_pixels, settings.max_bytes
    place, crops = geometry.place, settings.fit == "crop"
    for row, data in enumerate(files):
        try:
            header = peek(data, max_pixels, max_bytes)
        except ImageError as error:
            data, header = _second_look(data, error, settings)
            if isinstance(header, ImageError):
                errors[row] = header
                format_names.append(formats.sniff(data))
                continue
        format_names.append(header.format)
        if header.orientation == 1:
            placement = place(header.width, header.height)
        else:
            if not settings.exif and header.format != "HEIC":  # libheif always turns those
                header.orientation = 1
            placement = place(*header.upright_size)
        if crops and max(placement.width, placement.height) > _LONGEST_RESIZED:
            errors[row] = _too_thin(placement)
            continue
        size = header.length
        jobs.append(Job(data if size >= len(data) else data[:size], header, placement, row))
    frames = _frames(jobs, geometry, requests or [len(files)]) if settings.stride else None
    return Plan(jobs, errors, format_names, frames)
