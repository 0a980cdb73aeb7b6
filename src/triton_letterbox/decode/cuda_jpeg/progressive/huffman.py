"""Building and searching a scan's Huffman tables, whose layout is in structs.py."""

from typing import Any

from triton_letterbox.decode.cuda_jpeg.progressive.bits import top_bits, widen
from triton_letterbox.decode.cuda_jpeg.progressive.structs import (
    BITS_AT,
    ENTRIES,
    EXTRA_AT,
    HAS_VALUE_AT,
    LIMITS,
    LOOKUP_BITS,
    OFFSETS,
    ZEROS_AT,
)
from triton_letterbox.runtime.native import native


@native()
def build_table(definition: Any, scan: Any, table: Any) -> bool:
    """Fill `table` from the 16 counts and the symbols of a DHT segment.

    Returns False for a table that libjpeg refuses: one with too many codes of some length, a code
    of all ones, or a DC value of over 15 bits. A symbol that this scan cannot have gets no entry.
    """
    code = count = filled = 0
    for length in range(1, 17):
        table[OFFSETS + length] = count - code
        for _ in range(definition[length - 1]):
            symbol = widen(definition[16 + count])
            if code + 1 >= 1 << length or (scan.first == 0 and symbol > 15):
                return False
            zeros, size = symbol >> 4, symbol & 15
            entry = 1 << zeros | (size > 0) << HAS_VALUE_AT | zeros << ZEROS_AT
            if size > (1 if scan.refines else 15 - scan.shift):  # the value must fit 16 bits
                entry = 0
            elif size or zeros == 15 or scan.first == 0:
                entry |= (length + size) << BITS_AT | size << EXTRA_AT
            else:
                entry = (length + zeros) << BITS_AT | zeros << EXTRA_AT
            table[ENTRIES + count] = entry
            code, count = code + 1, count + 1
            while length <= LOOKUP_BITS and filled < code << LOOKUP_BITS - length:
                table[filled] = entry
                filled += 1
        table[LIMITS + length] = code << 16 - length
        code *= 2
    for place in range(filled, LIMITS):
        table[place] = 0
    return True


@native(inline=True)
def long_entry(table: Any, window: int) -> int:
    """Return the entry of a code that the first look-up did not find, or 0 if it is invalid."""
    start = top_bits(window, 16)
    if start >= table[LIMITS + LOOKUP_BITS]:
        for length in range(LOOKUP_BITS + 1, 17):
            if start < table[LIMITS + length]:
                entry: int = table[ENTRIES + (start >> 16 - length) + table[OFFSETS + length]]
                return entry
    return 0
