"""PNG files of every kind that the decoder takes, and damaged ones."""

import struct
import zlib

import cv2
import imagecodecs
import numpy as np

from benchmarks import deflate
from benchmarks.patterns import PATTERNS
from tests.support import encode, scene
from triton_letterbox.formats.png import CHANNELS, GREY, GREY_ALPHA, PALETTE, RGB, RGBA, chunks

KINDS = [(GREY, bits) for bits in (1, 2, 4, 8, 16)] + [(PALETTE, bits) for bits in (1, 2, 4, 8)]
KINDS += [(colour, bits) for colour in (RGB, GREY_ALPHA, RGBA) for bits in (8, 16)]
STRATEGIES = zlib.Z_DEFAULT_STRATEGY, zlib.Z_FILTERED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED
FLUSHES = zlib.Z_PARTIAL_FLUSH, zlib.Z_SYNC_FLUSH, zlib.Z_FULL_FLUSH, zlib.Z_BLOCK
# A complete code for literals, which has every length from 2 to 15.
SKEWED_LENGTHS = [2, 3, 4, 5, 6, 7, *range(8, 16), 15] + [8] * 14 + [9] * 228

# Whole encoders, from RGB pixels to a file.
WRITERS = {
    "Pillow": lambda pixels: encode(pixels, "PNG"),
    "Pillow, optimised": lambda pixels: encode(pixels, "PNG", optimize=True),
    "Pillow, stored": lambda pixels: encode(pixels, "PNG", compress_level=0),
    "OpenCV": lambda pixels: cv2.imencode(".png", pixels[..., ::-1])[1].tobytes(),
    "libpng": imagecodecs.png_encode,
    "libspng": imagecodecs.spng_encode,
}


def _zlib(raw, random, flushes=False):
    level, window, memory = (int(random.integers(*span)) for span in ((10,), (9, 16), (5, 10)))
    options = level, zlib.DEFLATED, window, memory, int(random.choice(STRATEGIES))
    if flushes:
        step = len(raw) // int(random.integers(1, 150)) + 1
        return deflate.flushed(raw, step, int(random.choice(FLUSHES)), *options)
    packer = zlib.compressobj(*options)
    return packer.compress(raw) + packer.flush()


# Compressors, from raw bytes and a generator of their options to a stream.
COMPRESSORS = {
    "zlib": _zlib,
    "zlib with flushes": lambda raw, random: _zlib(raw, random, flushes=True),
    "zlib-ng": lambda raw, random: imagecodecs.zlibng_encode(raw, int(random.integers(1, 10))),
    "libdeflate": lambda raw, random: imagecodecs.deflate_encode(raw, int(random.integers(13))),
    "zopfli": lambda raw, _: imagecodecs.zopfli_encode(raw, numiterations=1),
    "one fixed block": lambda raw, _: deflate.one_block(raw, deflate.FIXED_LENGTHS),
    "one dynamic block": lambda raw, _: deflate.one_block(raw, SKEWED_LENGTHS),
}


def drawn(name, width, height, seed=0):
    if name == "scene":
        return scene(width, height, seed)
    return PATTERNS[name](width, height, np.random.default_rng(seed))


def samples_of(pixels, colour, bits):
    """The picture in a colour type and depth. Deep samples get a low byte of their own."""
    samples = np.dstack([pixels, pixels[::-1, :, 0]])[..., : CHANNELS[colour]].astype(np.uint16)
    return samples << 8 | samples[:, ::-1] if bits == 16 else samples >> (8 - bits)


def filtered(samples, bits, filters):
    """The raw bytes of a PNG, with a filter type for each row, by the standard's formulas."""
    height = len(samples)
    sample_bits = samples[..., None] >> np.arange(bits, dtype=np.uint16)[::-1] & 1
    rows = np.packbits(sample_bits.reshape(height, -1), axis=1).astype(int)
    step = -(-samples.shape[2] * bits // 8)
    padded = np.pad(rows, ((1, 0), (step, 0)))
    left, above, corner = padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    neighbours = np.stack([left, above, corner])
    paeth = np.choose(abs(left + above - corner - neighbours).argmin(axis=0), neighbours)
    filters = np.broadcast_to(filters, height)[:, None]
    predicted = np.choose(filters, [0, left, above, (left + above) // 2, paeth])
    return np.hstack([filters, rows - predicted]).astype(np.uint8).tobytes()


def fixed(*symbols):
    """The bits of these literals and lengths in deflate's fixed code."""
    return deflate.coded(symbols, deflate.FIXED_LENGTHS)


def wrapped(stream, width, height, colour=RGB, bits=8, cuts=(), **before):
    """A file whose stream is cut into IDAT chunks at these offsets."""
    ends = [*sorted(cuts), len(stream)]
    pieces = [(b"IDAT", stream[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
    described = [(name.encode(), data) for name, data in before.items()]
    return deflate.png(width, height, described + pieces, bytes([bits, colour]))


def random_file(random, longest=320, compressor=None, kind=None):
    """A valid file in which everything that is not given is chosen at random."""
    colour, bits = kind or KINDS[random.integers(len(KINDS))]
    width, height = map(int, random.integers(1, random.choice([9, 40, longest]) + 1, 2))
    name = random.choice(["scene", "scene", *PATTERNS])
    samples = samples_of(drawn(name, width, height, random.integers(1000)), colour, bits)
    raw = filtered(samples, bits, random.integers(5, size=random.choice([1, height])))
    compressor = compressor or random.choice(["zlib", "zlib with flushes", "libdeflate"])
    stream = COMPRESSORS[compressor](raw, random)
    before = {}
    if colour == PALETTE:
        entries = random.integers(samples.max() + 1, (1 << bits) + 1)
        before = {"PLTE": random.bytes(3 * entries)}
        if random.integers(2):
            before["tRNS"] = random.bytes(random.integers(1, entries + 1))
    elif colour in (GREY, RGB) and random.integers(2):
        before = {"tRNS": samples[height // 2, width // 2].astype(">u2").tobytes()}
    cuts = random.integers(len(stream) + 1, size=random.choice([0, 3, 200]))
    return wrapped(stream, width, height, colour, bits, cuts, **before)


def _with_checksums(file):
    file = bytearray(file)
    for _, start, end in [*chunks(memoryview(bytes(file)))]:
        struct.pack_into(">I", file, end - 4, zlib.crc32(file[start + 4 : end - 4]))
    return bytes(file)


def _damaged(data, random):
    data = bytearray(data)
    at = int(random.integers(min(len(data), random.choice([3, 80, 1 << 30]))))
    at = at if random.integers(4) else len(data) - 1 - at
    size = int(random.choice([1, 2, 9, 300, 20_000]))
    match random.integers(6):
        case 0 | 1:
            data[at] ^= 1 << random.integers(8)
        case 2:
            del data[at : at + size]
        case 3:
            data[at:at] = random.bytes(size)
        case 4:
            data[at : at + size] = bytes([random.choice([0, 0x55, 0xFF])]) * size
        case 5:
            data[at:at] = data[random.integers(len(data)) :][:size]
    return bytes(data)


def _mutated(file, random):
    """Most of the damage lies behind good checksums, so that it reaches the later kernels."""
    parts = [(name, file[start + 8 : end - 4]) for name, start, end in chunks(memoryview(file))]
    stream = b"".join(data for name, data in parts if name == b"IDAT")
    match random.integers(8):
        case 0:
            return _damaged(file, random)
        case 1:  # the size, the kind, the palette and the transparency
            at = random.integers(16, file.index(b"IDAT"))
            changed = file[at] ^ 1 << random.integers(8)
            return _with_checksums(file[:at] + bytes([changed]) + file[at + 1 :])
        case 2 | 3:
            stream = zlib.compress(_damaged(zlib.decompress(stream), random))
        case _:
            stream = _damaged(stream, random)
    before = [(name, data) for name, data in parts if name in (b"PLTE", b"tRNS")]
    width, height, kind = struct.unpack_from(">II2s", parts[0][1])
    return deflate.png(width, height, [*before, (b"IDAT", stream)], kind)


def mutations(count, seed=0):
    """Damaged files of every kind, small and of several windows and tiles."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        yield _mutated(random_file(random, longest=160), random)
