"""Reading the members of a tar file. Python's own reader ends silently at a damaged header."""

import re
import tarfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from letterbox_client.datasets.stream import CHUNK, Header, Stream
from triton_letterbox.core.errors import ImageError, too_many_bytes
from triton_letterbox.formats import SIGNATURE_BYTES

ENDING = r"\.(?:tar|t[abglx]z|tbz2|tb2|tz2|tzo|tzst)"

_BLOCK = tarfile.BLOCKSIZE
_END_MARKER_BYTES = 2 * _BLOCK
_NAMED_AS_A_TAR = re.compile(rf"{ENDING}(?![a-z])[^/]*\Z", re.I)
_NAME_BYTES, _TYPE_AT, _UNUSED_AT = 100, 156, 500
_MOST_PADDING = 130 * _BLOCK  # the end marker and a blocking factor of 128, where 20 is usual
_LONG = 1 << 14  # From this many bytes on, NumPy is quicker than a search.
_DAMAGED = "a member's header is damaged"
_ORPHANED = "the member of an extended header is missing, so bytes were lost"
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
    head: bytes = b""


def _parse(block: bytes) -> tarfile.TarInfo | None:
    try:
        info = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return None
    return info if info.size >= 0 else None


HEADER = Header(_BLOCK, lambda block: _parse(block) is not None, re.compile(b"ustar"), hint_at=257)
_MAGIC_OF_A_BLOCK = np.dtype(
    {"names": ["magic"], "formats": ["S5"], "offsets": [HEADER.hint_at], "itemsize": _BLOCK}
)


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
    long_name, has_pax_header = b"", False
    while (info := _parse(block := stream.peek(_BLOCK))) and info.type in _EXTENDED_HEADERS:
        is_long_name, is_pax = info.type == tarfile.GNUTYPE_LONGNAME, info.type == tarfile.XHDTYPE
        if (is_long_name and long_name) or (is_pax and has_pax_header):
            return ImageError("corrupt", _ORPHANED)
        stream.skip(_BLOCK)
        data = stream.peek(min(info.size, CHUNK))
        if info.size <= CHUNK and stream.peek(-info.size % _BLOCK, info.size).strip(b"\0"):
            return stream.damage(HEADER, _DAMAGED)
        stream.skip(_padded(info.size))
        if is_long_name:
            fields[b"path"] = long_name = data.rstrip(b"\0")
        elif is_pax:
            fields, has_pax_header = fields | _pax_fields(data), True
    if info is None:
        return stream.bad_header(HEADER, _DAMAGED)
    # The header repeats the start of a long name. Writers differ on letters beyond ASCII, and some
    # put a marker with an @ there.
    short_name = block[:_NAME_BYTES].partition(b"\0")[0]
    if long_name and long_name.isascii() and short_name not in long_name and b"@" not in short_name:
        return ImageError("corrupt", _ORPHANED)
    stream.skip(_BLOCK)
    if b"path" in fields:
        info.name = fields[b"path"].decode(errors="surrogateescape")
    if re.fullmatch(rb"\d{1,19}", fields.get(b"size", b"")):
        info.size = int(fields[b"size"])
    return info


def _is_torn(block: bytes) -> bool:
    """Return whether a block is the end of a header whose start was lost."""
    has_magic = block.startswith((b"ustar  \0", b"ustar\x0000"), HEADER.hint_at)
    return has_magic and not any(block[_UNUSED_AT:]) and not HEADER.fits(block)


def _has_swallowed_members(seen: bytes, size: int, name: str, is_whole: bool) -> bool:
    """Return whether later members have moved up into this one, because bytes were lost.

    `seen` is the member's last `size` bytes, its padding and the next block. `is_whole` says that
    those are all its bytes. A member can also hold headers because it is or contains a tar.
    """
    end = _padded(size)
    # Nearly every member leaves here, having no magic but that of the next header.
    if size < _LONG and seen.find(b"ustar") == end + HEADER.hint_at:
        return False
    blocks = np.frombuffer(seen, _MAGIC_OF_A_BLOCK, len(seen) // _BLOCK)
    if (with_magic := (np.flatnonzero(blocks["magic"] == b"ustar") * _BLOCK).tolist()) == [end]:
        return False
    is_a_tar = _NAMED_AS_A_TAR.search(name)
    if not is_a_tar and any(_is_torn(seen[at : at + _BLOCK]) for at in with_magic if at < end):
        return True
    if (first := HEADER.find(seen[: end + _BLOCK - 1])) is None:
        return False
    is_last = len(seen) > end and not any(seen[end:])
    if not is_last and not HEADER.fits(seen[end:]):
        return True
    if is_a_tar:
        return first >= size
    at: int | None = first
    inner_end = 0
    while at is not None and at < end and (inner := _parse(seen[at : at + _BLOCK])):
        inner_end = at + _BLOCK + _padded(inner.size)
        at = HEADER.find(seen, inner_end)
    if not is_last:  # Members that have moved up lead to the next header, and not to an end marker.
        return inner_end == end
    starts_midway = is_whole and first > 0 and first % _BLOCK == 0
    return inner_end <= end and (inner_end + _END_MARKER_BYTES > size or starts_midway)


def _content(
    stream: Stream, info: tarfile.TarInfo, is_wanted: bool, max_bytes: int, is_ustar: bool
) -> bytes | ImageError | None:
    """Consume a member's data, and return it, its error, or None if it is whole and not wanted."""
    is_kept, inside = (
        is_wanted and info.size <= max_bytes,
        f"inside a member of {info.size:,} bytes",
    )
    # Lost bytes show at a member's end, so the rest of one that is not kept needs no look.
    unseen = 0 if is_kept else _padded(max(info.size - CHUNK, 0))
    if not stream.skip(unseen):
        return stream.cut(inside)
    size = info.size - unseen
    seen = stream.peek(_padded(size) + _BLOCK)
    if _has_swallowed_members(seen, size, info.name, not unseen):
        return stream.damage(HEADER, f"the member has fewer than its {info.size:,} bytes")
    if not stream.skip(size):
        return stream.cut(inside)
    if is_ustar and seen[size : _padded(size)].strip(b"\0"):  # Older tars left any bytes there.
        what = f"data follows the member's {info.size:,} bytes, so bytes were lost or added"
        if any(seen[_padded(size) :]):
            return stream.damage(HEADER, what)
        stream.skip(_padded(size) - size)
        return ImageError("corrupt", what)
    stream.skip(_padded(size) - size)
    if is_kept:
        return seen[:size]
    return too_many_bytes(info.size, max_bytes) if is_wanted else None


def _next_member(stream: Stream, wants: Wants, max_bytes: int) -> Member | None:
    """Consume and return the next member, or None if it is a folder, a link or the like."""
    offset, kind = stream.offset, stream.peek(1, _TYPE_AT)
    is_ustar = stream.peek(5, HEADER.hint_at) == b"ustar"
    info = _next_header(stream)
    damage = ImageError("corrupt", _DAMAGED) if isinstance(info, ImageError) else None
    if isinstance(info, ImageError):
        # If only an extended header was damaged, the member can still be named.
        is_named = kind in _EXTENDED_HEADERS and stream.offset == offset + 2 * _BLOCK
        is_named &= info.message != _ORPHANED
        if not is_named or isinstance(its_own := _next_header(stream), ImageError):
            return Member(offset, None, info)
        info = its_own
    if not info.isreg():
        stream.skip(0 if info.type in tarfile.SUPPORTED_TYPES else _padded(info.size))
        return Member(offset, None, damage) if damage else None
    head = stream.peek(min(info.size, SIGNATURE_BYTES))
    content = _content(stream, info, wants(info.name, head), max_bytes, is_ustar)
    return Member(offset, info.name, damage or content, head)


def _ends_in_zero(member: Member | None) -> bool:
    return bool(member and isinstance(member.content, bytes) and member.content.endswith(b"\0"))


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
            elif (zeros % _BLOCK or zeros < _END_MARKER_BYTES) and _ends_in_zero(member):
                what = "the end marker has moved up into the last member, so bytes were lost"
                yield Member(offset, None, ImageError("corrupt", what))
            return
        else:
            what = "zeros stand here, which other readers take for the shard's end"
            member = Member(offset, None, stream.damage(HEADER, what))
        if member:
            yield member
    if not (member and isinstance(member.content, ImageError)):
        yield Member(stream.offset, None, stream.cut("without tar's end marker"))
