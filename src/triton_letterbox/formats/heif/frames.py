"""Reading AV1 and HEVC frames for the size that a decoder will allocate, and where they end."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.boxes import Fields
from triton_letterbox.formats.heif.picture import Properties, find
from triton_letterbox.formats.limits import Steps

_SEQUENCE_HEADER, _TILE_GROUP, _FRAME = 1, 4, 6  # AV1 unit types
_SPS = 33  # an HEVC unit type; those below 32 are slices
_SIZE_WITHIN_BYTES = 512


class Frame(NamedTuple):
    """The pixel count, channel count and bit depth of one coded frame."""

    pixels: int
    channels: int
    bits: int
    end: int  # the offset in the coded data at which the last unit with pixels ends


class _Bits:
    def __init__(self, data: bytes | memoryview) -> None:
        self._value, self._left = int.from_bytes(data, "big"), 8 * len(data)

    def take(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise struct.error("a field lies outside its unit")
        return self._value >> self._left & (1 << count) - 1

    def golomb(self) -> int:
        zeros = self._left - (self._value & (1 << self._left) - 1).bit_length()
        return self.take(2 * min(zeros, 32) + 1) - 1


def av1(data: memoryview, properties: Properties, steps: Steps) -> Frame:
    """Describe the AV1 frame in `data`, from its units and its `av1C` property."""
    (flags,) = struct.unpack_from("2xB", find(properties, b"av1C"))
    pixels = end = 0
    fields = Fields(data)
    while fields.at < len(data):
        steps.take()
        header = fields.number(1)
        fields.take(header >> 2 & 1)
        unit = fields.take(_leb128(fields) if header & 2 else len(fields.rest()))
        if header >> 3 == _SEQUENCE_HEADER:
            pixels = max(pixels, _av1_pixels(_Bits(unit[:_SIZE_WITHIN_BYTES]), steps))
        elif header >> 3 in (_TILE_GROUP, _FRAME):
            end = fields.at
    bits = 8 if not flags & 0x40 else 12 if flags & 0x20 else 10
    return _frame(steps.name, pixels, 1 if flags & 0x10 else 3, bits, end)


def _leb128(fields: Fields) -> int:
    value = 0
    for shift in range(0, 56, 7):
        byte = fields.number(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _av1_pixels(bits: _Bits, steps: Steps) -> int:
    """Return the pixels of the largest frame that a sequence header allows (AV1, section 5.5)."""
    if bits.take(5) & 1:  # the reduced header of a still picture
        bits.take(5)
    else:
        delay_bits = 0
        if bits.take(1):  # timing
            if bits.take(65) & 1:
                bits.golomb()
            if bits.take(1):  # decoder model
                delay_bits = bits.take(5) + 1
                bits.take(42)
        has_display_delay = bits.take(1)
        for _ in range(bits.take(5) + 1):  # operating points
            steps.take()
            if bits.take(17) & 31 > 7:  # a level that has tiers
                bits.take(1)
            if delay_bits and bits.take(1):
                bits.take(2 * delay_bits + 1)
            if has_display_delay and bits.take(1):
                bits.take(4)
    width_bits, height_bits = bits.take(4) + 1, bits.take(4) + 1
    return (bits.take(width_bits) + 1) * (bits.take(height_bits) + 1)


def hevc(data: memoryview, properties: Properties, steps: Steps) -> Frame:
    """Describe the HEVC frame in `data`, from its units and its `hvcC` property."""
    record = Fields(find(properties, b"hvcC"))
    fixed = record.take(22)
    pixels = max((_hevc_pixels(unit, steps) for unit in _parameter_sets(record, steps)), default=0)
    end = 0
    fields = Fields(data)
    while fields.at < len(data):
        steps.take()
        unit = fields.take(fields.number((fixed[21] & 3) + 1))
        pixels = max(pixels, _hevc_pixels(unit, steps))
        if not unit:
            raise struct.error("an empty unit")
        if unit[0] >> 1 < 32:
            end = fields.at
    return _frame(steps.name, pixels, 3 if fixed[16] & 3 else 1, 8 + (fixed[17] & 7), end)


def _parameter_sets(record: Fields, steps: Steps) -> Iterator[memoryview]:
    for _ in range(record.number(1)):
        count = record.number(3) & 0xFFFF
        steps.take(1 + count)
        for _ in range(count):
            yield record.take(record.number(2))


def _hevc_pixels(unit: memoryview, steps: Steps) -> int:
    """Return the frame's pixels if `unit` is the base layer's SPS (H.265, 7.3.2.2), or else 0."""
    if len(unit) < 2 or unit[0] != _SPS << 1 or unit[1] >> 3:
        return 0
    steps.take(4)  # it takes as long as several boxes
    bits = _Bits(bytes(unit[2:_SIZE_WITHIN_BYTES]).replace(b"\0\0\3", b"\0\0"))
    sub_layers = bits.take(8) >> 1 & 7
    bits.take(96)  # profile, tier and level
    if sub_layers:
        present = [bits.take(2) for _ in range(8)][:sub_layers]
        bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
    bits.golomb()
    if bits.golomb() == 3:  # 4:4:4
        bits.take(1)
    return max(bits.golomb(), 0) * max(bits.golomb(), 0)


def _frame(name: str, pixels: int, channels: int, bits: int, end: int) -> Frame:
    if not pixels or not end:
        raise ImageError("corrupt", f"the {name}'s coded data holds no frame")
    return Frame(pixels, channels, bits, end)
