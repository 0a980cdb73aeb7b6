"""Reading TFRecord shards.

A record is a length, its checksum, the data and its checksum. The data is a tf.train.Example.
"""

import functools
import re
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from letterbox_client.datasets.location import Location
from letterbox_client.datasets.record import Record, record_of
from letterbox_client.datasets.stream import Header, Stream
from triton_letterbox.core.errors import ImageError, too_many_bytes
from triton_letterbox.formats import sniff

_LENGTH, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_IMAGE_KEYS = ("image/encoded", "image", "image_raw", "img_raw", "img", "encoded")
_NAME_KEYS = ("image/filename", "image/source_id", "file_name", "filename")
_MOST_KEYS_LISTED = 12
_ROOM_FOR_LABELS = 64 << 20
# The parts of tf.train.Example that lead to bytes: each field, and its message if it is one.
_MESSAGES: dict[str, list[tuple[str, str | None]]] = {
    "Example": [("features", "Features")],
    "Features": [("entries", "Entry")],
    "Entry": [("key", None), ("feature", "Feature")],
    "Feature": [("bytes_list", "BytesList")],
    "BytesList": [("values", None)],
}

Features = dict[str, list[bytes]]


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


# The hint is the upper half of a length, with a checksum behind it.
HEADER = Header(
    _LENGTH.size,
    lambda head: _checksum(head[:8]) == _LENGTH.unpack(head)[1],
    re.compile(rb"\0\0\0\0(?!\0\0\0\0)"),
    hint_at=4,
)


@functools.cache
def _example_class() -> Any:
    """Return a protobuf class for Example, in its own pool so as not to clash with TensorFlow."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for number, (field, inner) in enumerate(fields, start=1):
            declared.field.add(
                name=field,
                number=number,
                type=kinds.TYPE_MESSAGE if inner else kinds.TYPE_BYTES,
                type_name=inner,
                label=kinds.LABEL_REPEATED if field in ("entries", "values") else None,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _features(data: bytes) -> Features:
    """Return the features of a serialised Example that hold bytes, by name."""
    entries = _example_class().FromString(data).features.entries
    return {
        _text(entry.key): [*entry.feature.bytes_list.values]
        for entry in entries
        if entry.feature.HasField("bytes_list")
    }


def _image_key(features: Features, key: str | None) -> str | ImageError:
    if key is not None:
        found = [key] if key in features else []
    else:
        usual = [name for name in _IMAGE_KEYS if name in features]
        found = usual[:1] or [name for name, values in features.items() if any(map(sniff, values))]
    if len(found) == 1:
        return found[0]
    names = ", ".join(repr(name[:80]) for name in sorted(found or features)[:_MOST_KEYS_LISTED])
    if found:
        return ImageError(
            "unsupported", f"the record has several images: set key to one of {names}"
        )
    lacks = "no image" if key is None else f"no feature {key!r}"
    return ImageError("empty", f"the record has {lacks}; its features of bytes: {names or 'none'}")


def _images(data: bytes, key: str | None) -> list[tuple[str | None, bytes | ImageError]]:
    """Return (name, image or error) for each image in a record. There is at least one entry."""
    if key is None and sniff(data):  # written without an Example around it
        return [(None, data)]
    try:
        features = _features(data)
    except message.DecodeError:
        return [(None, ImageError("unknown_format", "the record is not a tf.train.Example"))]
    name = next((_text(features[k][0][:256]) for k in _NAME_KEYS if features.get(k)), None)
    chosen = _image_key(features, key)
    if isinstance(chosen, ImageError):
        return [(name, chosen)]
    if len(values := features[chosen] or [b""]) == 1:
        return [(name, values[0])]
    return [(f"{name or chosen}[{n}]", value) for n, value in enumerate(values)]


def _next_data(stream: Stream, max_bytes: int) -> bytes | ImageError:
    head = stream.peek(HEADER.size)
    if not HEADER.fits(head):
        return stream.bad_header(HEADER, "the checksum of the record's length is wrong")
    length = _LENGTH.unpack(head)[0]
    stream.skip(HEADER.size)
    whole, inside = length + _CHECKSUM.size, f"inside a record of {length:,} bytes"
    if length > max_bytes + _ROOM_FOR_LABELS:
        return too_many_bytes(length, max_bytes) if stream.skip(whole) else stream.cut(inside)
    data, stored = stream.peek(length), stream.peek(_CHECKSUM.size, length)
    if stored == _CHECKSUM.pack(_checksum(data)):
        stream.skip(whole)
        return data
    what, following = "the checksum of the record's data is wrong", stream.peek(HEADER.size, whole)
    if len(stored) < _CHECKSUM.size and HEADER.find(data) is None:
        stream.skip(whole)
        return stream.cut(inside)
    if len(stored) == _CHECKSUM.size and (not following or HEADER.fits(following)):
        stream.skip(whole)
        return ImageError("corrupt", what)
    return stream.damage(HEADER, what)  # bytes were lost or added


def records(path: Location, stream: Stream, key: str | None, max_bytes: int) -> Iterator[Record]:
    """Yield the images of a TFRecord shard. `key` names their feature, or is None to guess."""
    index = 0
    while not stream.at_end():
        offset, data = stream.offset, _next_data(stream, max_bytes)
        for name, image in [(None, data)] if isinstance(data, ImageError) else _images(data, key):
            yield record_of(path, index, offset, name, image)
        index += 1
