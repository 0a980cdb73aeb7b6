"""Reading one version of a remote file, over as many connections as it takes."""

import io
from typing import Any

import google_crc32c

from letterbox_client.datasets.remote import RemoteFile
from letterbox_client.datasets.stores.store import Body, changed


class Download(io.RawIOBase):
    """A remote file that goes on from the byte that it had reached after a passing error.

    If the store tells no version, or cannot start in the middle, the file is fetched again from its
    start. The bytes that were already read must then have the same checksum.

    Attributes:
        size, version: what the store told of the file when it was opened, if anything.
    """

    def __init__(self, file: RemoteFile) -> None:
        self._body: Body | None = None
        self._file, self._store = file, file.store
        self._offset, self._unread = 0, memoryview(b"")  # The offset is of what has been received.
        self._checksum: int | None = 0
        self._body = self._store.retrying(file, self._store.open, file, 0, is_known=True)
        self.size, self.version = self._body.size, self._body.version

    def _reopen(self) -> bytes:
        """Ask for the rest of the file, and return any of it that came with bytes to pass over."""
        self._body = body = self._store.open(self._file, self._offset if self.version else 0)
        if (body.size, body.version) != (self.size, self.version) or body.start > self._offset:
            raise changed(self._file)
        left, checksum, rest = self._offset - body.start, 0, b""
        while left:
            if not (data := body.read()):
                raise ConnectionError("the connection ended before the byte that had been reached")
            checksum, rest = google_crc32c.extend(checksum, data[:left]), data[left:]
            left -= len(data) - len(rest)
        if body.start == 0 and self._checksum not in (None, checksum):
            raise changed(self._file)
        return rest

    def _receive(self) -> bytes:
        try:
            rest = b"" if self._body else self._reopen()
            assert self._body
            if not (data := rest or self._body.read()) and self.size is not None:
                raise ConnectionError(f"the connection ended at byte {self._offset:,}")
        except BaseException as error:
            self._hang_up()
            if isinstance(error, FileNotFoundError):
                raise changed(self._file) from None
            raise
        return data

    def _hang_up(self) -> None:
        if body := self._body:
            self._body = None
            body.close()

    def readinto(self, buffer: Any, /) -> int:
        if not self._unread and (self.size is None or self._offset < self.size):
            data = self._store.retrying(self._file, self._receive)
            self._unread, self._offset = memoryview(data), self._offset + len(data)
            if self._checksum is not None:
                self._checksum = google_crc32c.extend(self._checksum, data)
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        here = self._offset - len(self._unread)
        target = offset + (0, here, self.size or 0)[whence]
        if target != here:
            self._hang_up()
            self._offset, self._unread = target, memoryview(b"")
            self._checksum = None if target else 0
        return target

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._hang_up()
        super().close()
