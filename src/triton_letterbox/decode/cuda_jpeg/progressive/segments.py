"""Reading a progressive JPEG's segments up to its end marker, and unstuffing its scans.

It accepts only a regular file, about which libjpeg has no complaint. What it notes on the way is in
the array `notes`, where -1 stands for nothing yet.
"""

from typing import Any

from triton_letterbox.decode.cuda_jpeg.progressive import faults
from triton_letterbox.decode.cuda_jpeg.progressive.bits import (
    load_word,
    store_word,
    trailing_zeros,
    widen,
)
from triton_letterbox.decode.cuda_jpeg.progressive.huffman import build_table
from triton_letterbox.decode.cuda_jpeg.progressive.structs import DC_VALUES, NOTES, TABLE_WORDS
from triton_letterbox.formats.jpeg_scans import MAX_SCANNED_PIXELS
from triton_letterbox.formats.signatures import FILE_TAGS
from triton_letterbox.runtime.native import native

_MAX_SEGMENTS = 4096
_SOF2, _DHT, _RST0, _EOI, _SOS, _DQT, _DRI, _COM = 0xC2, 0xC4, 0xD0, 0xD9, 0xDA, 0xDB, 0xDD, 0xFE
# The notes start with the lowest bit that is known of each coefficient of each component. Then
# they have the offset in the file of each quantisation table, and of each DC and AC Huffman table.
_QUANTISERS = 3 * 64
_HUFFMAN = _QUANTISERS + 4
_FILE_TAGS = tuple(int.from_bytes(tag, "big") for tag in FILE_TAGS)
_LOW_BITS, _HIGH_BITS = 0x0101010101010101, ~0x7F7F7F7F7F7F7F7F  # of each byte in a word


@native()
def plane_of(frame: Any, component: int) -> tuple[int, int, int]:
    """Return a component's blocks across and down an MCU, and the number of its first block.

    The first block of component 3 is the number of all blocks.
    """
    if component == 0:
        return frame.luma_x, frame.luma_y, 0
    before = frame.luma_x * frame.luma_y + (component - 1) * frame.chroma_x * frame.chroma_y
    return frame.chroma_x, frame.chroma_y, frame.mcus_x * frame.mcus_y * before


@native()
def read_segments(data: Any, frame: Any, scans: Any, words: Any, octets: Any, notes: Any) -> int:
    """Fill `scans`, and all of the index but what the walk finds. Returns a fault, or 0.

    `words` and `octets` are two views of the index. No byte after the end marker is looked at.
    """
    for place in range(NOTES):
        notes[place] = -1
    frame.used_words = DC_VALUES + plane_of(frame, widen(3))[2]
    at, interval, scan_start, scan_end = widen(2), widen(0), 0, 0
    for _ in range(_MAX_SEGMENTS):
        fill = at
        while at < len(data) and data[at] == 0xFF:
            at += 1
        if at == len(data):
            # The CPU takes data that ends exactly with its file, unless that may be padding or
            # another file that follows a cut.
            is_exact = fill == scan_end and data[fill - 1] != 0 and data[fill - 1] != 0x0A
            is_whole = is_exact and _is_complete(frame, notes)
            return 0 if is_whole and not _has_file_tag(data[scan_start:]) else faults.CUT
        if at == fill:
            return faults.ODD_STREAM
        marker = data[at]
        if marker == _EOI:
            if not _is_complete(frame, notes):
                return faults.ODD_SCANS
            return 0 if fill == scan_end else faults.ODD_STREAM
        is_metadata = marker >> 4 == 0xE or marker == _COM
        if not is_metadata and marker not in (_SOS, _DHT, _DQT, _DRI, _SOF2):
            return faults.ODD_STREAM
        if at + 3 > len(data):
            return faults.CUT
        start, at = at + 3, at + 1 + _number_at(data, at + 1)
        if at > len(data):
            return faults.CUT
        if at < start:
            return faults.ODD_STREAM
        if marker == _SOS:
            count = frame.scans + 1
            if count > len(scans) or count * frame.width * frame.height > MAX_SCANNED_PIXELS:
                return faults.TOO_MANY_SCANS
            frame.scans, scan, header = count, scans[count - 1], data[start:at]
            fault = _read_scan_header(data, header, frame, scan, words, notes)
            fault = fault or _place_scan(data, header, frame, scan, interval, words, notes)
            if fault:
                return fault
            ends, stream = words[scan.ends : scan.starts], octets[4 * scan.stream :]
            scan_start = at
            fault, at = _unstuff(data, at, stream, ends)
            if fault:
                return fault
            frame.used_words, scan_end = scan.stream + ends[-1] // 32 + 3, at
        elif marker in (_DHT, _DQT):
            if not _note_tables(data, start, at, marker == _DHT, notes):
                return faults.BAD_TABLES
        elif marker == _DRI and at == start + 2:
            interval = _number_at(data, start)
        elif not is_metadata and start + 6 != frame.component_list:  # Python has read the frame
            return faults.ODD_STREAM
    return faults.ODD_STREAM


@native()
def _number_at(data: Any, at: int) -> int:
    return widen(data[at]) << 8 | widen(data[at + 1])


@native()
def _is_complete(frame: Any, notes: Any) -> bool:
    """Return whether every bit of every coefficient is known. If not, libjpeg smooths blocks."""
    unknown = 0
    for place in range(3 * 64 if frame.chroma_x else 64):
        unknown |= notes[place]
    return unknown == 0


@native()
def _has_file_tag(data: Any) -> bool:
    """Return whether four of these bytes may belong to the signature of another file."""
    last_four = 0
    for byte in data:
        last_four = (last_four << 8 | widen(byte)) & 0xFFFFFFFF
        for tag in _FILE_TAGS:
            if last_four == tag:
                return True
    return False


@native()
def _note_tables(data: Any, at: int, end: int, is_huffman: bool, notes: Any) -> bool:
    """Note where a DHT or DQT segment's tables are. Returns whether it is well formed."""
    while at < end:
        kind, number = widen(data[at]) >> 4, widen(data[at]) & 15
        if kind > 1 or number > 3 or end - at < 17:
            return False
        if is_huffman:
            symbols = 0
            for length in range(1, 17):
                symbols += data[at + length]
            if symbols > 256:
                return False
            notes[_HUFFMAN + 4 * kind + number] = at + 1
            at += 17 + symbols
        else:
            notes[_QUANTISERS + number] = at + 1
            at += 65 + 64 * kind
    return at == end


@native()
def _read_scan_header(data: Any, header: Any, frame: Any, scan: Any, words: Any, notes: Any) -> int:
    """Fill a scan's band and components, if they follow regularly from the scans before it."""
    count = (len(header) - 4) // 2
    if count < 1 or len(header) != 4 + 2 * header[0]:
        return faults.ODD_SCANS
    first, last = widen(header[-3]), widen(header[-2])
    high, low = widen(header[-1]) >> 4, widen(header[-1]) & 15
    is_band = last == 0 if first == 0 else first <= last < 64 and count == 1
    if not is_band or low > 13 or (high != 0 and high != low + 1):
        return faults.ODD_SCANS
    scan.first, scan.last, scan.shift, scan.refines, scan.components = first, last, low, high > 0, 0
    for place in range(count):
        named = 0
        for component in range(3 if frame.chroma_x else 1):
            if data[frame.component_list + 3 * component] == header[1 + 2 * place]:
                named |= 1 << component
        if named <= scan.components or named & named - 1:  # unknown, out of order, or ambiguous
            return faults.ODD_SCANS
        scan.components |= named
        component = named >> 1
        known = notes[64 * component : 64 * component + 64]
        if known[0] < 0:
            if first:
                return faults.ODD_SCANS
            # libjpeg keeps the quantisers that stand at a component's first scan.
            number = data[frame.component_list + 3 * component + 2]
            if number > 3 or notes[_QUANTISERS + number] < 0:
                return faults.BAD_TABLES
            at = notes[_QUANTISERS + number]
            for k in range(64):
                value = _number_at(data, at + 2 * k) if data[at - 1] > 15 else data[at + k]
                words[64 * component + k] = value
        for k in range(first, last + 1):
            if known[k] != (high if high else -1):
                return faults.ODD_SCANS
            known[k] = low
    return 0


@native()
def _place_scan(
    data: Any, header: Any, frame: Any, scan: Any, interval: int, words: Any, notes: Any
) -> int:
    """Give a scan its room in the index, and build its tables there."""
    count = widen(header[0])
    scan.columns, scan.rows = frame.mcus_x, frame.mcus_y
    if count == 1:  # a lone component has only the blocks that its samples need
        across, down, _ = plane_of(frame, scan.components >> 1)
        scan.columns = (frame.width * across - 1) // (8 * frame.luma_x) + 1
        scan.rows = (frame.height * down - 1) // (8 * frame.luma_y) + 1
    mcus, is_ac = scan.columns * scan.rows, scan.first > 0
    tables = 0 if scan.refines and not is_ac else count
    scan.interval = interval if interval else mcus
    intervals, starts = (mcus - 1) // scan.interval + 1, mcus * is_ac
    frame.spare_words -= tables * TABLE_WORDS + intervals + starts
    if frame.spare_words < 0:
        return faults.TOO_MANY_SCANS
    scan.tables = frame.used_words
    scan.ends = scan.tables + tables * TABLE_WORDS
    scan.starts = scan.ends + intervals
    scan.stream = scan.starts + starts
    for place in range(tables):
        numbers = widen(header[2 + 2 * place])
        number = numbers & 15 if is_ac else numbers >> 4
        at = notes[_HUFFMAN + 4 * is_ac + (number & 3)]
        if number > 3 or at < 0:
            return faults.BAD_TABLES
        if not build_table(data[at:], scan, words[scan.tables + place * TABLE_WORDS :]):
            return faults.BAD_TABLES
    return 0


@native()
def _unstuff(data: Any, at: int, stream: Any, ends: Any) -> tuple[int, int]:
    """Copy a scan's data from byte `at` to `stream`, and 8 zeros after it, and fill `ends`.

    Returns a fault or 0, and the offset of the marker, or the end of the file, that stops the data.
    """
    length = restarts = widen(0)
    while at < len(data):
        if at + 8 <= len(data):
            word = load_word(data, at)
            store_word(stream, length, word)
            ff = (~word - _LOW_BITS) & word & _HIGH_BITS  # its lowest one is in the first FF
            if not ff:
                at, length = at + 8, length + 8
                continue
            plain = trailing_zeros(ff) >> 3
            at, length = at + plain, length + plain
        elif data[at] != 0xFF:
            stream[length] = data[at]
            at, length = at + 1, length + 1
            continue
        code = at + 1
        while code < len(data) and data[code] == 0xFF:
            code += 1
        if code == len(data) or (data[code] != 0 and data[code] & 0xF8 != _RST0):
            break
        if data[code] == 0:
            if code > at + 1:
                return faults.ODD_STREAM, at
            stream[length] = 0xFF
            length += 1
        elif restarts + 1 == len(ends):
            return faults.ODD_STREAM, at
        elif data[code] != _RST0 + (restarts & 7):
            return faults.WRONG_RESTART, at
        else:
            ends[restarts] = 8 * length
            restarts += 1
        at = code + 1
    ends[restarts] = 8 * length
    store_word(stream, length, 0)
    return 0 if restarts + 1 == len(ends) else faults.CUT, at
