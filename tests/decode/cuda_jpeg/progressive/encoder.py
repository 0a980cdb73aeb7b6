"""A small progressive encoder that follows any script, legal or not (ITU-T T.81, annex G)."""

import struct
from typing import NamedTuple

import numpy as np

from tests.decode.cuda_jpeg.files import END, segment

FACTORS = ["11", "22", "41", "111111", "211111", "221111", "121111", "121212", "222121", "221212"]
_ZIGZAG = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[(sum(at) + 1) % 2]))
_BASIS = np.cos(np.outer(np.arange(8), np.arange(0.5, 8)) * np.pi / 8) / 2
_BASIS[0] /= np.sqrt(2)


class Scan(NamedTuple):
    components: tuple
    first: int = 0
    last: int = 0
    high: int = 0
    low: int = 0
    interval: int = 0


def _each(components, *band):
    return [Scan((component,), *band) for component in components]


# What those encoders write for three components.
SCRIPTS = {
    "libjpeg": [
        Scan((0, 1, 2), 0, 0, 0, 1),
        Scan((0,), 1, 5, 0, 2),
        *_each((2, 1), 1, 63, 0, 1),
        Scan((0,), 6, 63, 0, 2),
        Scan((0,), 1, 63, 2, 1),
        Scan((0, 1, 2), 0, 0, 1, 0),
        *_each((2, 1, 0), 1, 63, 1, 0),
    ],
    "mozjpeg": [
        Scan((0,)),
        Scan((1, 2)),
        Scan((0,), 1, 8, 0, 3),
        *_each((1, 2), 1, 8, 0, 2),
        Scan((0,), 9, 63, 0, 3),
        *_each((1, 2), 9, 63, 0, 2),
        Scan((0,), 1, 63, 3, 2),
        *_each((0, 1, 2), 1, 63, 2, 1),
        *_each((0, 1, 2), 1, 63, 1, 0),
    ],
    "jpegli": [
        *_each(range(3)),
        *_each(range(3), 1, 2),
        *_each(range(3), 3, 63, 0, 2),
        *_each(range(3), 3, 63, 2, 1),
        *_each(range(3), 3, 63, 1, 0),
    ],
}


def random_script(random, count):
    """A legal and complete script for `count` components."""
    known = np.full((count, 64), -1)
    script, interval = [], 0
    depths = random.choice([0, 1, 2, 3, 13], p=[0.3, 0.3, 0.2, 0.17, 0.03], size=count)
    while known.any():
        component, k = random.choice(np.argwhere(known != 0))
        k = k if known[component, 0] >= 0 else 0
        level, components, first, last = known[component, k], [component], k, k
        if k:
            same = known[component] == level
            while first > 1 and same[first - 1] and random.random() < 0.985:
                first -= 1
            while last < 63 and same[last + 1] and random.random() < 0.985:
                last += 1
        else:
            alike = np.flatnonzero(known[:, 0] == level)
            components = [each for each in alike if each == component or random.random() < 0.6]
        most = depths[component] if k == 0 else min(depths[component], 3)
        low = level - 1 if level > 0 else random.integers(most + 1)
        known[components, first : last + 1] = low
        if random.random() < 0.15:
            interval = random.choice([0, 1, 2, 7, 50, 65535])
        fields = map(int, (first, last, max(level, 0), low, interval))
        script.append(Scan(tuple(map(int, components)), *fields))
    has_room = len(script) <= 18  # in the index of any picture that this encoder has time for
    return script if has_room else random_script(random, count)


class Coefficients:
    """A picture's quantised blocks: for each component, [rows, columns, 64] in zigzag order."""

    def __init__(self, pixels, factors="221111", quantisers=(3, 5, 7)):
        self.height, self.width = pixels.shape[:2]
        self.named_factors, self.quantisers = bytes.fromhex(factors), quantisers
        self.factors = [divmod(each, 16) for each in self.named_factors]
        if len(self.factors) == 1:
            self.factors = [(1, 1)]
        most_x, most_y = self.factors[0]
        padding = (0, -self.height % (8 * most_y)), (0, -self.width % (8 * most_x)), (0, 0)
        samples = np.pad(pixels, padding, "edge") - 128.0
        self.mcus = samples.shape[0] // (8 * most_y), samples.shape[1] // (8 * most_x)
        self.blocks = []
        for component, (x, y) in enumerate(self.factors):
            plane = samples[:: most_y // y, :: most_x // x, component]
            squares = plane.reshape(-1, 8, plane.shape[1] // 8, 8).swapaxes(1, 2)
            spectrum = (_BASIS @ squares @ _BASIS.T)[(..., *np.transpose(_ZIGZAG))]
            self.blocks.append(np.rint(spectrum / quantisers[component]).astype(int))

    def in_order(self, components):
        """A scan's MCUs, each a list of (component, block)."""
        if len(components) == 1:
            (only,), (most_x, most_y) = components, self.factors[0]
            x, y = self.factors[only]
            rows, columns = -(-self.height * y // (8 * most_y)), -(-self.width * x // (8 * most_x))
            blocks = self.blocks[only][:rows, :columns].reshape(-1, 64).tolist()
            return [[(only, block)] for block in blocks]
        return [
            [
                (each, self.blocks[each][row * down + y, column * across + x].tolist())
                for each in components
                for across, down in [self.factors[each]]
                for y, x in np.ndindex(down, across)
            ]
            for row, column in np.ndindex(self.mcus)
        ]


def _binary(value, size):
    return f"{value if value >= 0 else value + (1 << size) - 1:0{size}b}" if size else ""


def _dc_tokens(mcus, scan):
    """Tokens are text of 0 and 1, or (component, Huffman symbol)."""
    previous = [0, 0, 0]
    for component, block in (each for mcu in mcus for each in mcu):
        value = block[0] >> scan.low
        if scan.high:
            yield str(value & 1)
        else:
            difference, previous[component] = value - previous[component], value
            size = abs(difference).bit_length()
            yield from ((component, size), _binary(difference, size))


def _ac_tokens(mcus, scan):
    (component,), run, owed = scan.components, 0, ""

    def end_run():
        nonlocal run, owed
        size = run.bit_length() - 1
        tokens = [(component, size << 4), _binary(run - (1 << size), size), owed] if run else []
        run, owed = 0, ""
        return tokens

    for ((_, block),) in mcus:
        band = block[scan.first : scan.last + 1]
        sizes = [abs(value) >> scan.low for value in band]
        is_new = [size == 1 if scan.high else size > 0 for size in sizes]
        coded = max((k + 1 for k, new in enumerate(is_new) if new), default=0)
        zeros, corrections = 0, ""
        for k, (value, size) in enumerate(zip(band, sizes, strict=True)):
            if not size:
                zeros += 1
                continue
            while zeros > 15 and k < coded:
                yield from (*end_run(), (component, 0xF0), corrections)
                zeros, corrections = zeros - 16, ""
            if not is_new[k]:
                corrections += str(size & 1)
                continue
            bits = size.bit_length()
            yield from (*end_run(), (component, zeros << 4 | bits))
            yield _binary(size if value > 0 else -size, bits) + corrections
            zeros, corrections = 0, ""
        if coded < len(band):
            run, owed = run + 1, owed + corrections
            if run == 0x7FFF:
                yield from end_run()
    yield from end_run()


def _random_table(symbols, random):
    """A table's counts and symbols, and each symbol's code. Any symbol may get a long code."""
    lengths = [1]
    for _ in symbols:  # one code more than there are symbols, so that none is all ones
        short = [n for n, length in enumerate(lengths) if length < 16]
        at = short[-1] if random.random() < 0.3 else random.choice(short)
        lengths[at : at + 1] = [lengths[at] + 1] * 2
    lengths, symbols = sorted(lengths)[:-1], random.permutation(sorted(symbols)).tolist()
    codes, window = {}, 0
    for symbol, length in zip(symbols, lengths, strict=True):
        codes[symbol] = f"{window >> 16 - length:0{length}b}"
        window += 1 << 16 - length
    return bytes([*(lengths.count(length) for length in range(1, 17)), *symbols]), codes


def stuffed(text):
    text += "1" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8, "big").replace(b"\xff", b"\xff\0")


def quantiser_segment(number, value):
    wide = value > 255
    return segment(0xDB, bytes([wide << 4 | number]) + value.to_bytes(1 + wide, "big") * 64)


def pieces(picture, script, seed=0, shares_tables=False):
    """A file as a list: its header, then each scan with the segments before it, then its end.

    If it `shares_tables`, all are defined in the header, and otherwise before each scan.
    """
    random, scans = np.random.default_rng(seed), []
    for scan in script:
        mcus, tokens = picture.in_order(scan.components), _ac_tokens if scan.first else _dc_tokens
        step = scan.interval or len(mcus)
        scans.append([[*tokens(mcus[at : at + step], scan)] for at in range(0, len(mcus), step)])
    numbers, codes = random.permutation(4).tolist(), {}

    def define(pairs):
        used, payload = {}, b""
        for scan, intervals in pairs:
            for token in (token for tokens in intervals for token in tokens):
                if isinstance(token, tuple):
                    used.setdefault((scan.first > 0) << 4 | numbers[token[0]], set()).add(token[1])
        for name, symbols in used.items():
            table, codes[name] = _random_table(symbols, random)
            payload += bytes([name]) + table
        return segment(0xC4, payload) if payload else b""

    frame = struct.pack(">BHHB", 8, picture.height, picture.width, len(picture.factors))
    frame += b"".join(bytes([n + 1, each, n]) for n, each in enumerate(picture.named_factors))
    header = b"".join(quantiser_segment(*each) for each in enumerate(picture.quantisers))
    header = b"\xff\xd8" + header + segment(0xC2, frame)
    pairs, interval = [*zip(script, scans, strict=True)], 0
    result = [header + (define(pairs) if shares_tables else b"")]
    for scan, intervals in pairs:
        piece = b"" if shares_tables else define([(scan, intervals)])
        if scan.interval != interval:
            piece += segment(0xDD, struct.pack(">H", interval := scan.interval))
        named = [byte for each in scan.components for byte in (each + 1, 17 * numbers[each])]
        band = scan.first, scan.last, scan.high << 4 | scan.low
        piece += segment(0xDA, bytes([len(scan.components), *named, *band]))
        kind = (scan.first > 0) << 4
        for number, tokens in enumerate(intervals):
            piece += bytes([0xFF, 0xD0 + (number - 1) % 8]) if number else b""
            text = (t if isinstance(t, str) else codes[kind | numbers[t[0]]][t[1]] for t in tokens)
            piece += stuffed("".join(text))
        result.append(piece)
    return [*result, END]


def written(picture, script, seed=0, shares_tables=False):
    return b"".join(pieces(picture, script, seed, shares_tables))
