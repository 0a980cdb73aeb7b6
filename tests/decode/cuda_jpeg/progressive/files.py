"""Progressive files from libjpeg and from our own encoder, and damaged ones."""

import re

import cv2
import numpy as np

from tests.decode.cuda_jpeg.files import END, SAMPLINGS, drawn, segment
from tests.decode.cuda_jpeg.progressive import encoder

_MARKER = re.compile(rb"\xff[^\0\xff]")


def encoded(pixels, sampling="420", quality=90, restart=0):
    options = {
        cv2.IMWRITE_JPEG_PROGRESSIVE: 1,
        cv2.IMWRITE_JPEG_QUALITY: quality,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: SAMPLINGS[sampling] or SAMPLINGS["444"],
        cv2.IMWRITE_JPEG_RST_INTERVAL: restart,
    }
    pixels = pixels[..., 0] if sampling == "grey" else pixels
    return cv2.imencode(".jpg", pixels, sum(options.items(), ()))[1].tobytes()


def markers(file, codes=range(256)):
    """Where the markers with these second bytes are."""
    return [match.start() for match in _MARKER.finditer(file) if match[0][1] in codes]


def with_a_random_script(random, longest_side=60):
    name = random.choice(["scene", "scene", "noise", "stripes", "black"])
    size = map(int, random.integers(1, longest_side, 2))
    quantisers = random.choice([1, 2, 9, 40, 300], 3).tolist()
    pixels = drawn(name, *size, random.integers(1000))
    picture = encoder.Coefficients(pixels, random.choice(encoder.FACTORS), quantisers)
    script = encoder.random_script(random, len(picture.factors))
    return encoder.written(picture, script, random.integers(1000), random.integers(2))


def mutated(file, random):
    file, scans = bytearray(file), markers(file, [0xDA])
    at, marker = int(random.integers(scans[0], len(file))), random.choice(markers(file)[1:])
    size = int(random.choice([1, 1, 2, 9, 300]))
    start, end = sorted(random.choice([*scans, len(file) - 2], 2, replace=False))
    match random.integers(13):
        case 0 | 1:
            file[at] ^= 1 << random.integers(8)
        case 2 | 3:  # a segment's kind, length or first fields
            file[min(marker + random.integers(1, 20), len(file) - 1)] ^= 1 << random.integers(8)
        case 4:
            file[random.integers(2, scans[0])] = random.integers(256)
        case 5:
            file[at:] = [b"", END, bytes(size), bytes(size) + END][random.integers(4)]
        case 6:
            del file[at : at + size]
        case 7:
            at = random.choice([at, marker])
            file[at:at] = random.bytes(size).replace(b"\xff", b"\xff\0")
        case 8:
            code = random.choice([0, 1, 0xC4, 0xD0, 0xD3, 0xD8, 0xD9, 0xDA, 0xFF])
            at = random.choice([at, marker])
            file[at:at] = bytes([0xFF, code]) * size
        case 9:
            file[at : at + size] = bytes([random.choice([0, 0x55, 0xFE])]) * size
        case 10:
            code = random.choice([0xC2, 0xC4, 0xCC, 0xDB, 0xDC, 0xDD, 0xE0, 0xEE, 0xF0, 0xFE])
            payloads = [
                b"",
                b"\0\1",
                b"\0" + b"\2" * 64,
                b"JFIF\0\3" + bytes(9),
                b"Adobe" + bytes(7),
            ]
            file[marker:marker] = segment(code, payloads[random.integers(len(payloads))])
        case 11:  # some scans are lost, or come twice
            file[start:end] = file[start:end] * random.choice([0, 2])
        case 12:
            ending = [b"", b"\xff", b"\0", b"\n", random.bytes(size), END + random.bytes(size)]
            file[len(file) - random.choice([2, 2, 3]) :] = ending[random.integers(len(ending))]
    return bytes(file)


def mutations(count, seed=0):
    """Damaged files of libjpeg's script and of others, with and without restart markers."""
    random = np.random.default_rng(seed)
    for number in range(count):
        if number % 8 == 0:
            file = with_a_random_script(random)
        elif number % 8 == 4:
            name = random.choice(["scene", "scene", "noise", "stripes", "black"])
            size = map(int, random.integers(1, random.choice([20, 100, 400]), 2))
            file = encoded(
                drawn(name, *size, random.integers(1000)),
                random.choice(list(SAMPLINGS)),
                int(random.choice([5, 75, 100])),
                int(random.choice([0, 0, 1, 11])),
            )
        yield mutated(file, random)
