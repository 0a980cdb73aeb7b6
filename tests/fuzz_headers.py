"""Mutated files through sniff, peek and unwrap: python -m tests.fuzz_headers --count 1000000

The same seed gives the same inputs. Files of up to 64 kB from $CORPUS are mutated too.
"""

import argparse
import collections
import random
import re
import signal
import time
import warnings
from typing import NamedTuple

from tests.formats.header_files import FILES, PIXELS
from tests.formats.test_text import MISTAKES, SPELLINGS
from tests.support import CORPUS, encode
from triton_letterbox import ImageError, formats
from triton_letterbox.formats.signatures import FORMATS

MAX_PIXELS, MAX_BYTES = 10**8, 10**6
HANG_S = 2
# Chunk and box types, markers and TIFF entries: lengths and sizes stand next to these.
LANDMARK = re.compile(rb"[a-zA-Z][a-zA-Z\d]{3}|\xff[\x4f-\x64\x90\xc0-\xfe]|\x01[\x03\x04\x10]\0")


class Result(NamedTuple):
    outcomes: collections.Counter
    slowest_s: float
    slowest: str


def seeds():
    """Name, bytes and the places where structure is."""
    files = dict(FILES)
    for format in "JPEG", "PNG", "WEBP", "TIFF", "AVIF":
        files[f"turned {format}"] = encode(PIXELS[:9, :16], format, orientation=7)
    files["bitmap"] = b"P1\n# c\n3 2\n0 1 0 # c\n110\n"
    files |= {name: spell(FILES["gif"]) for name, spell in SPELLINGS.items()}
    files |= {f"mistake {n}": file for n, (file, _) in enumerate(MISTAKES[::4])}
    for path in sorted(CORPUS.glob("formats/*")):
        if path.stat().st_size <= 64_000:
            files[path.name] = path.read_bytes()
    return [
        (name, file, [0, *(match.start() for match in LANDMARK.finditer(file))][:150])
        for name, file in files.items()
    ]


def place(rng, file, landmarks):
    near = rng.choice([rng.choice(landmarks)] * 3 + [0, len(file), rng.randint(0, len(file))])
    return min(max(near + rng.randint(-8, 28), 0), len(file))


def mutate(rng, seed, others):
    _, original, landmarks = seed
    file = bytearray(original)
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        at, span = place(rng, file, landmarks), rng.choice([1, 2, 4, 8, 12, 20, 200])
        match rng.randrange(12):
            case 0 | 1 | 2:
                file[at : at + 1] = rng.choice([rng.randbytes(1), bytes([rng.randrange(9)])])
            case 3 | 4 | 5:
                size, order = rng.choice([1, 2, 4, 4, 8]), rng.choice(["big", "little"])
                top, old = 1 << 8 * size, int.from_bytes(file[at : at + size], order)
                extremes = 0, 1, -1, top // 2, top // 2 - 1, old + 1, old - 1, 2 * old, len(file)
                file[at : at + size] = (rng.choice(extremes) % top).to_bytes(size, order)
            case 6:
                del file[at:]
            case 7:
                file[at:] = bytes(len(file) - at)
            case 8:
                del file[at : at + span]
            case 9:
                _, other, marks = rng.choice(others)
                start = place(rng, other, marks)
                file[at : at + rng.choice([0, span])] = other[start : start + 8 * span]
            case 10:
                file[at:at] = file[at : at + span] * rng.choice([1, 1, 2, 9, 99, 12_000])
            case 11:
                file[at:at] = rng.choice([b"#", b" ", b"\n", b"=", b"%", b"\\", b"9" * 12, b"\xff"])
    return bytes(file) + bytes(rng.choice([0, 0, 1, 64, 5000]))


def check_header(header, data):
    assert header.format in FORMATS
    assert header.format == formats.sniff(data) or header.format in ("AVIF", "HEIC")
    assert header.width > 0 and 0 < header.width * header.height <= MAX_PIXELS
    assert 1 <= header.orientation <= 8
    assert 0 < header.length <= len(data)
    assert 1 <= header.channels <= 16 and 1 <= header.bits <= 64
    assert type(header.scratch) is int and header.scratch >= 0
    assert header.crop is None or min(header.crop) >= 0
    assert header.scan is None or header.scan[0] < header.scan[1] <= header.length


def outcome(file):
    """What the engine would make of it: a format, "unwrapped" or an error's code."""
    data = memoryview(file)
    assert formats.sniff(data) == formats.sniff(file[: formats.SIGNATURE_BYTES])
    try:
        try:
            header = formats.peek(data, MAX_PIXELS, MAX_BYTES)
        except ImageError as error:
            if error.code != "unknown_format" or (inner := formats.unwrap(data)) is None:
                raise
            check_header(formats.peek(inner, MAX_PIXELS, MAX_BYTES), inner)
            return "unwrapped"
    except ImageError as error:
        assert 0 < len(error.message) < 200 and error.message.isprintable()
        return error.code
    check_header(header, data)
    return header.format


def timed(file):
    start = time.thread_time()
    return outcome(file), time.thread_time() - start


def hang(*_):
    raise TimeoutError(f"over {HANG_S} s of processor time on one input")


def run(count, seed):
    rng, all_seeds = random.Random(seed), seeds()
    outcomes, slowest = collections.Counter(), (0.0, "")
    previous = signal.signal(signal.SIGVTALRM, hang)  # SIGALRM belongs to pytest-timeout
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for index in range(count):
                origin = rng.choice(all_seeds)
                file = mutate(rng, origin, all_seeds)
                label = f"input {index} of seed {seed}: {len(file):,} bytes from {origin[0]}"
                signal.setitimer(signal.ITIMER_VIRTUAL, HANG_S)
                try:
                    result, seconds = timed(file)
                except Exception as error:
                    raise AssertionError(label) from error
                outcomes[result] += 1
                if seconds > slowest[0]:  # again, in case that was the garbage collector
                    slowest = max(slowest, (timed(file)[1], label))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    return Result(outcomes, *slowest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    start = time.perf_counter()
    result = run(arguments.count, arguments.seed)
    for name, count in result.outcomes.most_common():
        print(f"{count:>10,}  {name}")
    print(f"slowest: {1000 * result.slowest_s:.1f} ms, {result.slowest}")
    print(f"{arguments.count:,} inputs in {time.perf_counter() - start:.0f} s, with no failure")


if __name__ == "__main__":
    main()
