"""Planning a batch from its headers alone: what to decode, and which views to render."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from triton_letterbox import formats
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import NOWHERE, Geometry, too_thin
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.sources import Source
from triton_letterbox.core.views import Frame, View, frames_of
from triton_letterbox.decode.images import ArrayImage, EncodedImage
from triton_letterbox.formats import frame

_NO_BYTES = memoryview(b"")


class Plan(NamedTuple):
    """The headers of one batch, and the views that they lead to.

    Attributes:
        images: the files whose headers are good. It omits the others.
        views: for every file, its one view, whose row is the file's index.
        errors: for every file, None or what is wrong with its header.
        formats: for every file, the name of its format, if that is known.
        frames: under `stride`, the canvas of each output row.
    """

    images: list[EncodedImage]
    views: list[View]
    errors: list[ImageError | None]
    formats: list[str | None]
    frames: list[Frame] | None = None


def plan_letterbox(
    files: Sequence[Source],
    settings: Settings,
    geometry: Geometry | None = None,
    requests: Sequence[int] = (),
) -> Plan:
    """Read each file's header, and plan one view of its whole picture, into a row of its own.

    If the files come from several requests, `requests` has the number of files in each. Under
    `stride`, each request gets a canvas of its own.
    """
    geometry = geometry or Geometry(settings)
    images: list[EncodedImage] = []
    views: list[View] = []
    errors: list[ImageError | None] = [None] * len(files)
    format_names: list[str | None] = []
    header: formats.Header | ImageError
    peek, max_pixels, max_bytes = formats.peek, settings.max_pixels, settings.max_bytes
    place, crops = geometry.place, geometry.crops
    data: Any  # a Source
    for index, data in enumerate(files):
        try:
            if type(data) is memoryview:
                header = peek(data, max_pixels, max_bytes)
            else:
                header = frame.read(data, max_pixels)
        except ImageError as error:
            data, header = _peek_as_text(data, error, settings)
            if isinstance(header, ImageError):
                errors[index] = header
                is_file = type(data) is memoryview
                format_names.append(formats.sniff(data) if is_file else frame.FORMAT)
                views.append(View(index, NOWHERE, index))
                continue
        format_names.append(header.format)
        if header.orientation == 1:
            placement = place(header.width, header.height)
        else:
            if not settings.exif and header.format != "HEIC":  # libheif always turns those
                header.orientation = 1
            placement = place(*header.upright_size)
        if crops and (refusal := too_thin(placement)):
            errors[index], placement = refusal, NOWHERE
        elif size := header.length:
            images.append(
                EncodedImage(index, data if size >= len(data) else data[:size], header, placement)
            )
        else:  # only an array has no bytes
            images.append(ArrayImage(index, _NO_BYTES, header, placement, array=data))
        views.append(View(index, placement, index))
    frames = _frames(views, geometry, requests or [len(files)]) if settings.stride else None
    return Plan(images, views, errors, format_names, frames)


def _peek_as_text(
    data: memoryview, error: ImageError, settings: Settings
) -> tuple[memoryview, formats.Header | ImageError]:
    """Return the bytes and header of a file that was sent as base64, or else the error."""
    try:
        if error.code == "unknown_format" and (inner := formats.unwrap(data)) is not None:
            data = inner
            return data, formats.peek(data, settings.max_pixels, settings.max_bytes)
    except ImageError as inner_error:
        error = inner_error
    return data, ImageError(error.code, error.message)  # a traceback would keep the file


def _frames(views: list[View], geometry: Geometry, requests: Sequence[int]) -> list[Frame]:
    """Move the pictures of each request to the smallest canvas that they can share."""
    sizes = []
    for start, stop in pairwise(accumulate(requests, initial=0)):
        placed = [view.placement for view in views[start:stop] if view.placement is not NOWHERE]
        sizes += [geometry.share_a_canvas(placed)] * (stop - start)
    return frames_of(sizes)
