"""Telling which kind of shard a file is, and reading any file's records."""

import gzip
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from letterbox_client.datasets import recordio, tar, tfrecord, webdataset
from letterbox_client.datasets.record import IMAGE_SUFFIX, Record, record_of
from letterbox_client.datasets.stream import Header, Inflated, Stream, unreadable
from triton_letterbox.core.errors import ImageError, too_many_bytes
from triton_letterbox.formats import sniff

HEAD_BYTES = 512
_GZIP, _ZLIB = b"\x1f\x8b", (b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")
_NUMBERED = r"-\d{4,}-of-\d{4,}"


class Format(NamedTuple):
    """A kind of shard: how its records start, a regex for its file names, and its reader."""

    header: Header
    ending: str
    records: Callable[[Path, Stream, str | None, int], Iterator[Record]]


_FORMATS = (
    Format(recordio.HEADER, r"\.rec", recordio.records),
    Format(tar.HEADER, r"(?<!\.pth)(?<!\.pt)\.tar|\.tgz", webdataset.records),  # not a checkpoint
    Format(
        tfrecord.HEADER,
        rf"\.(tfrec|tfrecords?|record)({_NUMBERED}|-\d+)?|^[^.]*{_NUMBERED}",
        tfrecord.records,
    ),
)


def format_by_name(path: Path) -> Format | None:
    """Return the kind of shard that a file's name suggests, or None."""
    named = (f for f in _FORMATS if re.search(rf"({f.ending})(\.gz)?\Z", path.name, re.I))
    return next(named, None)


def identify(path: Path, file: io.BufferedReader) -> tuple[Format | None, Stream]:
    """Return a file's kind of shard, or None, and a stream of its content.

    A compressed shard is decompressed. The content decides the kind, or the name does if the start
    is damaged. A file with an image's name is never a shard.
    """
    if IMAGE_SUFFIX.search(path.name):
        return None, Stream(file)
    head = file.peek(HEAD_BYTES)
    # A TFRecord's first length, or a tar's first name, can look like one of these signatures.
    is_packed = head.startswith((_GZIP, *_ZLIB)) and not any(f.header.fits(head) for f in _FORMATS)
    if is_packed:
        stream = Stream(gzip.GzipFile(fileobj=file) if head.startswith(_GZIP) else Inflated(file))
    else:
        stream = Stream(file)
    head = stream.peek(HEAD_BYTES)
    kind = next((each for each in _FORMATS if each.header.fits(head)), None)
    if not kind and not sniff(head):
        kind = format_by_name(path)
    if is_packed and not kind and file.seekable():
        file.seek(0)
        stream = Stream(file)
    return kind, stream


def _whole(path: Path, stream: Stream, size: int, max_bytes: int) -> Record:
    data = stream.peek(max_bytes + 1) if size <= max_bytes else b""  # a pipe has no size
    if (size := max(size, len(data))) > max_bytes:
        return Record(path, error=too_many_bytes(size, max_bytes))
    failure = stream.take_failure()
    return Record(path, error=failure) if failure else Record(path, data=data)


def _in_shard(
    path: Path, kind: Format, stream: Stream, key: str | None, max_bytes: int
) -> Iterator[Record]:
    index = -1
    for record in () if stream.at_end() else kind.records(path, stream, key, max_bytes):
        index = record.index or 0
        if (size := len(record.data)) > max_bytes:  # a reader leaves room for labels in its limit
            record = replace(record, data=b"", error=too_many_bytes(size, max_bytes))
        yield record
    if failure := stream.take_failure():
        yield record_of(path, index + 1, stream.offset, None, failure)
    elif index < 0:
        yield record_of(path, 0, 0, None, ImageError("empty", "the shard has no records"))


def records_in(path: Path, key: str | None, max_bytes: int) -> Iterator[Record]:
    """Yield the records of one image file or shard. Any fault becomes a record's error."""
    try:
        with path.open("rb") as file:
            kind, stream = identify(path, file)
            if kind:
                yield from _in_shard(path, kind, stream, key, max_bytes)
            else:
                yield _whole(path, stream, os.fstat(file.fileno()).st_size, max_bytes)
    except OSError as error:
        yield Record(path, error=unreadable(error))
