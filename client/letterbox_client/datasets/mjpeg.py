"""Reading Motion JPEG: whole JPEGs one after another, bare or as the parts of an HTTP response.

A photograph can hold further JPEGs too, such as a preview or a gain map. It is not a stream.
"""

import itertools
import re
from collections.abc import Iterator

from letterbox_client.datasets import jpeg
from letterbox_client.datasets.location import Location
from letterbox_client.datasets.record import Record, record_of
from letterbox_client.datasets.stream import CHUNK, Stream
from triton_letterbox.core.errors import ImageError, too_many_bytes

ENDING = r"\.mjpe?g|\.mjp"

_PADDING = b"\0\xff\r\n\t "
_PART_HEADERS = re.compile(rb"(?:--|HTTP/1|content-)[ -~\r\n\t]*", re.I)
_MOST_HEADER_BYTES = 4096
_MOST_STRAY_BYTES = 128  # Some cameras put a length or a time before each frame.
_MOST_IN_A_PHOTOGRAPH = 4  # The picture itself, and up to three that its header does not announce.
_FIRST_WINDOW = 1 << 14


def starts_with_a_part(head: bytes) -> bool:
    """Return whether a file's first bytes are those of a camera's multipart HTTP response."""
    if not (headers := _PART_HEADERS.match(head.lstrip(b"\r\n"))):
        return False
    text = headers[0].lower()
    if b"form-data" in text:  # This is an upload that was saved with its envelope.
        return False
    has_a_frame = jpeg.HEADER.fits(head.lstrip(b"\r\n")[headers.end() :])
    return b"multipart/x-mixed-replace" in text or (has_a_frame and not text.startswith(b"http"))


def _is_separator(gap: bytes) -> bool:
    """Return whether the bytes between two pictures are only padding and multipart headers."""
    text = gap.strip(_PADDING)
    return not text or bool(_PART_HEADERS.fullmatch(text))


def _followers(data: bytes, first: jpeg.Picture) -> Iterator[tuple[jpeg.Picture, bool]]:
    """Yield each later picture that `first` does not announce, and whether it adjoins the rest."""
    end, announced, adjoins = first.end, first.companions, True
    while (start := jpeg.HEADER.find(data, end)) is not None:
        gap, picture = data[end:start], jpeg.picture_at(data, start)
        if b"ftyp" in gap:  # The video of a motion photo starts here.
            return
        adjoins, end = adjoins and _is_separator(gap), picture.end
        if announced and not picture.companions:
            announced -= 1
        else:
            yield picture, adjoins


def is_stream(data: bytes, is_whole: bool = True) -> bool:
    """Return whether `data` is a series of frames. Unless `is_whole`, it is a file's start."""
    if not jpeg.may_hold_several(data):
        return starts_with_a_part(data[:_MOST_HEADER_BYTES])
    first = jpeg.picture_at(data, 0)
    later = list(itertools.islice(_followers(data, first), _MOST_IN_A_PHOTOGRAPH))
    adjoining = [picture for picture, adjoins in later if adjoins]
    # A preview or a map has fewer samples. A frame that is cut in its header has no size yet.
    frames = sum(
        picture.samples >= first.samples if picture.samples else is_whole and not picture.is_closed
        for picture in adjoining
    )
    return (
        # A lone picture behind one without an end marker is what a frame grabber read too far.
        frames >= (1 if first.is_closed else 2)
        or len(adjoining) == _MOST_IN_A_PHOTOGRAPH
        or sum(picture.samples == first.samples > 0 for picture, _ in later) >= 3
    )


def _skip_gap(stream: Stream) -> ImageError | None:
    """Advance to the next frame or the end. Return an error if part of a frame lay before it."""
    start, kept = stream.offset, b""
    while len(kept) <= _MOST_HEADER_BYTES:
        data = stream.peek(_MOST_HEADER_BYTES + jpeg.HEADER.size)
        found = jpeg.HEADER.find(data)
        is_last = found is not None or len(data) <= _MOST_HEADER_BYTES
        gap = data[:found] if is_last else data[:_MOST_HEADER_BYTES]
        stream.skip(len(gap))
        kept += gap if is_last else gap.strip(_PADDING)
        if is_last:
            break
    text = kept.strip(_PADDING)
    if stream.at_end() and (b"\xff\xd8" in kept[-3:] or b"content-" in text.lower()):
        return stream.cut("at the start of a frame")
    is_stray = len(text) <= _MOST_STRAY_BYTES and b"\xff\xd9" not in kept
    if is_stray or _is_separator(text):
        return None
    return stream.damage(jpeg.HEADER, f"no frame starts at byte {start}")


def _next_picture(stream: Stream, window: int, max_bytes: int) -> tuple[jpeg.Picture, bytes | None]:
    """Consume the picture that starts here, looking `window` bytes ahead at first.

    Return it with its bytes, which are None if it is far over `max_bytes`.
    """
    while True:
        data = stream.peek(window)
        picture = jpeg.picture_at(data, 0)
        if picture.end < window:
            stream.skip(picture.end)
            return picture, data[: picture.end]
        if window > max(max_bytes, CHUNK):
            stream.skip(window - jpeg.HEADER.size)
            stream.skip_to(jpeg.HEADER)
            return picture, None
        window *= 2


def records(path: Location, stream: Stream, key: str | None, max_bytes: int) -> Iterator[Record]:
    """Yield the frames of a Motion JPEG stream. `key` is unused, because a frame is one image."""
    indices, window = itertools.count(), _FIRST_WINDOW
    announced, frames_are_closed = 0, False
    while not stream.at_end():
        offset = stream.offset
        if not jpeg.HEADER.fits(stream.peek(jpeg.HEADER.size)):
            if error := _skip_gap(stream):
                yield record_of(path, next(indices), offset, None, error)
            continue
        picture, data = _next_picture(stream, window, max_bytes)
        window = _FIRST_WINDOW + picture.end * 5 // 4
        if announced and not picture.companions:
            announced -= 1
            continue
        content = data or too_many_bytes(stream.offset - offset, max_bytes)
        # Where frames never have an end marker, only the decoder can tell that one is cut.
        if data and not picture.is_closed and frames_are_closed and stream.at_end():
            content = stream.cut("inside a frame")
        announced, frames_are_closed = picture.companions, frames_are_closed or picture.is_closed
        yield record_of(path, next(indices), offset, None, content)
