"""Writers for the kinds of file that Pillow cannot save."""

import io
import re
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from tests.support import encode, noise, peek, scene
from triton_letterbox import ImageError
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu import codecs

_ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
_ADAM7.append((1, 0, 2, 1))  # first row and column, and their steps

RGB = scene(61, 43)
GREY = RGB[..., 1].copy()
ALPHA = noise(61, 43, 1)[..., 0].copy()
ALPHA[:4], ALPHA[-4:] = 0, 255
RGBA = np.dstack([RGB, ALPHA])
GREY_ALPHA = np.dstack([GREY, ALPHA])


def as_rgb(grey):
    return np.dstack([grey] * 3)


def deepened(samples, bits):
    """Deep samples whose top 8 bits are `samples`, with noise below them."""
    low = np.random.default_rng(0).integers(0, 1 << bits - 8, samples.shape)
    return (samples.astype(np.uint32) << bits - 8 | low).astype("u2" if bits <= 16 else "u4")


def png_chunk(kind, payload):
    return struct.pack(
        f">I{4 + len(payload)}sI", len(payload), kind + payload, zlib.crc32(kind + payload)
    )


def png_of(width, height, bits, kind, stream, interlaced=False, **chunks):
    header = struct.pack(">IIBBxxB", width, height, bits, kind, interlaced)
    parts = {"IHDR": header, **chunks, "IDAT": stream, "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(k.encode(), v) for k, v in parts.items())


def png(samples, bits, kind, interlaced=False, **chunks):
    stream = b""
    for top, left, down, across in _ADAM7 if interlaced else [(0, 0, 1, 1)]:
        for row in samples[top::down, left::across]:
            sample_bits = row.reshape(-1, 1).astype(int) >> np.arange(bits)[::-1] & 1
            stream += b"\0" + np.packbits(sample_bits).tobytes()
    height, width = samples.shape[:2]
    return png_of(width, height, bits, kind, zlib.compress(stream), interlaced, **chunks)


def cgbi(samples, interlaced=False):
    """Apple's PNG, of RGB or RGBA samples."""
    height, width, channels = samples.shape
    kind = 2 if channels == 3 else 6
    standard = png(samples[..., [2, 1, 0, 3][:channels]], 8, kind, interlaced)
    stream = standard[standard.index(b"IDAT") + 6 : -20]  # without zlib's header and checksum
    rest = png_of(width, height, 8, kind, stream, interlaced)
    return rest[:8] + png_chunk(b"CgBI", b"\x50\0\x20\2") + rest[8:]


def tiff(samples, photometric="rgb", planar=False, counts=None, **options):
    """`counts` is a function that changes the byte counts of the strips or tiles."""
    if samples.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
    file = io.BytesIO()
    stored = np.moveaxis(samples, 2, 0) if planar else samples
    tifffile.imwrite(file, stored, photometric=photometric, **options)
    if counts is None:
        return file.getvalue()
    return with_tag(
        file.getvalue(), "TileByteCounts" if "tile" in options else "StripByteCounts", counts
    )


def with_tag(file, name, change):
    """A TIFF in which `change` has been applied to the array of a tag's values."""
    stream = io.BytesIO(file)
    with tifffile.TiffFile(stream) as opened:
        tag = opened.pages.first.tags[name]
        item = np.dtype(opened.byteorder + tag.dataformat[-1].replace("I", "u4"))
        values = change(np.atleast_1d(tag.value)).clip(0, min(np.iinfo(item).max, 1 << 62))
        stream.seek(tag.valueoffset)
        stream.write(values.astype(item).tobytes())
    return stream.getvalue()


def pnm(samples, maxval, text=False):
    kind = (2 if samples.ndim == 2 else 3) + 3 * (not text)
    header = f"P{kind}\n# remark\n{samples.shape[1]} {samples.shape[0]}\n{maxval}\n".encode()
    if text:
        return header + " ".join(map(str, samples.ravel().tolist())).encode() + b"\n"
    return header + samples.astype("u1" if maxval < 256 else ">u2").tobytes()


def jpeg_of_depth(samples, bits, lossless=False):
    spaces = {"colorspace": "RGB", "outcolorspace": "RGB"} if lossless and samples.ndim == 3 else {}
    return bytes(
        imagecodecs.jpeg8_encode(samples, 98, bitspersample=bits, lossless=lossless, **spaces)
    )


def in_three_scans(samples):
    """A sequential JPEG with a scan for each channel of `samples`, which it takes for YCbCr."""
    greys = [encode(samples[..., channel].copy()) for channel in range(3)]
    at = greys[0].index(b"\xff\xc0")
    frame = b"\xff\xc0\0\x11" + greys[0][at + 4 : at + 9] + b"\3\1\x11\0\2\x11\0\3\x11\0"
    file = greys[0][:at] + frame + greys[0][at + 13 : greys[0].index(b"\xff\xda")]
    for number, grey in enumerate(greys, start=1):
        scan = grey[grey.index(b"\xff\xda") : -2]
        file += scan[:5] + bytes([number]) + scan[6:]
    return file + b"\xff\xd9"


def with_dnl(file):
    """The JPEG with a height of 0, and its real one in a DNL segment after the first scan."""
    at = re.search(rb"\xff[\xc0-\xc3]", file).start() + 5
    end = re.compile(rb"\xff[\xc4\xd9\xda]").search(file, file.index(b"\xff\xda") + 2).start()
    dnl = b"\xff\xdc\0\4" + file[at : at + 2]
    return file[:at] + bytes(2) + file[at + 2 : end] + dnl + file[end:]


def jpeg2000(samples, bits=8, codec="jp2"):
    return bytes(imagecodecs.jpeg2k_encode(samples, 0, codecformat=codec, bitspersample=bits))


def box(kind, payload):
    return struct.pack(">I4s", 8 + len(payload), kind) + payload


def jp2(samples, colr=16, **boxes):
    """A JP2 with these header boxes. `colr` is an enumerated colour space or an ICC profile."""
    size = struct.pack(">IIHBBxx", *np.atleast_3d(samples).shape, 7, 7)
    space = struct.pack(">BxxI", 1, colr) if isinstance(colr, int) else b"\2\0\0" + colr
    header = b"".join(box(k.encode(), v) for k, v in {"ihdr": size, "colr": space, **boxes}.items())
    start = box(b"jP  ", b"\r\n\x87\n") + box(b"ftyp", b"jp2 \0\0\0\0jp2 ")
    return start + box(b"jp2h", header) + box(b"jp2c", jpeg2000(samples, codec="j2k"))


def cdef(*definitions):
    """Each definition is a channel, its type and the colour that it belongs to."""
    return np.array([len(definitions), *np.ravel(definitions)], ">u2").tobytes()


def heic(name):
    """A file of heic/make.py. They are lossless forms of `HEIC_RGBA`."""
    return (Path(__file__).parent / "heic" / f"{name}.heic").read_bytes()


_RAMP = np.arange(64, dtype=np.uint8) * 4
HEIC_RGBA = np.dstack(np.broadcast_arrays(_RAMP, _RAMP[:48, None], np.uint8(200), _RAMP[::-1]))


def refusal(file):
    """The error with which the header's reader or the codec refuses a file."""
    try:
        header = peek(file)
    except ImageError as error:
        return error
    result = codecs.picture(memoryview(file)[: header.length], header, None, Settings())
    assert isinstance(result, ImageError), "it decodes"
    return result


def assert_close(pixels, expected, tolerance=0):
    assert not isinstance(pixels, str), pixels
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).max() <= tolerance
