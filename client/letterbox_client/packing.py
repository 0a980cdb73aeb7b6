"""Putting files and frames into requests."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from letterbox_client.datasets import Record
from triton_letterbox.core import frames
from triton_letterbox.core.errors import ImageError, too_many_bytes
from triton_letterbox.core.sources import ImageInput, Source, file_bytes, source_of
from triton_letterbox.formats.header import unpadded_length

Item = TypeVar("Item", bound=ImageInput | Source | Record)

_MOST_BYTES = (2 << 30) - (1 << 20)  # gRPC's limit, and the most that `serve` allows HTTP
_GROUP_BYTES = 2 << 20  # past this a request's own cost is small, and padding is not
_NOTHING = memoryview(b"")


class Payload(NamedTuple):
    """The caller's `item`, with the bytes to send for it.

    A file that already has an `error` is sent as an empty one, to get the model's blank outputs.
    """

    item: Any
    data: memoryview
    error: ImageError | None = None

    def refused(self, error: ImageError) -> "Payload":
        """Return this payload with `error` and without its bytes."""
        return Payload(self.item, _NOTHING, error)


def payloads(
    items: Iterable[Item], max_bytes: int, fetch_max_bytes: Callable[[], int]
) -> Iterator[Payload]:
    """Yield a payload for each item. One over `max_bytes` or a request's limit gets an error.

    The limit is fetched again before a file is refused, since it may have been raised. A payload
    has its own copy of whatever the caller could change.
    """

    def check(size: int, length: int) -> None:
        """Raise ImageError for `size` bytes that have this `length` without their padding."""
        nonlocal max_bytes
        if length > max_bytes and length > (max_bytes := fetch_max_bytes()):
            raise too_many_bytes(length, max_bytes)
        if size > _MOST_BYTES:
            reason = f"the file has {size:,} bytes, and a request holds under 2 GiB"
            raise ImageError("too_large", reason)

    for index, item in enumerate(items):
        source: Source
        if isinstance(item, Record):
            source = item.error or memoryview(item.data)
        else:
            source = source_of(item, index, may_change=False)
        try:
            if isinstance(source, ImageError):
                payload = Payload(item, _NOTHING, source)
            elif isinstance(source, memoryview):
                data = file_bytes(source, may_change=True)
                check(len(data), unpadded_length(data) if len(data) > max_bytes else len(data))
                payload = Payload(item, data)
            else:
                size = len(_ppm_header(source)) + math.prod(source.shape)
                check(size, size)
                payload = Payload(item, _as_ppm(source))
        except ImageError as error:
            payload = Payload(item, _NOTHING, ImageError(error.code, error.message))
        yield payload


def _ppm_header(frame: frames.DecodedFrame) -> bytes:
    height, width, _ = frame.shape
    return b"P6\n%d %d\n255\n" % (width, height)


def _as_ppm(frame: frames.DecodedFrame) -> memoryview:
    """Return a frame as a binary PPM, which every release of the server reads."""
    pixels = frame.to_host() if isinstance(frame, frames.DeviceFrame) else frame
    header = _ppm_header(frame)
    file = np.empty(len(header) + pixels.size, np.uint8)
    file.data[: len(header)] = header
    frames.pack_into(file[len(header) :].reshape(pixels.shape), pixels)
    return file.data


def _can_be_padded(data: memoryview) -> bool:
    """Return whether a file marks its own end, so that zeros may follow it in a request.

    In other files, the zeros could stand in for what a truncated file lacks.
    """
    return (
        not data
        or (data[:2] == b"\xff\xd8" and data[-2:] == b"\xff\xd9")
        or (data[:4] == b"\x89PNG" and data[-8:-4] == b"IEND")
        or (data[8:12] == b"WEBP" and int.from_bytes(data[4:8], "little") + 8 == len(data))
    )


def groups(singles: Iterable[Payload], most: int) -> Iterator[list[Payload]]:
    """Yield runs of up to `most` consecutive payloads that can share a request."""
    group: list[Payload] = []
    longest = 0
    for payload in singles:
        size, goes_alone = len(payload.data), most == 1 or not _can_be_padded(payload.data)
        if group and (goes_alone or max(longest, size) * (len(group) + 1) > _GROUP_BYTES):
            yield group
            group, longest = [], 0
        group.append(payload)
        longest = max(longest, size)
        if goes_alone or len(group) == most:
            yield group
            group, longest = [], 0
    if group:
        yield group


def rows(group: Sequence[Payload], data_type: str) -> NDArray[Any]:
    """Return a request's input: uint8 [N, longest] padded with zeros, or strings [N, 1]."""
    if data_type == "TYPE_STRING":
        return np.array([[payload.data.tobytes()] for payload in group], object)
    if len(group) == 1:
        return np.frombuffer(group[0].data, np.uint8)[None]
    padded = np.zeros((len(group), max(len(payload.data) for payload in group)), np.uint8)
    for row, payload in zip(padded, group, strict=True):
        row[: len(payload.data)] = payload.data
    return padded
