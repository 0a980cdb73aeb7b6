"""Putting a file together from pieces."""

from collections.abc import Iterable

import numpy as np


def joined(pieces: Iterable[bytes | memoryview], capacity: int) -> memoryview:
    """Concatenate `pieces`, which must total at most `capacity` bytes.

    bytes.join would hold an object for each piece, and a file can have millions of tiny ones.
    """
    buffer, end = np.empty(capacity, np.uint8).data, 0
    for piece in pieces:
        start, end = end, end + len(piece)
        buffer[start:end] = piece
    return buffer[:end]
