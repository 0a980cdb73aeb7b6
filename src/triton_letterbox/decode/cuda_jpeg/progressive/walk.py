"""Walking a progressive JPEG's scans, to find its DC values and where each block starts.

No AC value is decoded. All that a later scan needs to know of a block is its *mask*, which has a
bit for each coefficient that is not zero.

The time of a walk is the latency from one symbol to the next. So the AC loops keep a `window` on
the stream in a register, and load the bits `ahead` of it while a symbol is being looked up.
"""

from typing import Any

import numba
import numpy as np

from triton_letterbox.decode.cuda_jpeg.progressive import faults
from triton_letterbox.decode.cuda_jpeg.progressive.bits import (
    count_ones,
    find_one,
    peek,
    shift_left,
    shift_right,
    top_bits,
    widen,
)
from triton_letterbox.decode.cuda_jpeg.progressive.huffman import long_entry
from triton_letterbox.decode.cuda_jpeg.progressive.segments import plane_of, read_segments
from triton_letterbox.decode.cuda_jpeg.progressive.structs import (
    BITS_AT,
    DC,
    DC_VALUES,
    EXTRA_AT,
    FRAME,
    HAS_VALUE_AT,
    IN_RUN,
    LOOKUP_BITS,
    NOTES,
    SCAN,
    SEGMENTS,
    TABLE_WORDS,
    ZEROS_AT,
)
from triton_letterbox.runtime.native import array_of, native

_MARKER = 0xFFFF  # the bits of an entry that are all 0 if it ends the band
# After a code and a sign, a refinement's window has enough bits left to pass so many coefficients.
_MOST_PASSED = 57 - 17 - LOOKUP_BITS


@native(inline=True)
def _run_length(stream: Any, position: int, entry: int) -> int:
    """Return how many more blocks the end-of-band symbol that ends at `position` covers."""
    extra = entry >> EXTRA_AT & 15
    return (1 << extra) - 1 + top_bits(peek(stream, position - extra), extra)


@native()
def _walk_first(
    stream: Any, position: int, end: int, table: Any, scan: Any, masks: Any, starts: Any
) -> tuple[int, bool]:
    """Walk one restart interval of a band's first scan. `masks` and `starts` are its blocks'.

    Returns the position that it has reached, and whether all was valid up to there.
    """
    first, last, block = widen(scan.first), widen(scan.last), 0
    window = peek(stream, position)
    while block < len(starts) and position <= end:
        starts[block] = position
        mask, k, run = masks[block], first, 0
        while k <= last:
            ahead, entry = peek(stream, position), table[top_bits(window, LOOKUP_BITS)]
            if not entry & _MARKER:
                entry = entry or long_entry(table, ahead)
                if not entry:
                    return position, False
                if not entry & _MARKER:
                    position += entry >> BITS_AT & 63
                    window = shift_left(ahead, entry >> BITS_AT)
                    if entry >> EXTRA_AT:
                        run = _run_length(stream, position, entry)
                    break
            position += entry >> BITS_AT & 63
            window = shift_left(ahead, entry >> BITS_AT)
            k += entry >> ZEROS_AT
            mask |= shift_left(entry >> HAS_VALUE_AT & 1, k)
            k += 1
        masks[block] = mask
        block += 1
        if k > last + 1 or block + run > len(starts):
            return position, False
        for _ in range(run):
            starts[block] = IN_RUN
            block += 1
    return position, True


@native()
def _walk_refinement(
    stream: Any, position: int, end: int, table: Any, scan: Any, masks: Any, starts: Any
) -> tuple[int, bool]:
    """Do as `_walk_first` does, for a scan that adds one bit to a band.

    A symbol names one of the block's zero coefficients. Each other coefficient on the way to it
    has a correction bit, and so has each that is left when the band ends.
    """
    first, last, block = widen(scan.first), widen(scan.last), 0
    band = shift_right(-1, 63 - last) & shift_left(-1, first)
    while block < len(starts) and position <= end:
        starts[block] = position
        mask, k, run = masks[block], first, 0
        zeros = shift_right(~mask & band, first)  # its lowest bit is always coefficient `k`
        window = peek(stream, position)
        while k <= last:
            ahead, entry = peek(stream, position), table[top_bits(window, LOOKUP_BITS)]
            if not entry & _MARKER:
                entry = entry or long_entry(table, ahead)
                if not entry:
                    return position, False
                if not entry & _MARKER:
                    position += entry >> BITS_AT & 63
                    if entry >> EXTRA_AT:
                        run = _run_length(stream, position, entry)
                    position += last + 1 - k - count_ones(zeros)
                    break
            skipped = entry >> ZEROS_AT
            passed = find_one(zeros, skipped, entry)
            if passed == 64:
                return position + (entry >> BITS_AT & 63), False
            position += (entry >> BITS_AT & 63) - skipped + passed
            window = shift_left(shift_right(shift_left(ahead, entry >> BITS_AT), skipped), passed)
            if passed > _MOST_PASSED:
                window = peek(stream, position)
            k += passed
            mask |= shift_left(entry >> HAS_VALUE_AT & 1, k)
            k += 1
            zeros = shift_right(zeros >> 1, passed)
        masks[block] = mask
        block += 1
        if block + run > len(starts):
            return position, False
        for _ in range(run):
            starts[block] = position | IN_RUN
            position += count_ones(masks[block] & band)
            block += 1
    return position, True


@native()
def _list_mcu(frame: Any, scan: Any, notes: Any) -> int:
    """Describe each block of a DC scan's MCU in four notes, and return the number of blocks.

    They are its component's place in the scan, the word that has its value in the first MCU, and
    how much further that word is for the next MCU across and down.
    """
    blocks = place = 0
    for component in range(3):
        if scan.components >> component & 1:
            across, down, first_block = plane_of(frame, component)
            pitch = across * frame.mcus_x
            if scan.components == 1 << component:
                across = down = 1
            for block in range(across * down):
                notes[4 * blocks] = place
                notes[4 * blocks + 1] = first_block + block // across * pitch + block % across
                notes[4 * blocks + 2], notes[4 * blocks + 3] = across, down * pitch
                blocks += 1
            place += 1
    return blocks


@native()
def _walk_dc(
    stream: Any, position: int, end: int, mcu: int, scan: Any, words: Any, listed: Any, sums: Any
) -> tuple[int, bool]:
    """Decode the restart interval of a DC scan that starts at `mcu`. Returns as `_walk_first` does.

    `listed` is from `_list_mcu`, and `sums` has room for each component's running value.
    """
    columns, shift, refines = widen(scan.columns), scan.shift & 15, scan.refines
    tables, values = words[scan.tables :], words[DC_VALUES:]
    y, x = mcu // columns, mcu % columns
    sums[0] = sums[1] = sums[2] = 0
    window = peek(stream, position)
    for _ in range(min(scan.interval, columns * scan.rows - mcu)):
        if position > end:
            break
        for block in range(len(listed) >> 2):
            place, ahead = listed[4 * block] & 3, peek(stream, position)
            word = listed[4 * block + 1] + x * listed[4 * block + 2] + y * listed[4 * block + 3]
            if refines:
                values[word] |= top_bits(ahead, 1) << shift
                position += 1
                continue
            entry = tables[place * TABLE_WORDS + top_bits(window, LOOKUP_BITS)]
            entry = entry or long_entry(tables[place * TABLE_WORDS :], ahead)
            if not entry:
                return position, False
            bits, ones = entry >> BITS_AT & 63, (1 << (entry >> EXTRA_AT & 15)) - 1
            position, window = position + bits, shift_left(ahead, bits)
            difference = top_bits(ahead, bits) & ones
            value = sums[place] + difference - (ones & (2 * difference - ones) >> 63)
            if abs(value) >> 30:  # libjpeg refuses a sum that overflows
                return position, False
            sums[place], values[word] = value, value << shift
        x += 1
        if x == columns:
            y, x = y + 1, 0
    return position, True


@native()
def _walk_scan(frame: Any, scan: Any, words: Any, octets: Any, masks: Any, notes: Any) -> int:
    """Walk a scan, and return a fault or 0. Each restart interval must end with its last block."""
    stream, table = octets[4 * scan.stream :], words[scan.tables : scan.ends]
    starts, position = words[scan.starts : scan.stream], widen(0)
    listed = notes[: 0 if scan.first else 4 * _list_mcu(frame, scan, notes)]
    for number in range(scan.starts - scan.ends):
        end, mcu = widen(words[scan.ends + number]), number * scan.interval
        if scan.first == 0:
            sums = notes[len(listed) :]
            position, is_valid = _walk_dc(stream, position, end, mcu, scan, words, listed, sums)
        else:
            own = starts[mcu : mcu + scan.interval]
            arguments = stream, position, end, table, scan, masks[mcu:], own
            if scan.refines:
                position, is_valid = _walk_refinement(*arguments)
            else:
                position, is_valid = _walk_first(*arguments)
        if position > end or (not is_valid and position + 16 > end):
            return faults.CUT
        if not is_valid:
            return faults.INVALID_CODE
        if position + 8 <= end:
            return faults.ODD_STREAM
        position = end
    return 0


@native(
    array_of(np.uint8, readonly=True),
    numba.from_dtype(FRAME.dtype),
    array_of(SCAN.dtype),
    array_of(np.int32),
    array_of(np.uint8),
    array_of(np.int64),
    numba.int64,
)
def index_file(
    data: Any, frame: Any, scans: Any, words: Any, octets: Any, scratch: Any, parts: int
) -> int:
    """Do these `parts` of the work on a file, and return the first fault that they find, or 0.

    `words` and `octets` are two views of its index.
    """
    notes = scratch[:NOTES]
    fault = read_segments(data, frame, scans, words, octets, notes) if parts & SEGMENTS else 0
    for part in range(4):
        if parts & DC << part and not fault:
            across, down, first_block = plane_of(frame, max(part - 1, 0))
            blocks = frame.mcus_x * frame.mcus_y * across * down if part else 0
            masks = scratch[NOTES + first_block : NOTES + first_block + blocks]
            for block in range(len(masks)):
                masks[block] = 0
            for number in range(frame.scans):
                scan = scans[number]
                if part == (scan.components // 2 + 1 if scan.first else 0) and not fault:
                    fault = _walk_scan(frame, scan, words, octets, masks, notes)
    return fault
