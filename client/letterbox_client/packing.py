"""Putting files into requests."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from letterbox_client.datasets import Record
from triton_letterbox.core.batch import Encoded, byte_view
from triton_letterbox.core.errors import ImageError, too_many_bytes
from triton_letterbox.formats.header import unpadded_length

Item = TypeVar("Item", bound=Encoded | Record)

_MOST_BYTES = (2 << 30) - (1 << 20)  # gRPC's limit, and the most that `serve` allows HTTP
_GROUP_BYTES = 2 << 20  # past this a request's own cost is small, and padding is not
_NOTHING = memoryview(b"")


class Parcel(NamedTuple):
    """A file that has its error already goes as an empty one, to get the model's blank outputs."""

    item: Any
    data: memoryview
    error: ImageError | None = None

    def refused(self, error: ImageError) -> "Parcel":
        return Parcel(self.item, _NOTHING, error)


def parcels(items: Iterable[Encoded | Record], max_bytes: int) -> Iterator[Parcel]:
    for index, item in enumerate(items):
        if isinstance(item, Record):
            parcel = Parcel(item, memoryview(item.data), item.error)
        else:
            parcel = Parcel(item, byte_view(item, index, may_change=True))
        size = len(parcel.data)
        if size > max_bytes and (length := unpadded_length(parcel.data)) > max_bytes:
            parcel = parcel.refused(too_many_bytes(length, max_bytes))
        elif size > _MOST_BYTES:
            reason = f"the file has {size:,} bytes, and a request holds under 2 GiB"
            parcel = parcel.refused(ImageError("too_large", reason))
        yield parcel


def _can_be_padded(data: memoryview) -> bool:
    """Whether it marks its own end. Zeros could otherwise make up for what a cut file lacks."""
    return (
        not data
        or (data[:2] == b"\xff\xd8" and data[-2:] == b"\xff\xd9")
        or (data[:4] == b"\x89PNG" and data[-8:-4] == b"IEND")
        or (data[8:12] == b"WEBP" and int.from_bytes(data[4:8], "little") + 8 == len(data))
    )


def groups(singles: Iterable[Parcel], most: int) -> Iterator[list[Parcel]]:
    """Neighbours that can share a request."""
    group: list[Parcel] = []
    longest = 0
    for parcel in singles:
        size, goes_alone = len(parcel.data), most == 1 or not _can_be_padded(parcel.data)
        if group and (goes_alone or max(longest, size) * (len(group) + 1) > _GROUP_BYTES):
            yield group
            group, longest = [], 0
        group.append(parcel)
        longest = max(longest, size)
        if goes_alone or len(group) == most:
            yield group
            group, longest = [], 0
    if group:
        yield group


def rows(group: Sequence[Parcel], data_type: str) -> NDArray[Any]:
    if data_type == "TYPE_STRING":
        return np.array([[parcel.data.tobytes()] for parcel in group], object)
    if len(group) == 1:
        return np.frombuffer(group[0].data, np.uint8)[None]
    padded = np.zeros((len(group), max(len(parcel.data) for parcel in group)), np.uint8)
    for row, parcel in zip(padded, group, strict=True):
        row[: len(parcel.data)] = parcel.data
    return padded
