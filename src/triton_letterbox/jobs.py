"""From a batch's files to the decoders' jobs, by the headers alone."""

from collections.abc import Sequence
from typing import NamedTuple

from triton_letterbox import geometry, headers
from triton_letterbox.decoders import Job
from triton_letterbox.errors import ImageError
from triton_letterbox.settings import Settings


class Plan(NamedTuple):
    """A job for each file whose header is good, and for every file an error and a format."""

    jobs: list[Job]
    errors: list[ImageError | None]
    formats: list[str | None]


def _second_look(
    data: memoryview, error: ImageError, settings: Settings
) -> tuple[memoryview, headers.Header | ImageError]:
    """A file that was sent as text, or else the error that stands."""
    try:
        if error.code == "unknown_format" and (inner := headers.unwrap(data)) is not None:
            data = inner
            return data, headers.peek(data, settings.max_pixels, settings.max_bytes)
    except ImageError as inner_error:
        error = inner_error
    return data, ImageError(error.code, error.message)  # a traceback would keep the file


def plan(files: Sequence[memoryview], settings: Settings) -> Plan:
    jobs: list[Job] = []
    errors: list[ImageError | None] = [None] * len(files)
    formats: list[str | None] = []
    header: headers.Header | ImageError
    peek, max_pixels, max_bytes = headers.peek, settings.max_pixels, settings.max_bytes
    place, canvas_width, canvas_height = geometry.place, settings.width, settings.height
    for row, data in enumerate(files):
        try:
            header = peek(data, max_pixels, max_bytes)
        except ImageError as error:
            data, header = _second_look(data, error, settings)
            if isinstance(header, ImageError):
                errors[row] = header
                formats.append(headers.sniff(data))
                continue
        width, height = header.upright_size
        placement = place(width, height, canvas_width, canvas_height)
        size = header.length
        jobs.append(Job(data if size >= len(data) else data[:size], header, placement, row))
        formats.append(header.format)
    return Plan(jobs, errors, formats)
