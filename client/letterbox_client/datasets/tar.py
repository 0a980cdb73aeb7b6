"""Reading the members of a tar file. Python's own reader ends silently at a damaged header."""

import re
import tarfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

from letterbox_client.datasets.stream import CHUNK, Header, Stream
from triton_letterbox.core.errors import ImageError, too_many_bytes
from triton_letterbox.formats import SIGNATURE_BYTES

_BLOCK = tarfile.BLOCKSIZE
_TYPE_AT = 156
_MOST_PADDING = 130 * _BLOCK  # the end marker and a blocking factor of 128, where 20 is usual
_DAMAGED = "a member's header is damaged"
_PAX_FIELD = re.compile(rb"(\d{1,9}) ([^=]+)=")
_EXTENDED_HEADERS = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
)

Wants = Callable[[str, bytes], bool]  # whether to read a member, from its name and first bytes


class Member(NamedTuple):
    """A file in a tar, or damage between files, which has no name and an error as content."""

    offset: int
    name: str | None
    content: bytes | ImageError | None  # None if it is not wanted


def _parse(block: bytes) -> tarfile.TarInfo | None:
    try:
        info = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return None
    return info if info.size >= 0 else None


HEADER = Header(_BLOCK, lambda block: _parse(block) is not None, re.compile(b"ustar"), hint_at=257)


def _padded(size: int) -> int:
    return size + -size % _BLOCK


def _pax_fields(data: bytes) -> dict[bytes, bytes]:
    fields, start = {}, 0
    while (field := _PAX_FIELD.match(data, start)) and (end := start + int(field[1])) > field.end():
        fields[field[2]], start = data[field.end() : end - 1], end
    return fields


def _next_header(stream: Stream) -> tarfile.TarInfo | ImageError:
    """Consume and return a member's header, with the name and size from extended headers."""
    fields: dict[bytes, bytes] = {}
    while (info := _parse(stream.peek(_BLOCK))) and info.type in _EXTENDED_HEADERS:
        data = stream.peek(min(info.size, CHUNK), _BLOCK)
        stream.skip(_BLOCK + _padded(info.size))
        if info.type == tarfile.GNUTYPE_LONGNAME:
            fields[b"path"] = data.rstrip(b"\0")
        elif info.type == tarfile.XHDTYPE:
            fields |= _pax_fields(data)
    if info is None:
        return stream.bad_header(HEADER, _DAMAGED)
    stream.skip(_BLOCK)
    if b"path" in fields:
        info.name = fields[b"path"].decode(errors="surrogateescape")
    if re.fullmatch(rb"\d{1,19}", fields.get(b"size", b"")):
        info.size = int(fields[b"size"])
    return info


def _content(
    stream: Stream, size: int, is_wanted: bool, max_bytes: int
) -> bytes | ImageError | None:
    content: bytes | ImageError | None = too_many_bytes(size, max_bytes) if is_wanted else None
    if is_wanted and size <= max_bytes:
        content, following = stream.peek(size), stream.peek(_BLOCK, _padded(size))
        if not following.startswith(b"ustar", HEADER.hint_at):  # so bytes may have been lost
            inside = HEADER.find(stream.peek(_padded(size) + _BLOCK - 1))
            if inside is not None:
                return stream.damage(HEADER, f"the member has fewer than its {size:,} bytes")
    if not stream.skip(size):
        return stream.cut(f"inside a member of {size:,} bytes")
    stream.skip(_padded(size) - size)
    return content


def _next_member(stream: Stream, wants: Wants, max_bytes: int) -> Member | None:
    """Consume and return the next member, or None if it is a folder, a link or the like."""
    offset, kind = stream.offset, stream.peek(1, _TYPE_AT)
    info = _next_header(stream)
    damage = ImageError("corrupt", _DAMAGED) if isinstance(info, ImageError) else None
    if isinstance(info, ImageError):
        # If only an extended header was damaged, the member can still be named.
        is_named = kind in _EXTENDED_HEADERS and stream.offset == offset + 2 * _BLOCK
        if not is_named or isinstance(its_own := _next_header(stream), ImageError):
            return Member(offset, None, info)
        info = its_own
    if not info.isreg():
        stream.skip(0 if info.type in tarfile.SUPPORTED_TYPES else _padded(info.size))
        return Member(offset, None, damage) if damage else None
    is_wanted = wants(info.name, stream.peek(min(info.size, SIGNATURE_BYTES)))
    content = _content(stream, info.size, is_wanted, max_bytes)
    return Member(offset, info.name, damage or content)


def members(stream: Stream, wants: Wants, max_bytes: int) -> Iterator[Member]:
    """Yield the regular files of a tar, and a member without a name for each damaged stretch."""
    member = None
    while not stream.at_end():
        offset = stream.offset
        while (block := stream.peek(_BLOCK)) and not block.strip(b"\0"):
            stream.skip(len(block))
        if stream.offset == offset:
            member = _next_member(stream, wants, max_bytes)
        elif stream.at_end():
            if (zeros := stream.offset - offset) > _MOST_PADDING:
                what = f"the shard's last {zeros:,} bytes are zeros, as in a download that stopped"
                yield Member(offset, None, ImageError("truncated", what))
            return
        else:
            what = "zeros stand here, which other readers take for the shard's end"
            member = Member(offset, None, stream.damage(HEADER, what))
        if member:
            yield member
    if not (member and isinstance(member.content, ImageError)):
        yield Member(stream.offset, None, stream.cut("without tar's end marker"))
