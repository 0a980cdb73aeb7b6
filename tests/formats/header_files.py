"""A small file of every kind that the header readers tell apart, each of 70 x 45 pixels."""

import struct

import numpy as np
import pytest
from PIL import Image

from tests.formats.heif_files import clap, heif, hevc, irot, tiled
from tests.support import LOSSLESS, encode, lossless, peek, scene
from triton_letterbox import ImageError
from triton_letterbox.formats.jpeg_scans import scans_of

PIXELS = scene(70, 45)
_WITH_ALPHA = np.dstack((PIXELS, PIXELS[..., 0]))
_TWO_FRAMES = {"save_all": True, "append_images": [Image.fromarray(255 - _WITH_ALPHA)]}

FILES = {kind: lossless(kind, PIXELS) for kind in LOSSLESS} | {
    "jpeg": encode(PIXELS),
    "jpeg-progressive": encode(PIXELS, progressive=True),
    "webp-lossy": encode(PIXELS, "WEBP"),
    "webp-extended": encode(PIXELS, "WEBP", orientation=1),
    "gif": encode(Image.fromarray(PIXELS).quantize(8), "GIF"),
    "gif-animated": encode(PIXELS // 128 * 255, "GIF", comment="c" * 300, **_TWO_FRAMES),
    "ppm": encode(PIXELS, "PPM"),
    "pgm-text": b"P2\n# grey\n70 45\n255\n" + b"".join(b"%d\n" % n for n in PIXELS[..., 0].flat),
    "avif": encode(PIXELS, "AVIF"),
    "avif-alpha": encode(_WITH_ALPHA, "AVIF", quality=30),
    "heic": heif(hevc(70, 45, coded=(72, 48))),
    "heic-cropped": heif(hevc(72, 48, clap(70, 45, -1, -1.5))),
    "heic-grid": tiled(70, 45, 3, 2, hevc(32, 32)),
    "heic-meta-last": heif(hevc(70, 45, irot(0)), meta_last=True),
    "heic-idat": heif(hevc(70, 45), idat=6),
    "heic-idat-first": heif(hevc(70, 45, irot(0)), idat=1),
    "sequence": encode(_WITH_ALPHA, "AVIF", quality=30, **_TWO_FRAMES),
}


def inspected(file, **limits):
    """The header, after all that is checked before a codec runs: for a JPEG, its scans too."""
    header = peek(file, **limits)
    if header.format == "JPEG":
        scans_of(memoryview(file)[: header.length])
    return header


def error_of(file, **limits):
    with pytest.raises(ImageError) as raised:
        inspected(file, **limits)
    return raised.value


def code_of(file, **limits):
    return error_of(file, **limits).code


def tiff(width, height, tags, pieces=1, piece_bytes=9):
    """A grey LZW TIFF with these tags, whose strips or tiles share the same meaningless bytes."""
    places = (324, 325) if 322 in tags else (273, 279)
    values = {256: width, 257: height, 258: 8, 259: 5, 262: 1} | tags
    entries = {tag: (1, value) for tag, value in values.items()}
    body = b"x" * piece_bytes
    for tag, value in zip(places, (8, piece_bytes), strict=True):
        entries[tag] = pieces, value if pieces == 1 else 8 + len(body)
        body += struct.pack("<I", value) * pieces
    directory = b"".join(struct.pack("<HHII", tag, 4, *entries[tag]) for tag in sorted(entries))
    start = struct.pack("<4sI", b"II*\0", 8 + len(body))
    return start + body + struct.pack("<H", len(entries)) + directory + bytes(4)
