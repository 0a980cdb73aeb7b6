"""Finding the first picture of an image sequence, and its alpha, in a `moov` box."""

import struct

from triton_letterbox.formats.boxes import Fields, children
from triton_letterbox.formats.heif.picture import Coded, Picture, find
from triton_letterbox.formats.limits import Steps

_VISUAL = (b"pict", b"vide", b"auxv")
_SAMPLE_ENTRY_BYTES = 78


def pictures(moov: memoryview, steps: Steps) -> list[Picture]:
    """Return the first colour track's first picture, followed by its alpha if it has any.

    Raises KeyError for a missing box, and struct.error for a short one.
    """
    colours: dict[bytes, Picture] = {}
    alphas: dict[bytes, Picture] = {}
    for kind, payload in children(moov, steps):
        if kind != b"trak":
            continue
        track = dict(children(payload, steps))
        media = dict(children(track[b"mdia"], steps))
        if media[b"hdlr"][8:12] not in _VISUAL:
            continue
        fields = Fields(track[b"tkhd"])
        time_size = 8 if fields.version_and_flags()[0] else 4
        fields.take(2 * time_size)
        track_id = bytes(fields.take(4))
        fields.take(56 + time_size)
        width, height = fields.number(4) >> 16, fields.number(4) >> 16
        table = dict(children(dict(children(media[b"minf"], steps))[b"stbl"], steps))
        first = _first_sample(table, steps)
        picture = Picture(width, height, first.properties, [first])
        references = dict(children(track[b"tref"], steps)) if b"tref" in track else {}
        if b"auxl" in references:
            alphas.setdefault(bytes(references[b"auxl"][:4]), picture)
        elif b"thmb" not in references:
            colours.setdefault(track_id, picture)
    for track_id, picture in colours.items():
        return [picture, alphas[track_id]] if track_id in alphas else [picture]
    raise KeyError(b"trak")


def _first_sample(table: dict[bytes, memoryview], steps: Steps) -> Coded:
    entries = list(children(table[b"stsd"][8:], steps))
    codec = entries[0][0] if entries else b"stsd"
    properties = list(children(find(entries, codec)[_SAMPLE_ENTRY_BYTES:], steps))
    if b"co64" in table:
        (start,) = struct.unpack_from(">8xQ", table[b"co64"])
    else:
        (start,) = struct.unpack_from(">8xI", table[b"stco"])
    (size,) = struct.unpack_from(">4xI", table[b"stsz"])  # of every sample, or 0
    size = size or struct.unpack_from(">12xI", table[b"stsz"])[0]
    return Coded(codec, properties, [(start, start + size)])
