"""Host memory that a worker can inherit."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def unnamed_file(size: int) -> int:
    """Return the descriptor of a new in-memory file of `size` bytes.

    The file has no name, so nothing is left behind however the processes that hold it end.
    """
    label = "letterbox"
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create(label)
    else:  # as in conda's Pythons, which are built for an older C library
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
