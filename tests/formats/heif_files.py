"""HEIF containers built box by box. Their HEVC frames have a size but no pixels."""

import struct


def box(kind, *parts):
    payload = b"".join(parts)
    return struct.pack(">I4s", 8 + len(payload), kind) + payload


def full_box(kind, *parts, version=0):
    return box(kind, bytes([version, 0, 0, 0]), *parts)


def ispe(width, height):
    return full_box(b"ispe", struct.pack(">II", width, height))


def irot(turns):
    return box(b"irot", bytes([turns]))


def imir(axis):
    return box(b"imir", bytes([axis]))


def clap(width, height, right=0.0, lower=0.0):
    halves = int(2 * right), 2, int(2 * lower), 2
    return box(b"clap", struct.pack(">IIIIiIiI", width, 1, height, 1, *halves))


def hevc(width, height, *properties, coded=None):
    """An item: its type, its properties and its data."""
    numbers = 0, 1, *(coded or (width, height))  # an id, 4:2:0 and the size
    bits = "".join(f"{n + 1:b}".zfill(2 * (n + 1).bit_length() - 1) for n in numbers)
    sps = b"\x42\x01\x01" + b"\x11" * 12 + int(bits.ljust(160, "1"), 2).to_bytes(20, "big")
    sps = sps.replace(b"\0\0", b"\0\0\3")
    record = bytes(16) + b"\xfd\xf8\xf8\0\0\x0f" + struct.pack(">BBHH", 1, 33, 1, len(sps)) + sps
    data = struct.pack(">I", 42) + b"\x28\x01" + b"\xaa" * 40
    return b"hvc1", [box(b"hvcC", record), ispe(width, height), *properties], data


def av1(avif, *properties):
    """The only frame of an AVIF file as an item, with these properties."""
    at = avif.index(b"av1C") - 4
    return b"av01", [avif[at : at + 12], *properties], avif[avif.index(b"mdat") + 4 :]


def only_item(file):
    """The only frame of an AVIF or HEIC file as an item, with the properties of its picture."""
    kept = []
    for kind in b"av1C", b"hvcC", b"ispe", b"colr", b"pixi", b"clap":
        if (at := file.find(kind) - 4) >= 0:
            kept.append(file[at : at + int.from_bytes(file[at : at + 4], "big")])
    codec = b"av01" if b"av1C" in file else b"hvc1"
    return codec, kept, file[file.index(b"mdat") + 4 :]


def grid(width, height, columns, rows, *properties):
    data = struct.pack(">2xBBHH", rows - 1, columns - 1, width, height)
    return b"grid", [ispe(width, height), *properties], data


def heif(*items, primary=1, references=(), brands=b"heic\0\0\0\0mif1", meta_last=False, idat=None):
    """Items are numbered from 1. A reference is a type, an item and its targets.

    With `idat`, their data is in an idat box at that index of the meta box, and there is no mdat.
    """
    method = b"" if idat is None else b"\0\1"  # only version 1 of iloc has this field
    known = list(dict.fromkeys(box for _, properties, _ in items for box in properties))
    types, links = [], []
    for number, (kind, properties, _) in enumerate(items, start=1):
        types.append(full_box(b"infe", struct.pack(">H2x4sx", number, kind), version=2))
        links.append(struct.pack(">HB", number, len(properties)))
        links.append(bytes(known.index(p) + 1 | (p[4:8] != b"ispe") << 7 for p in properties))
    pointers = [
        box(kind, struct.pack(f">HH{len(targets)}H", item, len(targets), *targets))
        for kind, item, targets in references
    ]

    def meta(at):
        places = []
        for number, (_, _, data) in enumerate(items, start=1):
            places.append(struct.pack(f">H{len(method)}s2xHII", number, method, 1, at, len(data)))
            at += len(data)
        ipma = full_box(b"ipma", struct.pack(">I", len(items)), *links)
        iloc = struct.pack(">BxH", 0x44, len(items)), *places
        inner = [
            full_box(b"hdlr", bytes(4), b"pict", bytes(13)),
            full_box(b"pitm", struct.pack(">H", primary)),
            full_box(b"iloc", *iloc, version=int(idat is not None)),
            full_box(b"iinf", struct.pack(">H", len(items)), *types),
            full_box(b"iref", *pointers),
            box(b"iprp", box(b"ipco", *known), ipma),
        ]
        if idat is not None:
            inner.insert(idat, box(b"idat", *(data for _, _, data in items)))
        return full_box(b"meta", *inner)

    ftyp, mdat = box(b"ftyp", brands), box(b"mdat", *(data for _, _, data in items))
    if idat is not None:
        return ftyp + meta(0)
    if meta_last:
        return ftyp + mdat + meta(len(ftyp) + 8)
    return ftyp + meta(len(ftyp) + len(meta(0)) + 8) + mdat


def tiled(width, height, columns, rows, tile):
    tiles = range(2, 2 + columns * rows)
    items = grid(width, height, columns, rows), *[tile] * len(tiles)
    return heif(*items, references=[(b"dimg", 1, tiles)])
