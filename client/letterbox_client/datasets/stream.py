"""Reading a shard once from start to end, with look-ahead to find the next record after damage."""

import errno
import gzip
import io
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

from letterbox_client.datasets.remote import StorageError
from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats import mistakes

CHUNK = 1 << 20
_NOT_OF_THE_FILE = {
    *(errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.ECONNABORTED, errno.ECONNRESET),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
    *(errno.EMFILE, errno.ENFILE),
}


class Header(NamedTuple):
    """How to recognise the header with which a format's records start.

    A header has `size` bytes that pass `is_valid`. A search looks first for the pattern `hint`,
    which lies `hint_at` bytes into a header.
    """

    size: int
    is_valid: Callable[[bytes], bool]
    hint: re.Pattern[bytes]
    hint_at: int = 0

    def fits(self, data: bytes) -> bool:
        """Return whether `data` starts with a valid header."""
        return len(data) >= self.size and self.is_valid(data[: self.size])

    def find(self, data: bytes, start: int = 0) -> int | None:
        """Return the offset of the first valid header in `data` from `start` on, or None."""
        while match := self.hint.search(data, start + self.hint_at):
            start = match.start() - self.hint_at
            if self.fits(data[start : start + self.size]):
                return start
            start += 1
        return None


class Stream:
    """A forward-only reader with look-ahead, whose `offset` counts the bytes consumed.

    A failure to read is raised only by `read`. It ends the stream early, and `cut` then says why.
    A StorageError says nothing about the file, so every method passes it on.
    """

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file, self._buffer, self._ended = file, bytearray(), False
        self._failure: ImageError | None = None
        self.offset = 0

    def _fill(self, size: int) -> None:
        while len(self._buffer) < size and not self._ended:
            try:
                more = self._file.read1(CHUNK)
            except StorageError:
                raise
            except ImageError as error:
                more, self._failure = b"", error
            except (EOFError, zlib.error, OSError) as error:
                more, self._failure = b"", _failure(error)
            self._buffer += more
            self._ended = not more

    def peek(self, size: int, start: int = 0) -> bytes:
        """Return `size` bytes from `start` bytes ahead, unconsumed. Only the end gives fewer."""
        self._fill(start + size)
        with memoryview(self._buffer) as view:
            return bytes(view[start : start + size])

    def skip(self, size: int) -> bool:
        """Consume `size` bytes, never holding them all. Return whether there were so many."""
        while size:
            self._fill(1)
            if not (step := min(size, len(self._buffer))):
                return False
            del self._buffer[:step]
            self.offset, size = self.offset + step, size - step
        return True

    def read(self, size: int) -> bytes:
        """Consume and return `size` bytes, as a file does. At the end, raise any failure."""
        if not (data := self.peek(size)) and (failure := self.take_failure()):
            raise failure
        self.skip(len(data))
        return data

    def at_end(self) -> bool:
        """Return whether no bytes are left."""
        self._fill(1)
        return not self._buffer

    def skip_to(self, header: Header) -> bool:
        """Advance to the next valid header, and return whether one came before the end."""
        window = 4096  # most damage is short
        while True:
            data = self.peek(window + header.size)
            found = header.find(data)
            self.skip(window if found is None else found)
            if found is not None or len(data) <= window:
                return found is not None
            window = min(2 * window, CHUNK)

    def cut(self, where: str) -> ImageError:
        """Return the error for a stream that ended too soon. `where` ends its message."""
        return self.take_failure() or ImageError(
            "truncated", f"the shard ends at byte {self.offset}, {where}"
        )

    def take_failure(self) -> ImageError | None:
        """Return the read error that ended the stream, if any, and forget it."""
        failure, self._failure = self._failure, None
        return failure

    def damage(self, header: Header, what: str) -> ImageError:
        """Advance to the next record, and return the error for the bytes that were skipped."""
        if self.skip_to(header):
            return ImageError("corrupt", f"{what}; the next record is at byte {self.offset}")
        return self.take_failure() or ImageError("corrupt", f"{what}, and no record follows")

    def bad_header(self, header: Header, what: str) -> ImageError:
        """Advance as `damage` does, where a header was expected and none is.

        The error also tells apart a truncated header, and an error page saved in place of the
        shard.
        """
        head = self.peek(max(header.size, mistakes.HEAD_BYTES))
        if self.offset == 0 and head.lstrip()[:1] in (b"<", b"{"):
            what = mistakes.refusal(head, "this is").message  # an error page, most likely
        elif len(head) < header.size:
            self.skip(header.size)
            return self.cut("inside a record's header")
        return self.damage(header, what)


def unreadable(error: OSError) -> ImageError:
    """Return an operating system error as a record's `unreadable` error.

    Raises StorageError for one that is no fault of the file, as when a network's disk is lost.
    """
    if error.errno in _NOT_OF_THE_FILE:
        raise StorageError(error.errno, error.strerror, error.filename) from None
    return ImageError("unreadable", error.strerror or str(error))


def _failure(error: Exception) -> ImageError:
    if isinstance(error, EOFError):
        return ImageError("truncated", "the compressed data ends too soon")
    if isinstance(error, OSError) and not isinstance(error, gzip.BadGzipFile):
        return unreadable(error)
    return damaged_compression(error)


def damaged_compression(error: Exception) -> ImageError:
    """Return a decompressor's error as a record's `corrupt` error."""
    lost = "any earlier record may be changed, and any later one is lost"
    return ImageError("corrupt", f"the compressed data is damaged ({error}): {lost}")
