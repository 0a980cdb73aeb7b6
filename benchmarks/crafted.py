"""Files that are costly to read: with many tiny parts, or with a header that claims too much."""

import io
import struct
import zlib
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from PIL import Image

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "JPEG2000", "GIF", "PPM", "AVIF")


def picture(format: str, width: int = 64, height: int = 64, **options: Any) -> bytes:
    colours = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    image = Image.fromarray(cv2.resize(colours, (width, height), interpolation=cv2.INTER_CUBIC))
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def huge(format: str) -> bytes:
    """A small file whose header gives 16,000 x 16,000 pixels."""
    file = picture(format)
    if format == "PPM":
        return file.replace(b"64 64", b"16000 16000", 1)
    landmark, offset, fields = {
        "JPEG": (b"\xff\xc0", 5, struct.pack(">HH", 16000, 16000)),
        "PNG": (b"IHDR", 4, struct.pack(">II", 16000, 16000)),
        "WEBP": (b"VP8 ", 14, struct.pack("<HH", 16000, 16000)),
        "BMP": (b"BM", 18, struct.pack("<II", 16000, 16000)),
        "TIFF": (b"\0\1\4\0", 8, struct.pack("<IHHII", 16000, 257, 4, 1, 16000)),
        "JPEG2000": (b"\xff\x4f\xff\x51", 8, struct.pack(">II", 16000, 16000)),
        "GIF": (b"GIF", 6, struct.pack("<HH", 16000, 16000)),
        "AVIF": (b"ispe", 8, struct.pack(">II", 16000, 16000)),
    }[format]
    at = file.index(landmark) + offset
    return file[:at] + fields + file[at + len(fields) :]


def _before(
    format: str, landmark: bytes, part: bytes, back: int = 0, **options: Any
) -> Callable[[int], bytes]:
    def make(count: int) -> bytes:
        file = picture(format, **options)
        at = file.index(landmark) - back
        return file[:at] + part * count + file[at:]

    return make


def _scans(count: int) -> bytes:
    """The first scan again and again. libjpeg accepts that of one which gives all the bits."""
    file = picture("JPEG", 256, 256, progressive=True)
    start = file.index(b"\xff\xda")
    scan = bytearray(file[start : file.index(b"\xff\xc4", start)])
    scan[1 + scan[3]] = 0
    return file[:start] + bytes(scan) * count + b"\xff\xd9"


def many_scans(side: int, count: int, process: int = 0xC2) -> bytes:
    """A flat grey square of `count` scans, of which all but the first have almost no data.

    `process` is the second byte of its frame marker. The default is progressive Huffman coding.
    """

    def segment(marker: int, payload: bytes) -> bytes:
        return struct.pack(">BBH", 0xFF, marker, 2 + len(payload)) + payload

    blocks = (-(-side // 8)) ** 2
    one_code = b"\1" + bytes(15)
    head = [
        segment(0xDB, b"\0" + b"\1" * 64),
        segment(process, struct.pack(">BHH4B", 8, side, side, 1, 1, 0x11, 0)),
        segment(0xC4, b"\0" + one_code + b"\0" + b"\x10" + one_code + b"\xe0"),
        segment(0xDA, b"\1\1\0\0\0\0") + bytes(-(-blocks // 8)),
    ]
    empty_runs = bytes(-(-15 * -(-blocks // 16384) // 8))  # 15 zero bits skip 16,384 blocks
    first, refined = (segment(0xDA, b"\1\1\0\1\x3f" + bits) for bits in (b"\1", b"\x10"))
    scans = [(first, refined)[number % 2] + empty_runs for number in range(count - 1)]
    return b"".join((b"\xff\xd8", *head, *scans, b"\xff\xd9"))


def _webp_chunks(count: int) -> bytes:
    body = picture("WEBP", xmp=b"x")[8:] + b"JUNK\2\0\0\0xx" * count
    return b"RIFF" + struct.pack("<I", len(body)) + body


def _tiff_tags(count: int) -> bytes:
    """A BigTIFF, whose directory can be of any length."""
    file = picture("TIFF", big_tiff=True)
    (entries,) = struct.unpack_from("<Q", file, 16)
    extra = b"".join(struct.pack("<HHQQ", 52_000 + n % 10_000, 3, 1, 1) for n in range(count))
    directory = struct.pack("<Q", entries + count) + file[24 : 24 + 20 * entries] + extra
    return file[:8] + struct.pack("<Q", len(file)) + file[16:] + directory + bytes(8)


def _gif_blocks(count: int) -> bytes:
    return _before("GIF", b",\0\0\0\0@\0", b"!\xfe" + b"\1x" * count + b"\0")(1)


_EMPTY_BOX = b"\0\0\0\x08free"
_EMPTY_IDAT = struct.pack(">I4sI", 0, b"IDAT", zlib.crc32(b"IDAT"))

# Name: how to make a valid file with that many extra parts, and a number that is within the limits.
MANY_PARTS: dict[str, tuple[Callable[[int], bytes], int]] = {
    "JPEG comments": (_before("JPEG", b"\xff\xdb", b"\xff\xfe\0\2"), 9000),
    "JPEG APP1 segments": (_before("JPEG", b"\xff\xdb", b"\xff\xe1\0\2"), 9000),
    "JPEG scans": (_scans, 500),
    "PNG chunks": (_before("PNG", b"IDAT", _EMPTY_IDAT, back=4), 90_000),
    "WebP chunks": (_webp_chunks, 90_000),
    "TIFF tags": (_tiff_tags, 4000),
    "JPEG 2000 boxes": (_before("JPEG2000", b"jp2c", _EMPTY_BOX, back=4), 9000),
    "JPEG 2000 comments": (
        _before("JPEG2000", b"\xff\x90", b"\xff\x64\0\5\0\1x", no_jp2=True),
        90_000,
    ),
    "GIF sub-blocks": (_gif_blocks, 90_000),
    "PNM comments": (_before("PPM", b"64 64", b"#\n"), 9000),
    "AVIF boxes": (lambda count: picture("AVIF") + _EMPTY_BOX * count, 45_000),
}
