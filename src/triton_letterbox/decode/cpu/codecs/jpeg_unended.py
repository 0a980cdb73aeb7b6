"""Decoding a JPEG that has no end marker, unless it has lost data too.

Almost any bytes are valid coded data, so what follows a cut can pass for the lost blocks. The
start of another file shows where the JPEG stops. After other bytes, the place where the last block
ends must look like the end of a scan. decode/cuda_jpeg/endings.py must accept only what this does.
"""

from bisect import bisect_left
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs import jpeg_edits, libjpeg
from triton_letterbox.decode.cpu.codecs.buffers import joined
from triton_letterbox.decode.cpu.codecs.libjpeg import digest
from triton_letterbox.formats import Header
from triton_letterbox.formats.header import unpadded_length
from triton_letterbox.formats.jpeg import END_MARKER
from triton_letterbox.formats.jpeg_endings import ends_exactly, runs_on
from triton_letterbox.formats.jpeg_markers import PROGRESSIVE, frame_of
from triton_letterbox.formats.jpeg_scans import MAX_SCANNED_PIXELS, Scans, truncated
from triton_letterbox.formats.signatures import ANOTHER_FILE

_LOSSLESS = 0xFFC3
_LUMA, _FLAT_LEVELS = np.array((0.299, 0.587, 0.114)), 4
_ARITHMETIC_SLACK = 4  # the last bytes of whole arithmetic-coded data may not matter
_SEARCH_PASSES = 10  # the decodes that it usually takes to find the last block


def decode(data: memoryview, header: Header, scans: Scans) -> NDArray[Any]:
    """Return the samples. Raises ImageError if the last scan is, or may be, incomplete."""
    another = ANOTHER_FILE.search(data, scans.start, scans.end)
    end = another.start() if another else jpeg_edits.false_restart(data, scans.start, scans.end)
    # The data stops at a sure boundary, and not at a marker that junk happens to have.
    is_bounded = bool(another) or data[end : end + 2] in (b"", b"\xff\xd8")
    # A scan may end in one real zero byte. More of them are padding.
    padded, data = data[:end], data[: min(unpadded_length(data[:end]) + 1, end)]
    if jpeg_edits.is_arithmetic(data):
        if not is_bounded:
            raise _doubtful(data)
        return _arithmetic(data, header, scans)
    length = _coded_length(jpeg_edits.without_fill(data), header, scans)
    whole, rest = data[:length], jpeg_edits.without_fill(padded[length:])
    if runs_on(whole, rest):
        raise _doubtful(whole)
    is_exact = is_bounded and ends_exactly(whole, rest)
    if not is_exact and not _is_filled_with_ones(whole, header):
        raise _doubtful(whole)
    return libjpeg.checked(whole, header)


def _coded_length(data: memoryview, header: Header, scans: Scans) -> int:
    """Return the fewest of the file's bytes that hold every block."""

    def holds_all(length: int) -> bool:
        with suppress(ImageError):
            libjpeg.spare_bytes(data[:length], header)
            return True
        return False

    enough, step = len(data) - libjpeg.spare_bytes(data, header), 1
    while enough - step > scans.start and holds_all(enough - step):
        enough, step = enough - step, 2 * step
        if step > 2 and scans.scanned_pixels * _SEARCH_PASSES > MAX_SCANNED_PIXELS:
            raise ImageError(
                "too_large",
                "the JPEG has other bytes in place of its end marker, and then the limit on scans "
                f"times pixels is {MAX_SCANNED_PIXELS // _SEARCH_PASSES:,}",
            )
    too_few = max(enough - step, scans.start)
    return bisect_left(range(enough), True, min(too_few + 1, enough), enough, key=holds_all)


def _is_filled_with_ones(data: memoryview, header: Header) -> bool:
    """Return whether only ones follow the last block, which ends in the last byte of `data`.

    Encoders fill that byte up with ones. Its last zero bit is then data, and changes the picture.
    """
    if data[-2:] == b"\xff\0":  # a byte of all ones
        return True
    process, frame = frame_of(data)
    if process != _LOSSLESS:
        data = jpeg_edits.magnified(data, frame, header.width, header.height)
    samples = libjpeg.checked(data, header)
    own, is_flat = digest(samples), _is_flat(samples[-8:, -8:])
    del samples
    byte = data[-1]
    last_zero = ~byte & byte + 1
    if _digest_with_last_byte(data, byte + last_zero, header) != own:
        return True
    # A progressive scan with a flat end closes with a count of blocks, which only shows if lowered.
    if not is_flat or process not in PROGRESSIVE:
        return False
    return byte < last_zero or _digest_with_last_byte(data, byte - last_zero, header) != own


def _is_flat(block: NDArray[Any]) -> bool:
    """Return whether a block is flat in the component that scripts send last: Y, grey or K."""
    block = np.atleast_3d(block)
    last = block @ _LUMA if block.shape[2] == 3 else block[..., -1]
    return bool(np.ptp(last) <= _FLAT_LEVELS)


def _digest_with_last_byte(data: memoryview, byte: int, header: Header) -> int | None:
    """Return the digest of the picture that another last byte gives, or None if it gives none."""
    ending = (b"\xff\0" if byte == 0xFF else bytes([byte])) + END_MARKER
    with suppress(ImageError):
        return digest(libjpeg.checked(joined((data[:-1], ending), len(data) + 3), header))
    return None


def _arithmetic(data: memoryview, header: Header, scans: Scans) -> NDArray[Any]:
    """Decode arithmetic-coded data, if its last block ends about where the data does.

    The decoder reads zeros past the end without an error. It reads many only after a cut, so only
    then does noise in their place change the picture. Nothing shows whether other bytes after the
    data stand for lost ones, so it must need its last bytes.
    """
    noisy = digest(libjpeg.lenient(jpeg_edits.with_noise_beyond(data)))
    if len(data) - _ARITHMETIC_SLACK > scans.start:
        shortened = jpeg_edits.with_noise_beyond(data[:-_ARITHMETIC_SLACK])
        if noisy == digest(libjpeg.lenient(shortened)):
            raise _doubtful(data)
    with suppress(ImageError):  # those zeros may also form a bad code
        samples = libjpeg.checked(data, header)
        if noisy == digest(samples):
            return samples
    raise truncated(data)


def _doubtful(data: memoryview) -> ImageError:
    return ImageError(
        "truncated",
        f"the JPEG has no end marker, and the bytes before byte {len(data)} "
        "may be those that follow a cut",
    )
