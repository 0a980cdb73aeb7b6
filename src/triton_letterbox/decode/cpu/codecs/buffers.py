"""Putting a file together from pieces."""

from collections.abc import Iterable

import numpy as np


def joined(pieces: Iterable[bytes | memoryview], capacity: int) -> memoryview:
    """Like bytes.join, which would hold an object for each of millions of tiny pieces."""
    buffer, end = np.empty(capacity, np.uint8).data, 0
    for piece in pieces:
        start, end = end, end + len(piece)
        buffer[start:end] = piece
    return buffer[:end]
