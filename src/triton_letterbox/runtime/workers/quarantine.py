"""Remembering the files that crash or hang a worker, so that sending one again costs none."""

import hashlib
import threading
import time
from typing import NamedTuple

from triton_letterbox.core.errors import Code
from triton_letterbox.formats.header import unpadded_length

# A file is not kept out for ever, because a host under strain can make a good file time out.
_REMEMBER_S = 600
_MAX_FILES = 4096


def _key(data: memoryview) -> tuple[int, bytes]:
    length = unpadded_length(data)  # padding differs with the file's neighbours
    return length, hashlib.blake2b(data[:length], digest_size=16).digest()


class _Record(NamedTuple):
    until: float
    is_sure: bool
    code: Code
    message: str


class Quarantine:
    """The files that a decoder refuses without trying. Safe to call from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[tuple[int, bytes], _Record] = {}
        self._lengths: set[int] = set()  # so that other files need no hashing

    def add(self, data: memoryview, code: Code, message: str, is_sure: bool) -> None:
        """Record that a worker failed on a file.

        One failure may not be the file's fault, so without `is_sure` it takes two to keep it out.
        """
        key, now = _key(data), time.monotonic()
        with self._lock:
            known = dict(
                [item for item in self._known.items() if item[1].until > now][-_MAX_FILES:]
            )
            known[key] = _Record(now + _REMEMBER_S, is_sure or key in known, code, message)
            self._known = known
            self._lengths = {length for (length, _), record in known.items() if record.is_sure}

    def find(self, data: memoryview) -> tuple[Code, str] | None:
        """Return the code and message of the failure that this file causes, if it is kept out."""
        if not self._lengths or unpadded_length(data) not in self._lengths:
            return None
        record = self._known.get(_key(data))
        if record and record.is_sure and record.until > time.monotonic():
            return record.code, record.message
        return None
