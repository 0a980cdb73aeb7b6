"""Finding where a JPEG's trailer starts, without reading either the picture or the trailer.

The kernels stop at the first marker after the scan header, so a file may be cut after *any* marker
that follows it. A poor guess at where to look therefore costs time, and never changes a result.
Coded data has no marker, while video and other compressed data have one in about 256 bytes, so a
bisection finds the border. Importing this module imports Numba.
"""

import numba
import numpy as np
from numba import int64
from numpy.typing import NDArray

from triton_letterbox.runtime.native import array_of, native

_PROBE_BYTES = 4096  # the most that one probe reads
_ENOUGH_ESCAPES = 3  # random bytes have so many before their first marker once in 20,000 probes
_SCAN_DATA, _OTHER_DATA = 0, -1

_memchr = numba.types.ExternalFunction("memchr", int64(int64, numba.int32, int64))


@native()
def _probe(data: NDArray[np.uint8], at: int, stop: int, enough: int) -> int:
    """Return the end of the first marker that starts from `at` to `stop`, or what else is there.

    It gives up after `enough` escapes, which are the stuffed zeros and the restart markers.
    """
    origin, stop, escapes = int64(data.ctypes.data), min(stop, len(data) - 1), 0
    while at < stop and escapes < enough:
        found = _memchr(origin + at, 0xFF, stop - at)
        if not found:
            break
        at = found - origin + 1
        if data[at] == 0 or 0xD0 <= data[at] <= 0xD7:
            escapes += 1
        elif data[at] != 0xFF:
            return at + 1
    return _SCAN_DATA if escapes else _OTHER_DATA


@native(array_of(np.uint8, readonly=True), int64, keeps_gil=True)
def needed_length(data: NDArray[np.uint8], scan: int) -> int:
    """Return a length that ends with a marker after byte `scan`, or else that of the whole file."""
    low, high, length = scan, len(data), len(data)
    while high - low > _PROBE_BYTES:
        middle = (low + high) // 2
        found = _probe(data, middle, middle + _PROBE_BYTES, _ENOUGH_ESCAPES)
        if found == _SCAN_DATA:
            low = middle
        else:
            high = middle
        if found > 0:
            length = min(length, found)
    found = _probe(data, low, high + _PROBE_BYTES, _PROBE_BYTES)
    return min(length, found) if found > 0 else length
