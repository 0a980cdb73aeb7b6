"""Telling which kind of shard a file is, and reading any file's records."""

import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

from letterbox_client.datasets import compression, mjpeg, recordio, tar, tfrecord, webdataset
from letterbox_client.datasets.location import Location, Stamp, local_stamp, remote_stamp
from letterbox_client.datasets.record import IMAGE_SUFFIX, Record, record_of
from letterbox_client.datasets.remote import RemoteFile, StorageError
from letterbox_client.datasets.stream import CHUNK, Stream, unreadable
from triton_letterbox.core.errors import ImageError, too_many_bytes
from triton_letterbox.formats import mistakes, sniff

if TYPE_CHECKING:
    from letterbox_client.datasets.stores.download import Download

HEAD_BYTES = 512
_READ_AT_ONCE = 16 << 20
_NUMBERED = r"-\d{4,}-of-\d{4,}"


class Format(NamedTuple):
    """A kind of shard: a test of its first bytes, a regex for its file names, and its reader."""

    starts: Callable[[bytes], bool]
    ending: str
    records: Callable[[Location, Stream, str | None, int], Iterator[Record]]


_MOTION_JPEG = Format(mjpeg.starts_with_a_part, mjpeg.ENDING, mjpeg.records)
_FORMATS = (
    Format(recordio.HEADER.fits, r"\.rec", recordio.records),
    Format(
        tar.HEADER.fits,
        rf"(?<!\.pth)(?<!\.pt){tar.ENDING}",  # A PyTorch checkpoint is often named .pth.tar.
        webdataset.records,
    ),
    Format(
        tfrecord.HEADER.fits,
        rf"\.(tfrec|tfrecords?|record)({_NUMBERED}|-\d+)?|^[^.]*{_NUMBERED}",
        tfrecord.records,
    ),
    _MOTION_JPEG,
)
_NAMES = [(re.compile(rf"({f.ending})({compression.SUFFIX})?\Z", re.I), f) for f in _FORMATS]


def format_by_name(name: str) -> Format | None:
    """Return the kind of shard that a file's name suggests, or None."""
    return next((kind for pattern, kind in _NAMES if pattern.search(name)), None)


def is_named_so(name: str) -> bool:
    """Return whether a file has the name of an image or a shard."""
    return bool(IMAGE_SUFFIX.search(name) or format_by_name(name))


def _format_by_content(head: bytes) -> Format | None:
    return next((kind for kind in _FORMATS if kind.starts(head)), None)


def identify(path: Location, file: io.BufferedReader) -> tuple[Format | None, Stream]:
    """Return a file's kind of shard, or None, and a stream of its content.

    A compressed shard is decompressed. The content decides the kind, or the name does if the start
    is damaged. A file with an image's name is never a shard.
    """
    stream = Stream(file)
    if IMAGE_SUFFIX.search(path.name):
        return None, stream
    # A TFRecord's first length, or a tar's first name, can look like a compression's signature.
    if kind := _format_by_content(stream.peek(HEAD_BYTES)):
        return kind, stream
    unpacked = compression.decompressed(stream, path.name)
    head, named = (unpacked or stream).peek(HEAD_BYTES), format_by_name(path.name)
    if named is _MOTION_JPEG:  # Other videos get this name too, and the model says what they are.
        fits_name = sniff(head) == "JPEG" or not (sniff(head) or mistakes.recognise(head, ""))
    else:
        fits_name = not sniff(head)
    kind = _format_by_content(head) or (named if fits_name else None)
    if unpacked and not kind and file.seekable():
        file.seek(0)
        return None, Stream(file)
    return kind, unpacked or stream


def starts_so(path: Location) -> bool:
    """Return whether a file has the content of an image or a shard."""
    with path.open("rb") as file:
        kind, stream = identify(path, file)
        return bool(kind or sniff(stream.peek(HEAD_BYTES)))


def _in_file(path: Location, stream: Stream, size: int, max_bytes: int) -> Iterator[Record]:
    """Yield the one record of an image file, or the frames if it turns out to be Motion JPEG.

    The look-ahead grows in steps, so that a long or endless stream is not read whole first.
    """
    most = 2 * max_bytes + HEAD_BYTES  # This is room for two frames.
    if size > max_bytes and sniff(stream.peek(HEAD_BYTES)) != "JPEG":
        most = HEAD_BYTES
    window = min(_READ_AT_ONCE if size else CHUNK, most)  # A pipe has a size of 0.
    while True:
        data = stream.peek(window)
        if mjpeg.is_stream(data, is_whole=len(data) < window):
            del data
            yield from _in_shard(path, _MOTION_JPEG, stream, None, max_bytes)
            return
        if len(data) < window or window == most or (size > max_bytes and window > CHUNK):
            break
        window = min(4 * window, most)
    if (size := max(size, len(data))) > max_bytes:
        yield Record(path, error=too_many_bytes(size, max_bytes))
    elif failure := stream.take_failure():
        yield Record(path, error=failure)
    else:
        yield Record(path, data=data)


def _frames(record: Record, max_bytes: int) -> Iterator[Record]:
    """Yield the frames of a shard's record that holds Motion JPEG, each with the record's place."""
    stream = Stream(io.BytesIO(record.data))
    for frame in _in_shard(record.file, _MOTION_JPEG, stream, None, max_bytes):
        name = f"{record.name or 'frame'}[{frame.index}]"
        yield replace(record, name=name, data=frame.data, error=frame.error)


def _in_shard(
    path: Location, kind: Format, stream: Stream, key: str | None, max_bytes: int
) -> Iterator[Record]:
    index = -1
    for record in () if stream.at_end() else kind.records(path, stream, key, max_bytes):
        index = record.index or 0
        if (size := len(record.data)) > max_bytes:  # a reader leaves room for labels in its limit
            yield replace(record, data=b"", error=too_many_bytes(size, max_bytes))
        elif kind is not _MOTION_JPEG and mjpeg.is_stream(record.data):
            yield from _frames(record, max_bytes)
        else:
            yield record
    if failure := stream.take_failure():
        yield record_of(path, index + 1, stream.offset, None, failure)
    elif index < 0:
        yield record_of(path, 0, 0, None, ImageError("empty", "the shard has no records"))


def _whole_image(descriptor: int, size: int, max_bytes: int) -> bytes | None:
    """Return the content of a small file that holds one image, or else None, having read nothing.

    Most inputs are such files. A stream would copy each twice, and make more system calls.
    """
    if not 0 < size <= min(max_bytes, _READ_AT_ONCE):
        return None
    data = os.pread(descriptor, size + 1, 0)
    return data if len(data) == size and not mjpeg.is_stream(data) else None


def _in_opened(
    path: Location,
    file: io.BufferedReader,
    size: int,
    stamp: Stamp | None,
    key: str | None,
    max_bytes: int,
) -> Iterator[Record]:
    kind, stream = identify(path, file)
    if kind:
        records = _in_shard(path, kind, stream, key, max_bytes)
    else:
        records = _in_file(path, stream, size, max_bytes)
    return (Record(path, r.index, r.offset, r.name, r.data, r.error, stamp) for r in records)


def records_in(path: Location, key: str | None, max_bytes: int) -> Iterator[Record]:
    """Yield the records of one image file or shard. Any fault of the file becomes a record's error.

    Raises StorageError if the network or the store fails.
    """
    try:
        if isinstance(path, RemoteFile):
            with path.open() as file:
                download = cast("Download", file.raw)
                stamp = remote_stamp(download.size, download.version)
                yield from _in_opened(path, file, download.size or 0, stamp, key, max_bytes)
            return
        descriptor = os.open(path, os.O_RDONLY)
        try:
            stamp = local_stamp(os.fstat(descriptor))
            size = stamp.size if stamp else 0
            is_named = IMAGE_SUFFIX.search(path.name)
            if is_named and (data := _whole_image(descriptor, size, max_bytes)):
                yield Record(path, None, None, None, data, None, stamp)
                return
            with open(descriptor, "rb", closefd=False) as file:
                yield from _in_opened(path, file, size, stamp, key, max_bytes)
        finally:
            os.close(descriptor)
    except StorageError:
        raise
    except OSError as error:
        yield Record(path, error=unreadable(error))
