"""An orientation counts whichever integer type it is stored as."""

import struct

import pytest

from tests.decode.cpu.files import RGB, assert_close, tiff
from tests.support import decoded, encode, peek, upright

# TIFF's number for each type, and its code in `struct`.
TYPES = {1: "B", 3: "H", 4: "I", 16: "Q", 6: "b", 8: "h", 9: "i", 17: "q"}
ORDERS = pytest.mark.parametrize("order", "<>", ids=["little-endian", "big-endian"])


def exif(order, kind, orientation):
    value = struct.pack(order + TYPES[kind], orientation)
    field = value.ljust(4, b"\0") if len(value) <= 4 else struct.pack(order + "I", 26)
    start = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, 1)
    entry = struct.pack(order + "HHI", 274, kind, 1) + field
    return b"Exif\0\0" + start + entry + bytes(4) + value


@ORDERS
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_in_exif(format, kind, order):
    stored = decoded(encode(RGB, format))
    for orientation in 3, 6:
        file = encode(RGB, format, exif=exif(order, kind, orientation))
        assert_close(decoded(file), upright(stored, orientation))


@ORDERS
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_in_a_tiff(compression, kind, order):
    is_big = kind > 15 and order == "<"  # Pillow does not read a big-endian BigTIFF
    options = {"compression": compression, "byteorder": order, "bigtiff": is_big}
    stored = decoded(tiff(RGB, **options))
    for orientation in 3, 6:
        file = tiff(RGB, extratags=[(274, kind, 1, orientation)], **options)
        assert_close(decoded(file), upright(stored, orientation))


@ORDERS
@pytest.mark.parametrize("kind", [6, 8, 9, 17])
@pytest.mark.parametrize("value", [-6, 0, 9])
def test_a_signed_value_outside_1_to_8_is_ignored(value, kind, order):
    assert peek(encode(RGB, exif=exif(order, kind, value))).orientation == 1
