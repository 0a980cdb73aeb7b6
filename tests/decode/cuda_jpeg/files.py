"""JPEG files of every kind that the decoder takes, and damaged ones."""

import re
import struct

import cv2
import numpy as np

from benchmarks.patterns import PATTERNS
from tests.support import scene
from triton_letterbox.decode.cuda_jpeg.kernels import standard_tables

SAMPLINGS = {"grey": 0, "444": 0x111111, "422": 0x211111, "420": 0x221111, "440": 0x121111}
END = b"\xff\xd9"


def encoded(pixels, sampling="420", quality=90, restart=0, optimise=False):
    options = {
        cv2.IMWRITE_JPEG_QUALITY: quality,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: SAMPLINGS[sampling] or SAMPLINGS["444"],
        cv2.IMWRITE_JPEG_RST_INTERVAL: restart,
        cv2.IMWRITE_JPEG_OPTIMIZE: int(optimise),
    }
    pixels = pixels[..., 0] if sampling == "grey" else pixels
    return cv2.imencode(".jpg", pixels, sum(options.items(), ()))[1].tobytes()


def drawn(name, width, height, seed=0):
    if name == "scene":
        return scene(width, height, seed)
    return PATTERNS[name](width, height, np.random.default_rng(seed))


def segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def taken_apart(file):
    """The (marker, payload) of each segment up to the scan header, and the rest."""
    segments, at = [], 2
    while not segments or segments[-1][0] != 0xDA:
        end = at + 2 + int.from_bytes(file[at + 2 : at + 4], "big")
        segments.append((file[at + 1], file[at + 4 : end]))
        at = end
    return segments, file[at:]


def put_together(segments, data):
    return b"\xff\xd8" + b"".join(segment(*each) for each in segments) + data


def _standard_codes():
    codes, tables = {}, standard_tables()
    while tables:
        symbols, code = iter(tables[17:]), 0
        for length, count in enumerate(tables[1:17], start=1):
            for step in range(count):
                codes[tables[0], next(symbols)] = f"{code + step:0{length}b}"
            code = 2 * (code + count)
        tables = tables[17 + sum(tables[1:17]) :]
    return codes


_CODES = _standard_codes()
END_OF_BLOCK = _CODES[0x10, 0]


def bits(value, zeros=None):
    """A DC difference in the standard luminance table, or an AC value after some zeros."""
    size = abs(value).bit_length()
    code = _CODES[0x00, size] if zeros is None else _CODES[0x10, zeros << 4 | size]
    return code + (f"{value if value > 0 else value + (1 << size) - 1:0{size}b}" if size else "")


def from_bits(stream, width=8, height=8, factors=b"\x11", quantiser=1):
    """A file with this text of 0 and 1 as its scan. Every component uses the luminance tables."""
    stream += "1" * (-len(stream) % 8)
    data = int(stream, 2).to_bytes(len(stream) // 8, "big").replace(b"\xff", b"\xff\0")
    frame = struct.pack(">BHHB", 8, height, width, len(factors))
    frame += b"".join(bytes([n + 1, factor, 0]) for n, factor in enumerate(factors))
    scan = bytes([len(factors), *(b for n in range(len(factors)) for b in (n + 1, 0)), 0, 63, 0])
    quantisers = b"\x10" + struct.pack(">H", quantiser) * 64
    segments = [(0xDB, quantisers), (0xC1, frame), (0xC4, standard_tables()), (0xDA, scan)]
    return put_together(segments, data + END)


def restarts(file):
    """Where the restart markers are."""
    start = len(file) - len(taken_apart(file)[1])
    return [match.start() for match in re.compile(rb"\xff[\xd0-\xd7]").finditer(file, start)]


def _mutated(file, random):
    file = bytearray(file)
    scan = len(file) - len(taken_apart(file)[1])
    at = int(random.integers(scan, len(file)))
    size = int(random.choice([1, 2, 9, 300, 20_000]))
    match random.integers(10):
        case 0:
            file[at] ^= 1 << random.integers(8)
        case 1:
            file[random.integers(2, scan)] = random.integers(256)
        case 2:  # the size, sampling and table numbers
            file[file.index(b"\xff\xc0") + random.integers(5, 19)] ^= 1 << random.integers(8)
        case 3:
            file[at:] = [b"", END, bytes(size), bytes(size) + END][random.integers(4)]
        case 4:
            del file[at : at + size]
        case 5:
            file[at:at] = random.bytes(size).replace(b"\xff", b"\xff\0")
        case 6:
            file[at:at] = bytes([0xFF, random.choice([0, 1, 0xC4, 0xD0, 0xD3, 0xD9, 0xFF])]) * size
        case 7:
            file[at : at + size] = bytes([random.choice([0, 0x55, 0xFE])]) * size
        case 8:
            interval = struct.pack(">H", random.choice([0, 1, 7, 65535]))
            file[2:2] = segment(0xDD, interval)
        case 9:  # no end marker, and then nothing, padding or another file
            file[-2:] = [b"", bytes(size), b"\n", b"GIF89a" + bytes(size)][random.integers(4)]
    return bytes(file)


def mutations(count, seed=0):
    """Damaged files, small and of several spans, with and without restart markers."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        name = random.choice(["scene", "scene", "noise", "stripes", "black"])
        width, height = map(int, random.integers(1, random.choice([20, 100, 400]), 2))
        file = encoded(
            drawn(name, width, height, random.integers(1000)),
            random.choice(list(SAMPLINGS)),
            int(random.choice([5, 75, 100])),
            int(random.choice([0, 0, 1, 11])),
            random.integers(2),
        )
        yield _mutated(file, random)
