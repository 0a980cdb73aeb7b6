"""Keeping glibc from giving each request's memory back to the kernel.

Triton copies every input several times, into fresh allocations. By default glibc maps those anew
or trims them away after each batch, and the page faults cost more than the copies.
"""

import ctypes

_FROM_THE_HEAP = 32 << 20  # allocations up to this size, which is the most that glibc allows
_KEPT_FREE = 256 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# The variables to start the server with. Its threads have heaps of 64 MiB, and glibc keeps an empty
# heap only as padding.
ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(_FROM_THE_HEAP),
    "MALLOC_TRIM_THRESHOLD_": str(_KEPT_FREE),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


def keep_freed_memory() -> None:
    """Make glibc keep freed memory in this process, however its server was started."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _FROM_THE_HEAP)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE)
